"""The two ways in which a run that started well stops early."""

from igo_timm._errors import IGOError


class Diverged(IGOError):
    """The loss or the weights stopped being finite."""


class Interrupted(IGOError):
    """A signal stopped the run, which was saved first."""
