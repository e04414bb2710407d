"""`igo-timm train`."""

import argparse
from typing import Any

import igo_timm
from igo_timm.cli._support import add_training_flags
from igo_timm.training._settings import check_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_flags(parser)


def run(args: argparse.Namespace) -> None:
    train_by_flags(vars(args))


def train_by_flags(flags: dict[str, Any]) -> None:
    if flags.get("resume", "auto") == "auto":  # Refuse what we can before torch takes seconds to load.
        check_run(
            **{name: value for name, value in flags.items() if name not in ("dataset", "output", "resume")}
        )
    igo_timm.train(**flags)
