"""Turns a study's settings into batches of runs, and resumes it after an interruption."""
