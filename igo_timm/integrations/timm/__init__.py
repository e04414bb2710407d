"""The adapter for timm: its two factories, its train.py and its model configs."""
