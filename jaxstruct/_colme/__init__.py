"""Collaborative mean estimation."""
