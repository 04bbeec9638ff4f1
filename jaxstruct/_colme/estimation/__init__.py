"""Estimates many means from a table of samples."""
