"""Holds what every command and recipe shares: the parser, the training flags, logging and one-line errors."""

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
_CLOSED_PIPE = 141  # What a shell reports for a program that SIGPIPE ended.


class Parser(argparse.ArgumentParser):
    """An argument parser that takes no abbreviated flags, and reports a mistake in one line."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        self.exit(_MISTAKE, f"error: {message}\n")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        try:
            super().exit(status, message)
        finally:
            _silence_closed_pipes()  # As after `--help | head`.


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each keyword of `train`. Only the flags that were typed reach the namespace."""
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
    """Tell whether this is the first process of a launch, or the only one, without loading torch."""
    return os.environ.get("RANK", "0") == "0"


def run_command(function: Callable[[], object]) -> int:
    """Run the body of a command, and return its exit code.

    Our log goes to standard error, and a user's mistake is printed as one line. If the reader of our output
    goes away, as `head` does, the command ends quietly.
    """
    try:
        code = _run_with_log(function)
    except BrokenPipeError:
        if not _silence_closed_pipes(trial_text="\n"):
            raise  # Another pipe broke, such as one to a worker.
        return _CLOSED_PIPE
    was_closed = _silence_closed_pipes()
    return _CLOSED_PIPE if was_closed and code == 0 else code


def _silence_closed_pipes(trial_text: str = "") -> bool:
    """Flush standard output and error, and send any that has lost its reader to the null device.

    Python would otherwise report the broken pipe as it exits. Return whether either had lost its reader.
    A failed write may leave nothing to flush, so `trial_text` can be written to find the closed one.
    """
    found = False
    for stream in (sys.stdout, sys.stderr):
        try:
            print("" if found else trial_text, end="", file=stream, flush=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            found = True
    return found


def _run_with_log(function: Callable[[], object]) -> int:
    """Call `function` with our log on standard error, and turn its error or stop into an exit code."""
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
