"""Provides `run_recipe`, which makes a command of a script's settings, so that flags can override them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from igo_timm._checks import check_choice
from igo_timm.cli._support import Parser, run_command
from igo_timm.cli._train import add_arguments, check_flags, names_a_run, train_by_flags, with_config_file
from igo_timm.plan._noise import PAPER_CONSTANTS, UNCOVERED, formula_of, paper_constants
from igo_timm.trainer._layers import over_recipe
from igo_timm.trainer._settings import TrainSettings, gather_settings, keeps_schedule

_logger = logging.getLogger(__name__)
_DEPARTURES = (
    "Departures from the paper's run: bf16 where it is faster (--precision fp32 undoes that), and "
    "BatchNorm sees one micro-batch, not the whole grown batch (--micro-batch-size 50000 undoes that, memory "
    "permitting). The momentum buffer survives each stage, as in the paper's text and unlike in its code."
)
_FEW_SHAPES = (
    "On a GPU, batches are also rounded to few sizes, the rate is solved for those, and the micro-batch "
    "grows with them (--few-shapes never undoes that)."
)


def run_recipe(
    description: str | None,
    scales: Mapping[str, Mapping[str, Any]],
    *,
    paper_model: str | None = None,
    argv: Sequence[str] | None = None,
) -> int:
    """Train one run from a script's settings and its command line, whose flags override them.

    Args:
        description: The text of `--help`.
        scales: For each value of `--scale`, keywords of `train`. The first is the default.
        paper_model: `"resnet18"` or `"wrn28_10"`, to take the paper's C² and K for that model.
        argv: The flags; by default the process's own.

    Returns:
        The exit code: 0 for success, 2 for a mistake, which is printed, and 130 if a signal stopped the run.

    Example::

        scales = {"full": {"model": "resnet18_cifar", "epochs": 200}, "quick": {"epochs": 2}}
        raise SystemExit(igo_timm.run_recipe("ResNet18 on CIFAR-100.", scales))
    """
    parser = Parser(description=description, epilog=_DEPARTURES if paper_model else None)
    parser.add_argument("--scale", choices=list(scales), default=next(iter(scales)), help="[%(default)s]")
    parser.add_argument("--dry-run", action="store_true", help="Give the hours on this machine, and stop.")
    add_arguments(parser)
    flags = vars(parser.parse_args(argv))
    scale = scales[flags.pop("scale")]
    train = _print_hours if flags.pop("dry_run") else train_by_flags

    def command() -> None:
        given = with_config_file(flags)
        if "config" in flags and names_a_run(flags["config"]):
            train(given)  # What that run left to a default is not the recipe's to fill in.
            return
        settings = over_recipe(gather_settings(scale), given)
        if paper_model is None:
            train(settings)
            return
        check_choice("paper_model", paper_model, PAPER_CONSTANTS)
        _logger.info(_DEPARTURES)
        if settings.get("few_shapes") in ("auto", "always"):
            _logger.info(_FEW_SHAPES)
        train(_constants(paper_model, settings) | settings)
        _logger.info("All the paper's experiments: python recipes/reproduce.py --scale paper")

    return run_command(command)


def _print_hours(settings: dict[str, Any]) -> None:
    """Print how many hours the run would take on this machine, for `--dry-run`."""
    from igo_timm.trainer.experiments._timing import hours_text

    check_flags(settings)
    print(hours_text({"from its start": (settings, 0)}))


def _constants(paper_model: str, settings: Mapping[str, Any]) -> dict[str, float]:
    """Return the paper's C² and K for this model and the run's optimizer, or {} if the run needs none."""
    opt, momentum = (settings.get(name, getattr(TrainSettings, name)) for name in ("opt", "momentum"))
    formula = formula_of(opt, momentum, settings.get("variant", "paper"))
    if formula == UNCOVERED or settings.get("variance") == "auto" or keeps_schedule(settings):
        return {}
    constants = paper_constants(paper_model, formula)
    return {"variance": constants.variance, "grad_norm": constants.grad_norm}
