"""Runs a learner in an environment that the package does not simulate."""
