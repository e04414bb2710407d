"""Does the trade keep a tuned run's quality in fewer updates? The protocol was fixed before any run.

Workloads, all in fp32 (SCALES holds their sizes and settings). The first four are the main ones.

- language-cosine, language-linear: a small Llama from scratch in Trainer, under AdamW, on bytes seen once.
- vision: a small network from scratch on CIFAR-100 in our trainer, under SHB and a cosine.
- finetune: a pretrained network on part of CIFAR-100 in timm's train.py, under AdamW and a cosine.
- language-nadamw, vision-nesterov: language-cosine under timm's NAdamW and vision under timm's sgd, with
  the same settings. These optimizers already give the fresh gradient a share of the step.
- sft: distilgpt2 with LoRA in TRL's SFTTrainer, under AdamW and linear decay. Its rate is ordinary and
  was not tuned.
- language-muon, language-large-batch: language-cosine under timm's Muon, and from four times its batch.

In Trainer and train.py the starting batch counts as four accumulated micro-batches, so it grows in quarters.
At cpu scale the main baselines' batches and rates were tuned on held-out training data with seed 100, by
doubling and halving. The other scales' were not. The trade is not tuned, and its rule is never tuned on the
study's seeds. Runs with other seeds, --cap or --same-micro-batch are for diagnosis, and stay out of the final
table.

The measure is the last weights' top-1 on test images, or their loss on test text. A gain is the mean of the
differences within a seed, with its 95% interval by Student's t. An arm meets its goal if it keeps no more of
the updates than it may, its mean gain over the baseline is at least -0.2 points or -0.1% of the loss, and the
interval of its gain over its control, if it has one, is not wholly under zero.

The main workloads have seeds 70 to 74, and the others 70 to 72. The arms are the baseline; its trade with
every default, which may keep 62% of the updates; the trade with batch_boost=2, which may keep 40%; and, for
the main workloads, the boost's control: the baseline's schedule at the fixed batch that takes about as many
updates. The script itself tunes the rate of each control, and of the baselines of language-muon and
language-large-batch: with seed 100, it doubles or halves the rate until both neighbours score worse. It
scores those trials by the study's own measure, which can only favour the arm that is tuned. The momentum and
warm-up of vision's control at cpu scale were tuned at a batch of 240.
"""

import argparse
import csv
import math
import os
import platform
import re
import tempfile
import time
import traceback
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from trade_study_summary import TUNING_ARM, Goal, StudyRun, read_runs, write_summary
from trade_study_workloads import (
    MICRO_BATCHES,
    Finetune,
    Language,
    Result,
    Settings,
    Sft,
    Sources,
    Vision,
    Workload,
    read_text,
)

import igo_timm
from igo_timm._errors import Diverged

ARMS = ("baseline", "trade", "boost", "control")
BOOST = 2
TUNING_SEED = 100
MOST_TUNING_MOVES = 8
SEEDS = (70, 71, 72, 73, 74)
GOALS = {"trade": Goal(0.62, False), "boost": Goal(0.40, True)}
# The baselines whose rates this script tunes.
UNTUNED_WORKLOADS = ("language-muon", "language-large-batch")
# The fixed batch that takes about as many updates as the boost, by the plan of each main workload.
CONTROL_BATCHES = {
    "paper": {"language-cosine": 185, "language-linear": 194, "vision": 773, "finetune": 732},
    "cpu": {"language-cosine": 23, "language-linear": 24, "vision": 380, "finetune": 92},
    "smoke": {"language-cosine": 43, "language-linear": 43, "vision": 32, "finetune": 72},
}


def workloads(language: Language, vision: Vision, finetune: Finetune, sft: Sft) -> dict[str, Workload]:
    linear_control = language.control | {"lr": 2 * language.control["lr"]}
    return {
        "language-cosine": language,
        "language-linear": replace(language, schedule="linear", control=linear_control),
        "language-nadamw": replace(language, optimizer="nadamw", control={}),
        "vision-nesterov": replace(vision, opt="sgd", control={}),
        "finetune": finetune,
        "vision": vision,
        "sft": sft,
        "language-muon": replace(language, optimizer="muon", control={}),
        "language-large-batch": replace(
            language, batch_size=4 * language.batch_size, lr=2 * language.lr, control={}
        ),
    }


