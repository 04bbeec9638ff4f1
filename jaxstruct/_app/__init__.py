"""Files, plots and the command line. The core never imports these."""
