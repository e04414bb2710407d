"""This package trains grids of runs, and summarises them as the paper's figures and tables."""
