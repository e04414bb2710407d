"""Data sets: their sources, the order of their samples, and their augmentation."""
