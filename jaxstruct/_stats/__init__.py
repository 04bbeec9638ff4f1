"""Confidence radii and intervals that any family of problems can use."""
