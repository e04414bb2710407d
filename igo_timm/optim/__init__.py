"""The optimizers, and the scheduler that applies a plan to one."""
