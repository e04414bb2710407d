"""Implements `igo-timm measure`, which measures the variance and the norm of a model's gradient."""

import argparse
import json

from igo_timm._checks import check_whole, flag_of
from igo_timm._errors import IGOError
from igo_timm.cli._flags import add_flags
from igo_timm.cli._support import is_main_process
from igo_timm.trainer._settings import TrainSettings
from igo_timm.trainer.data._settings import DEFAULT_DATASET, DataSettings

_PASS_FLAGS = ("smoothing", "seed", "precision", "device")
# A run's weights, samples and preprocessing are settled.
_FREE_WITH_RUN = (*_PASS_FLAGS, "micro_batch_size", "input_key", "target_key", "workers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="A run folder, to measure at its last weights.")
    parser.add_argument("--model", metavar="NAME", help="A timm model, to measure at its starting weights.")
    parser.add_argument(
        "--dataset", metavar="NAME_OR_PATH", help=f"Default: the run's, or {DEFAULT_DATASET}."
    )
    parser.add_argument("--max-samples", type=int, metavar="N", help="Default: the whole training split.")
    parser.add_argument(
        "--micro-batch-size",
        type=int,
        metavar="N",
        default=argparse.SUPPRESS,
        help="The samples that the model sees at a time. Default: the run's, or the trainer's.",
    )
    parser.add_argument("--json", action="store_true", help="Print only JSON.")
    add_flags(parser, "model", TrainSettings, ("pretrained", "model_kwargs", *_PASS_FLAGS))
    add_flags(parser, "data", DataSettings)


def run(args: argparse.Namespace) -> None:
    flags = dict(vars(args))
    folder, model, dataset, max_samples, as_json = (
        flags.pop(name) for name in ("run", "model", "dataset", "max_samples", "json")
    )
    if (folder is None) == (model is None):
        raise IGOError("measure takes either a run folder or --model")
    if max_samples is not None:
        check_whole("--max-samples", max_samples)
    if folder is not None and (settled := [name for name in flags if name not in _FREE_WITH_RUN]):
        raise IGOError(f"{flag_of(settled[0])} is settled by the run; it goes with --model")

    from igo_timm.trainer._measuring import describe, measure_model, measure_run

    measure, source = (measure_model, model) if folder is None else (measure_run, folder)
    result = measure(source, dataset, max_samples, **flags)
    if is_main_process():
        words = f"On {result['measured_samples']:,} images: {describe(result)}."
        print(json.dumps(result) if as_json else words)
