"""Noise estimation and floor correction."""
