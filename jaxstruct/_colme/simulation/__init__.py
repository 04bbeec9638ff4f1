"""Runs an algorithm on a population, or one step at a time on live samples."""
