"""What every command and recipe shares: the parser, the training flags, logging and one-line errors."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from igo_timm._errors import IGOError, Interrupted
from igo_timm.cli._allocator import keep_freed_memory
from igo_timm.cli._flags import add_flags
from igo_timm.plan._config import PLAN_SETTING_NAMES, IGOConfig
from igo_timm.trainer._settings import DEFAULT_MODEL, TrainSettings
from igo_timm.trainer.data._settings import DEFAULT_DATASET, DataSettings

_MISTAKE = 2
_INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        self.exit(_MISTAKE, f"error: {message}\n")


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    """The keywords of `train`. Only the flags that were typed reach the namespace."""
    for flag, metavar, help in (
        ("--model", "NAME", f"Any timm model. [{DEFAULT_MODEL}]"),
        ("--dataset", "NAME_OR_PATH", f"A Hub name, or a local folder or file. [{DEFAULT_DATASET}]"),
        ("--output", "FOLDER", "The run folder. Default: a new one under runs/."),
        ("--resume", "auto|FOLDER", "Continue the run in FOLDER; auto starts or continues that in --output."),
    ):
        parser.add_argument(flag, metavar=metavar, default=argparse.SUPPRESS, help=help)
    add_flags(parser, "training", TrainSettings)
    add_flags(parser, "plan", IGOConfig, PLAN_SETTING_NAMES)
    add_flags(parser, "data", DataSettings)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def run_command(function: Callable[[], object]) -> int:
    """Call `function` with our log on standard error, and return the exit code."""
    keep_freed_memory()
    logger, handler = logging.getLogger("igo_timm"), logging.StreamHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("warning: %s", message)
            function()
    except Interrupted as stop:
        logger.warning("The run was %s", stop)
        return _INTERRUPTED
    except IGOError as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return _MISTAKE
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
    return 0
