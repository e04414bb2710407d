"""trade.py's command line."""

import argparse
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from igo_timm import IGOError
from igo_timm.cli._support import make_parser, run_command
from igo_timm.data._settings import DEFAULT_DATASET
from igo_timm.experiments._summary import check_unused, output_folder, write_summary
from igo_timm.report._tables import text_table
from trade_study.ledger import Ledger, NotRun, Result, Trial
from trade_study.protocol import Protocol
from trade_study.summary import summarise
from trade_study.variants import rules_of
from trade_study.workloads import Sources, Workload

_STAGES = ("tune", "diagnose", "final")
_logger = logging.getLogger("igo_timm.trade_study")


def main(description: str, scales: Mapping[str, Sequence[Workload]]) -> int:
    parser = make_parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [workload.name for workload in scales["cpu"]]
    parser.add_argument("--scale", choices=list(scales), default="cpu", help="[%(default)s]")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names, help="Default: all.")
    parser.add_argument(
        "--stages",
        nargs="*",
        choices=_STAGES,
        default=_STAGES,
        help="Default: all. With none, only summarise.",
    )
    parser.add_argument("--dataset", default=DEFAULT_DATASET, help="CIFAR-100, on the Hub or in a folder.")
    parser.add_argument("--text", help="A data set on the Hub or in a folder. Default: the standard library.")
    parser.add_argument("--text-key", default="text", help="Its column. [%(default)s]")
    parser.add_argument("--timm-script", type=Path, help="train.py from timm's repository, for finetune.")
    parser.add_argument(
        "--output", help="Default: runs/trade-SCALE. Commands may share it, to use more cores."
    )
    parser.add_argument("--dry-run", action="store_true", help="List each workload's next runs, and stop.")
    args = parser.parse_args()
    return run_command(lambda: _study(args, description, scales[args.scale]))


def _study(args: argparse.Namespace, description: str, workloads: Sequence[Workload]) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise IGOError("each run takes one process; to use more, start this command several times")
    runs_script = "finetune" in args.workloads and args.stages and not args.dry_run
    if runs_script and not (args.timm_script and args.timm_script.is_file()):
        raise IGOError("finetune needs --timm-script, the path of train.py; or leave it out of --workloads")
    warnings.filterwarnings("ignore", "The traded run has only|This run makes only")  # The losses show that.
    sources = Sources(args.dataset, args.text, args.text_key, args.timm_script)
    folder = output_folder(args.output or f"runs/trade-{args.scale}")
    check_unused(folder)
    for workload in (each for each in workloads if each.name in args.workloads):
        ledger = Ledger(folder, None if args.dry_run else partial(_run, workload, sources))
        try:
            _run_stages(Protocol(workload, workload.setting(sources), ledger), args.stages)
        except NotRun as missing:
            print(text_table([trial._asdict() for trial in missing.args[0]]), end="\n\n")
    if not args.dry_run:
        summary = summarise([Protocol(each, each.setting(sources), Ledger(folder)) for each in workloads])
        write_summary(summary, folder, description=description, caption=f"{args.scale} scale")
        print(f"{text_table(summary.tables['Final runs'])}\n\nThe summary is {folder / 'summary.md'}.")


def _run_stages(protocol: Protocol, stages: Sequence[str]) -> None:
    """A stage also makes the tuning runs that it needs."""
    if "diagnose" in stages:
        protocol.diagnosis()
        protocol.too_large()
    for schedule in protocol.workload.schedules:
        if "tune" in stages:
            protocol.control(schedule)
        if "final" in stages:
            protocol.final(schedule)


def _run(workload: Workload, sources: Sources, trial: Trial, folder: Path) -> Result:
    _logger.info("Running %s.", trial.name)
    with rules_of(trial.arm):
        return workload.run(trial, sources, folder)
