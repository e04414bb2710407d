"""Giving another library's object other attributes for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(target: Any, /, **values: Any) -> Iterator[None]:
    """Set these attributes on `target`, and leave it as it was afterwards.

    >>> from types import SimpleNamespace
    >>> options = SimpleNamespace(size=1)
    >>> with replaced(options, size=2, name="two"):
    ...     options
    namespace(size=2, name='two')
    >>> options
    namespace(size=1)
    """
    own = vars(target)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)
