"""The optimizers and schedulers, the rescaling of a step, and the driver that every loop follows."""
