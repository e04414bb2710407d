"""The one exception that stands for a user's mistake."""


class IGOError(ValueError):
    """A setting, data set or run folder cannot be used. The message says why, in one line."""
