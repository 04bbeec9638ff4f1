"""Scripts that regenerate the published figures. Run each as `python -m experiments.NAME`."""
