"""This package is the image trainer that is built on the plugin: its data, loop, run folder and grids."""
