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
    """A setting, data set or run folder cannot be used. The message says why, in one line."""

    def __str__(self) -> str:
        message = super().__str__()
        if len(message) <= _LONGEST_MESSAGE:
            return message
        # Only a quoted value makes a message this long. The cause comes before it, and the advice after.
        return _shortened(message, _KEPT_OF_LONG_MESSAGE)


class Diverged(IGOError):
    """The loss or the weights stopped being finite."""


class OutOfMemory(IGOError):
    """A micro-batch does not fit on the device."""


class Interrupted(IGOError):
    """A signal stopped the run, which was saved first."""
