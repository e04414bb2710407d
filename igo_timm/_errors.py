"""The exception for a user's mistake, and the ways in which a run stops early."""

_LONGEST_VALUE = 200
_LONGEST_MESSAGE = 2000
_KEPT_OF_LONG_MESSAGE = 600


def quoted(value: object) -> str:
    """Return a value's `repr` for an error message, without its middle if it is long."""
    return _shortened(repr(value), _LONGEST_VALUE)


def _shortened(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return f"{text[: length // 2]} … {text[-length // 2 :]}"


class IGOError(ValueError):
    """Raised when a setting, a data set or a run folder cannot be used. The message says why."""

    def __str__(self) -> str:
        message = super().__str__()
        if len(message) <= _LONGEST_MESSAGE:
            return message
        # Only a quoted value makes a message this long. The cause comes before it, and the advice after.
        return _shortened(message, _KEPT_OF_LONG_MESSAGE)


class Diverged(IGOError):
    """Raised when a run's loss or weights have stopped being finite."""


class OutOfMemory(IGOError):
    """Raised when a micro-batch does not fit in the device's memory."""


class Interrupted(IGOError):
    """Raised when a signal has stopped the run, which was saved first."""
