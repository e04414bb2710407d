"""Implicit graduated optimization for timm and Hugging Face.

Importing this package loads only the standard library, since Python's start-up imports it.
"""

import importlib

from igo_timm._autoload import register

__version__ = "0.2.0"

_HOMES = {
    "QHM": "optim._qhm",
    "SHB": "optim._shb",
    "IGOConfig": "plan._config",
    "IGOError": "_errors",
    "IGOLoader": "integrations.loop._loader",
    "IGOScheduler": "optim._scheduler",
    "IGOTrainer": "integrations.transformers._trainer",
    "LoadedUpdate": "integrations.loop._loader",
    "NoiseMeasurement": "measure._estimates",
    "Plan": "plan._plan",
    "RunResult": "trainer._train",
    "Stage": "plan._plan",
    "attach": "integrations.transformers._trainer",
    "evaluate": "trainer._evaluate",
    "make_plan": "plan._make_plan",
    "measure_noise": "measure._noise",
    "predict": "trainer._predict",
    "run_experiment": "cli._experiment",
    "run_recipe": "cli._recipe",
    "train": "trainer._train",
}

__all__ = list(_HOMES)

TYPE_CHECKING = False  # Importing typing would double the cost at start-up.
if TYPE_CHECKING:
    from igo_timm._errors import IGOError as IGOError
    from igo_timm.cli._experiment import run_experiment as run_experiment
    from igo_timm.cli._recipe import run_recipe as run_recipe
    from igo_timm.integrations.loop._loader import IGOLoader as IGOLoader
    from igo_timm.integrations.loop._loader import LoadedUpdate as LoadedUpdate
    from igo_timm.integrations.transformers._trainer import IGOTrainer as IGOTrainer
    from igo_timm.integrations.transformers._trainer import attach as attach
    from igo_timm.measure._estimates import NoiseMeasurement as NoiseMeasurement
    from igo_timm.measure._noise import measure_noise as measure_noise
    from igo_timm.optim._qhm import QHM as QHM
    from igo_timm.optim._scheduler import IGOScheduler as IGOScheduler
    from igo_timm.optim._shb import SHB as SHB
    from igo_timm.plan._config import IGOConfig as IGOConfig
    from igo_timm.plan._make_plan import make_plan as make_plan
    from igo_timm.plan._plan import Plan as Plan
    from igo_timm.plan._plan import Stage as Stage
    from igo_timm.trainer._evaluate import evaluate as evaluate
    from igo_timm.trainer._predict import predict as predict
    from igo_timm.trainer._train import RunResult as RunResult
    from igo_timm.trainer._train import train as train


def __getattr__(name: str) -> object:
    if name == "theory":
        return importlib.import_module("igo_timm.theory")
    if name not in _HOMES:
        raise AttributeError(f"module 'igo_timm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"igo_timm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "theory"]


register()
