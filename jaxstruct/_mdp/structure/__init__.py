"""Equivalence structure: profiles, classes, pooling and clustering."""
