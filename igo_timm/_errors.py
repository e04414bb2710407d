"""The exception for a user's mistake, and the ways in which a run stops early."""


class IGOError(ValueError):
    """A setting, data set or run folder cannot be used. The message says why, in one line."""


class Diverged(IGOError):
    """The loss or the weights stopped being finite."""


class OutOfMemory(IGOError):
    """A micro-batch does not fit on the device."""


class Interrupted(IGOError):
    """A signal stopped the run, which was saved first."""
