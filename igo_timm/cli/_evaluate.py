"""`igo-timm evaluate`."""

import argparse
import json

import igo_timm
from igo_timm.cli._flags import add_flags
from igo_timm.cli._support import is_main_process
from igo_timm.data._settings import DataSettings
from igo_timm.training._settings import PRECISIONS, SCORING_DATA_SETTINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--dataset", metavar="NAME_OR_PATH", help="The data. Default: the run's.")
    parser.add_argument("--best", action="store_true", help="Score the best epoch's weights, not the last.")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto", help="auto is the run's.")
    parser.add_argument("--micro-batch-size", type=int, metavar="N", help="Default: the run's.")
    parser.add_argument("--json", action="store_true", help="Print only JSON.")
    add_flags(parser, "data", DataSettings, SCORING_DATA_SETTINGS)


def run(args: argparse.Namespace) -> None:
    flags = dict(vars(args))
    as_json = flags.pop("json")
    result = igo_timm.evaluate(**flags)
    if is_main_process():
        print(
            json.dumps(result)
            if as_json
            else f"Top-1 {result['eval_top1']:.2f}% on {result['eval_samples']:,} images."
        )
