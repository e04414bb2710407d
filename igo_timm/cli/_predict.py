"""Implements `igo-timm predict`, which classifies new images with a run's stored model."""

import argparse
import json
from pathlib import Path

import igo_timm
from igo_timm._errors import IGOError
from igo_timm.cli._evaluate import add_model_arguments
from igo_timm.cli._flags import add_flags
from igo_timm.cli._support import is_main_process
from igo_timm.report._tables import text_table, write_csv
from igo_timm.trainer.data._settings import DataSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="Image files, or folders of them.")
    parser.add_argument("--topk", type=int, default=1, metavar="N", help="Classes for each image. [1]")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--csv", type=Path, metavar="FILE", help="Write the rows to this .csv file.")
    output.add_argument("--json", action="store_true", help="Print only JSON.")
    add_flags(parser, "data", DataSettings, ["workers"])


def run(args: argparse.Namespace) -> None:
    flags = dict(vars(args))
    as_json, csv = flags.pop("json"), flags.pop("csv")
    if csv and csv.suffix.lower() != ".csv":  # `--csv *.jpg` would write over the first photo.
        raise IGOError(f"--csv takes the name of a .csv file to write, not {csv}")
    if csv and not csv.parent.is_dir():
        raise IGOError(f"cannot write {csv}: there is no folder {csv.parent}")
    rows = igo_timm.predict(**flags)
    if not is_main_process():
        return
    if as_json:
        print(json.dumps(rows))
    elif csv:
        try:
            write_csv(rows, csv)
        except OSError as error:
            raise IGOError(f"cannot write {csv}: {error.strerror}") from error
        print(f"Wrote {len(rows):,} rows to {csv}.")
    else:
        print(text_table([row | {"probability": f"{row['probability']:.4f}"} for row in rows]))
