"""This package reads image data sets, divides them into splits, and serves them as augmented batches."""
