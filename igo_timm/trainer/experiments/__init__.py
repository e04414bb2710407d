"""Grids of runs, and the summaries that turn them into the paper's figures and tables."""
