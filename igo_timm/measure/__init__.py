"""Measurements of a model's gradient noise: its variance, the full gradient's norm, and the real δ."""