SCALES = {
    "paper": workloads(
        Language(64, 2e-3, {"lr": 4e-3}, width=512, layers=8, length=512, sequences=2**20),
        Vision(256, 0.1, {"lr": 0.2}, "resnet18_cifar", epochs=200, warmup_epochs=5),
        Finetune(256, 1e-3, {"lr": 2e-3}, "resnet50.a1_in1k", 224, 20, images=40_000),
        Sft(16, 2e-4, {}, length=512, sequences=2**15),
    ),
    "cpu": workloads(
        Language(8, 2e-3, {"lr": 4e-3}, width=64, layers=2, length=64, sequences=2**15),
        Vision(128, 0.8, {"lr": 4.0, "momentum": 0.7, "warmup_epochs": 5}),
        Finetune(32, 2e-3, {"lr": 4e-3}, "mobilenetv3_small_050.lamb_in1k", 64, 10, 3_200),
        Sft(4, 2e-4, {}, length=16, sequences=2_048, scored=512),
    ),
    "smoke": workloads(
        Language(16, 8e-3, {"lr": 8e-3}, length=16, sequences=256, scored=64),
        Vision(16, 0.1, {"lr": 0.1}, epochs=3, warmup_epochs=1, images=64, scored=64),
        Finetune(32, 1e-3, {"lr": 1e-3}, "convnet_cifar_small", 16, 3, images=200, scored=100),
        Sft(4, 2e-4, {}, length=8, sequences=32, scored=8),
    ),
}


def final_runs(scale: str) -> Iterator[StudyRun]:
    """Yield the protocol's runs seed by seed, so that a study that is cut short has whole pairs."""
    for seed in SEEDS:
        for name, workload in SCALES[scale].items():
            if workload.control:
                yield from (StudyRun(scale, name, arm, seed) for arm in ARMS)
            elif seed in SEEDS[:3]:
                yield from (StudyRun(scale, name, arm, seed) for arm in ("baseline", *GOALS))


def chosen_runs(args: argparse.Namespace) -> list[StudyRun]:
    """List the runs that the flags ask for."""
    runs = [run for run in final_runs(args.scale) if run.workload in args.workloads and run.arm in args.arms]
    if args.seeds:
        runs = [run._replace(seed=seed) for seed in args.seeds for run in runs if run.seed == SEEDS[0]]
    arms = {arm: f"{arm}-cap{args.cap}" for arm in GOALS} if args.cap else {}
    arms |= {"control": "control-same-micro-batch"} if args.same_micro_batch else {}
    return [run._replace(arm=arms.get(run.arm, run.arm)) for run in runs]


def machine() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return f"{model[1] if model else platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


