"""Reads users' files, and stores results and checkpoints."""
