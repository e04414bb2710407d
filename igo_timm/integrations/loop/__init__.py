"""A user's own loop, plain or under Accelerate."""
