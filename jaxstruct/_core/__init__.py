"""Checks, randomness and batching that know nothing about any one algorithm."""
