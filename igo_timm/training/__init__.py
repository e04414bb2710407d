"""The trainer: its loop, its checkpoints and its run folder."""
