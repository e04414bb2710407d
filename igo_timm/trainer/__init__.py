"""The image trainer that is built on the plugin: its data, its loop, its run folder and its grids."""
