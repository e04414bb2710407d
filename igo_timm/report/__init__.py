"""This package makes tables and figures from rows of metrics, and reads those rows from other loops.

Only `_figures` and `_confusion` load matplotlib.
"""
