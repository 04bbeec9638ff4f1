"""Study files, and scripts that check and draw them. Run each as `python -m experiments.NAME`."""
