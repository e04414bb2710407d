"""Tells from a split's name, however it is spelt, whether it is for training or for evaluation."""

import re
from collections.abc import Collection

from igo_timm._errors import IGOError

_SPELLINGS = {
    "train": ("train", "training", "trainset"),
    "validation": ("validation", "valid", "val", "dev", "valset", "validset"),
    "test": ("test", "testing", "eval", "evaluation", "testset"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}


def split_role(name: str) -> str | None:
    """Return "train", "validation" or "test" where the words of a name say exactly one of them.

    >>> [split_role(name) for name in ("Training", "seg_test", "valSet", "contest", "train_test")]
    ['train', 'test', 'validation', None, None]
    """
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    roles = {_ROLES[word.lower()] for word in words if word.lower() in _ROLES}
    return roles.pop() if len(roles) == 1 else None


def is_plain_split_name(name: str) -> bool:
    """Tell whether a name is just a usual word for a split: `Train` is, and `train_extra` is not."""
    return name.lower() in _ROLES


def find_split(names: Collection[str], role: str, flag: str) -> str | None:
    """Return the name of the split for a role (train, validation or test), or None.

    A plain `train` wins over `train_extra`. Several candidates are an error, which recommends `flag`.
    """
    found = [name for name in names if split_role(name) == role]
    found = [name for name in found if is_plain_split_name(name)] or found
    if len(found) > 1:
        raise IGOError(f"The splits {found} could each be the {role} split; choose one with {flag}.")
    return found[0] if found else None


def named_split(names: Collection[str], wanted: str, flag: str) -> str:
    """Return the split that the user asked for, by its own name or another spelling of it."""
    if wanted in names:
        return wanted
    role = _ROLES.get(wanted.lower())
    found = find_split(names, role, flag) if role else None
    if found is None:
        raise IGOError(f"{flag} must be one of the data set's splits {list(names)}, not {wanted!r}.")
    return found