class Runner:
    """Makes runs and adds their rows to a table, which several processes may share."""

    def __init__(self, cap: int | None, sources: Sources, table: Path) -> None:
        self._cap, self._sources, self._table = cap, sources, table

    def make(self, run: StudyRun) -> None:
        """Make one of the study's runs, unless the table has it or another process is making it."""
        workload = self._workload(run)
        trade: Settings = {}
        if run.arm.startswith(tuple(GOALS)):
            trade = {"method": "trade"} | ({"max_batch_size": f"{self._cap}x"} if self._cap else {})
        if run.arm.startswith("boost"):
            trade["batch_boost"] = BOOST
        try:
            self._record(run, workload, trade, wait=0)
        except Timeout:
            print("Another process is running", *run, flush=True)

    def _workload(self, run: StudyRun) -> Workload:
        """Return the run's settings, which may first take some runs to tune its rate."""
        workload = SCALES[run.scale][run.workload]
        if not run.arm.startswith("control"):
            return self._tuned(run, workload) if run.workload in UNTUNED_WORKLOADS else workload
        micro = workload.batch_size // MICRO_BATCHES
        batch_size = CONTROL_BATCHES[run.scale][run.workload]
        control = self._tuned(run, replace(workload, batch_size=batch_size, **workload.control))
        if run.arm == "control-same-micro-batch" and isinstance(control, Finetune):
            return replace(control, micro_batch=micro, batch_size=control.batch_size // micro * micro)
        return control

    def _tuned(self, run: StudyRun, workload: Workload) -> Workload:
        """Double or halve the rate until both neighbours score worse. The table keeps each trial."""

        def score(lr: float) -> float:
            trial = run._replace(arm=f"{TUNING_ARM}-b{workload.batch_size}-lr{lr:g}", seed=TUNING_SEED)
            self._record(trial, replace(workload, lr=lr), {}, wait=-1)
            row = read_runs(self._table)[trial]
            value = float(row["top1"]) if row["top1"] else -float(row["loss"])
            return -math.inf if math.isnan(value) else value

        lr = workload.lr
        for _ in range(MOST_TUNING_MOVES):
            best = max((lr, lr / 2, lr * 2), key=score)
            if best == lr and score(lr) > -math.inf:
                return replace(workload, lr=lr)
            lr = lr / 2 if best == lr else best  # All three may have diverged.
        raise RuntimeError(f"the rate of {run.workload} has not settled by {lr:g}")

    def _record(self, run: StudyRun, workload: Workload, trade: Settings, wait: float) -> None:
        """Train and add the row, unless the table has it. `wait` is for another process's claim on it."""
        sources, table = self._sources, self._table
        claim = FileLock(sources.scratch / f"{'-'.join(map(str, run))}.lock", timeout=wait)
        with claim, tempfile.TemporaryDirectory() as folder:
            if run in read_runs(table):
                return
            print("Running", *run, flush=True)
            package = sorted(Path(igo_timm.__file__).parent.rglob("*.py"))
            code_crc = zlib.crc32(b"".join(path.read_bytes() for path in package))
            start, cpu_start = time.monotonic(), sum(os.times()[:4])
            try:
                result = workload.run(run.seed, trade, sources, Path(folder))
            except Diverged:
                if not run.arm.startswith(TUNING_ARM):
                    raise
                result = Result(0, math.nan)
            row = run._asdict() | {"batch_size": workload.batch_size, "lr": workload.lr} | result._asdict()
            row |= {
                "seconds": round(time.monotonic() - start),
                "cpu_seconds": round(sum(os.times()[:4]) - cpu_start),
                "machine": machine(),
                "code_crc": code_crc,
                "text_crc": zlib.crc32(sources.text) if isinstance(workload, Language | Sft) else "",
            }
            with (
                FileLock(sources.scratch / "table.lock"),
                table.open("a", newline="", encoding="utf-8") as file,
            ):
                lines = [row.values()] if file.tell() else [row, row.values()]
                csv.writer(file, lineterminator="\n").writerows(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    names = list(SCALES["cpu"])
    parser.add_argument("--scale", choices=list(SCALES), default="cpu", help="[%(default)s]")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names, help="Default: all.")
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=ARMS, help="With none, only summarise.")
    parser.add_argument("--seeds", nargs="+", type=int, help="Default: the protocol's.")
    parser.add_argument(
        "--cap", type=int, help="Trade up to this many starting batches, as an arm of its own."
    )
    parser.add_argument(
        "--same-micro-batch",
        action="store_true",
        help="Let BatchNorm see the baseline's micro-batch in finetune's control, as an arm of its own.",
    )
    parser.add_argument("--dataset", default="uoft-cs/cifar100", help="CIFAR-100, on the Hub or in a folder.")
    parser.add_argument("--text", type=Path, help="A UTF-8 file. Default: the standard library's source.")
    parser.add_argument("--timm-script", type=Path, help="train.py from timm's repository, for finetune.")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/trade-study"), help="Processes may share it. [%(default)s]"
    )
    parser.add_argument("--summary", type=Path, help="The summary's folder. Default: the output.")
    args = parser.parse_args(argv)
    table = args.output / "runs.csv"
    runs = [run for run in chosen_runs(args) if run not in read_runs(table)]
    if args.cap is not None and args.cap < 1:
        parser.error("--cap must be at least 1")
    if args.same_micro_batch and args.workloads != ["finetune"]:
        parser.error("--same-micro-batch needs --workloads finetune")
    if any(run.workload == "finetune" for run in runs) and not (
        args.timm_script and args.timm_script.is_file()
    ):
        parser.error("finetune needs --timm-script, the path of train.py; or leave it out of --workloads")
    sources = Sources(args.dataset, read_text(args.text), args.timm_script, args.output / "scratch")
    runner, failed = Runner(args.cap, sources, table), 0
    for run in runs:
        try:
            runner.make(run)
        except Exception:  # The other runs may have hours to go, and the summary names this one as missing.
            traceback.print_exc()
            failed += 1
    print(write_summary(table, list(final_runs(args.scale)), GOALS, args.summary or args.output))
    if failed:
        raise SystemExit(f"{failed} of the runs failed; their errors are above")


if __name__ == "__main__":
    main()
