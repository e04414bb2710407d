"""Gradient variance, gradient norm and the realised δ."""
