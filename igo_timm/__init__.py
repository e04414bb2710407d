"""Implicit graduated optimization for timm and Hugging Face.

Importing this package loads only the standard library, since Python's start-up imports it.
"""

import importlib

from igo_timm._autoload import register_with_timm

__version__ = "0.1.0"

_HOMES = {
    "SHB": "optim._shb",
    "QHM": "optim._qhm",
    "IGOConfig": "theory._config",
    "IGOError": "_errors",
    "IGOScheduler": "optim._scheduler",
    "evaluate": "training._evaluate",
    "make_plan": "theory._make_plan",
    "train": "training._train",
}

__all__ = ["QHM", "SHB", "IGOConfig", "IGOError", "IGOScheduler", "evaluate", "make_plan", "train"]

TYPE_CHECKING = False  # Importing typing would double the cost at start-up.
if TYPE_CHECKING:
    from igo_timm._errors import IGOError
    from igo_timm.optim._qhm import QHM
    from igo_timm.optim._scheduler import IGOScheduler
    from igo_timm.optim._shb import SHB
    from igo_timm.theory._config import IGOConfig
    from igo_timm.theory._make_plan import make_plan
    from igo_timm.training._evaluate import evaluate
    from igo_timm.training._train import train


def __getattr__(name: str) -> object:
    if name == "theory":
        return importlib.import_module("igo_timm.theory")
    if name not in _HOMES:
        raise AttributeError(f"module 'igo_timm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"igo_timm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "theory"]


register_with_timm()
