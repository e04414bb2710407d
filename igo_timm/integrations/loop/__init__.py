"""The adapter for a user's own training loop, plain or under Accelerate."""
