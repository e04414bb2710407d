"""Implements `igo-timm evaluate`, which scores a run's stored model."""

import argparse
import json

import igo_timm
from igo_timm.cli._flags import add_flags
from igo_timm.cli._support import is_main_process
from igo_timm.report._tables import text_table
from igo_timm.trainer._settings import PRECISIONS, SCORING_DATA_SETTINGS
from igo_timm.trainer.data._settings import DataSettings


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that choose a run's model and say how to run it."""
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--best", action="store_true", help="Use the best epoch's weights, not the last.")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto", help="auto is the run's.")
    parser.add_argument("--device", metavar="NAME", help="Default: the accelerator, if there is one.")
    parser.add_argument("--micro-batch-size", type=int, metavar="N", help="Default: the run's.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--dataset", metavar="NAME_OR_PATH", help="The data. Default: the run's.")
    parser.add_argument("--per-class", action="store_true", help="Add each class's accuracy, worst first.")
    parser.add_argument("--confusion", metavar="FILE", help="Draw the confusion matrix, as in matrix.png.")
    parser.add_argument("--json", action="store_true", help="Print only JSON.")
    add_flags(parser, "data", DataSettings, SCORING_DATA_SETTINGS)


def run(args: argparse.Namespace) -> None:
    flags = dict(vars(args))
    as_json = flags.pop("json")
    result = igo_timm.evaluate(**flags)
    if not is_main_process():
        return
    if as_json:
        print(json.dumps(result))
        return
    print("Top-1 {eval_top1:.2f}% and top-5 {eval_top5:.2f}% on {eval_samples:,} images.".format(**result))
    if args.per_class:
        scored = sorted((row for row in result["per_class"] if row["samples"]), key=lambda row: row["top1"])
        print(text_table([row | {"top1": round(row["top1"], 1)} for row in scored]))
    if args.confusion:
        print(f"The confusion matrix is in {args.confusion}.")
