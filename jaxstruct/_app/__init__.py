"""Files, plots and the command line. The rest of the package never imports these."""
