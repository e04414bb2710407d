"""Does the trade keep a tuned run's quality in fewer updates? This protocol was fixed before any run.

Workloads, all in fp32 (SCALES holds their sizes and settings):

- language-cosine, language-linear: a small Llama from scratch in Trainer, under AdamW, on bytes seen once.
- vision: a small network from scratch on CIFAR-100 in our trainer, under SHB and a cosine.
- finetune: a pretrained network on part of CIFAR-100 in timm's train.py, under AdamW and a cosine.
- language-nadamw, vision-nesterov: language-cosine under timm's NAdamW and vision under timm's sgd, with
  the same settings. These optimizers already give the fresh gradient a share of the step.
- sft: distilgpt2 with LoRA in TRL's SFTTrainer, under AdamW and linear decay. Its rate is ordinary and
  was not tuned.

The arms are the baseline; its trade, with every default; and the control, which is the baseline's schedule at
the fixed batch that comes nearest to the trade's updates under a cap of 4 starting batches. In Trainer and
train.py the starting batch counts as four accumulated micro-batches, so it grows in quarters. The first four
workloads have all three arms and seeds 30 to 34. The last three have no control, and seeds 30 to 32.

At cpu scale the baselines' batches and rates were tuned on held-out training data with seed 100, by doubling
and halving. So were the controls' rates, at batches of 14, 240 and 52, and vision's momentum and warm-up were
tuned for each of the two arms. The trade is not tuned, and its rule is never tuned on these seeds. The other
scales are not tuned. Runs with other seeds, --cap or --same-micro-batch are for diagnosis, and stay out of
the final table.

The measure is the last weights' top-1 on test images, or their loss on test text. A gain is the mean of the
differences within a seed, with its 95% interval by Student's t. The goal is met if the trade keeps at most
62% of the updates, its mean gain over the baseline is at least -0.2 points or -0.1% of the loss, and the
interval of its gain over the control is not wholly under zero.
"""

import argparse
import csv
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
from trade_study_summary import StudyRun, read_runs, write_summary
from trade_study_workloads import MICRO_BATCHES, Finetune, Language, Sft, Sources, Vision, Workload, read_text

import igo_timm

ARMS = ("baseline", "trade", "control")
SEEDS = (30, 31, 32, 33, 34)


def workloads(language: Language, vision: Vision, finetune: Finetune, sft: Sft) -> dict[str, Workload]:
    linear_control = language.control | {"lr": 2 * language.control["lr"]}  # As it was tuned.
    return {
        "language-cosine": language,
        "language-linear": replace(language, schedule="linear", control=linear_control),
        "language-nadamw": replace(language, nadamw=True, control={}),
        "vision-nesterov": replace(vision, opt="sgd", control={}),
        "finetune": finetune,
        "vision": vision,
        "sft": sft,
    }


SCALES = {
    "paper": workloads(
        Language(64, 2e-3, {"batch_size": 105, "lr": 4e-3}, width=512, layers=8, length=512, sequences=2**20),
        Vision(256, 0.1, {"batch_size": 440, "lr": 0.2}, "resnet18_cifar", epochs=200, warmup_epochs=5),
        Finetune(256, 1e-3, {"batch_size": 412, "lr": 2e-3}, "resnet50.a1_in1k", 224, 20, images=40_000),
        Sft(16, 2e-4, {}, length=512, sequences=2**15),
    ),
    "cpu": workloads(
        Language(8, 2e-3, {"batch_size": 13, "lr": 4e-3}, width=64, layers=2, length=64, sequences=2**15),
        Vision(128, 0.8, {"batch_size": 225, "lr": 4.0, "momentum": 0.7, "warmup_epochs": 5}),
        Finetune(32, 2e-3, {"batch_size": 52, "lr": 4e-3}, "mobilenetv3_small_050.lamb_in1k", 64, 10, 3_200),
        Sft(4, 2e-4, {}, length=16, sequences=2_048, scored=512),
    ),
    "smoke": workloads(
        Language(16, 8e-3, {"batch_size": 26, "lr": 8e-3}, length=16, sequences=256, scored=64),
        Vision(16, 0.1, {"batch_size": 26}, epochs=3, warmup_epochs=1, images=64, scored=64),
        Finetune(32, 1e-3, {"batch_size": 52}, "convnet_cifar_small", 16, 3, images=200, scored=100),
        Sft(4, 2e-4, {}, length=8, sequences=32, scored=8),
    ),
}


def final_runs(scale: str) -> Iterator[StudyRun]:
    for seed in SEEDS:
        for name, workload in SCALES[scale].items():
            if workload.control or seed in SEEDS[:3]:
                yield from (StudyRun(scale, name, arm, seed) for arm in ARMS[: 3 if workload.control else 2])


def chosen_runs(args: argparse.Namespace) -> list[StudyRun]:
    """Seed by seed, so that a study that is cut short has whole pairs."""
    runs = [run for run in final_runs(args.scale) if run.workload in args.workloads and run.arm in args.arms]
    if args.seeds:
        runs = [run._replace(seed=seed) for seed in args.seeds for run in runs if run.seed == SEEDS[0]]
    arms = {"trade": f"trade-cap{args.cap}"} if args.cap else {}
    arms |= {"control": "control-same-micro-batch"} if args.same_micro_batch else {}
    return [run._replace(arm=arms.get(run.arm, run.arm)) for run in runs]


def machine() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return f"{model[1] if model else platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def make_run(run: StudyRun, cap: int | None, sources: Sources, table: Path) -> None:
    """Add its row, unless the table has it or another process is making it."""
    try:
        claim = FileLock(sources.scratch / f"{'-'.join(map(str, run))}.lock").acquire(timeout=0)
    except Timeout:
        return
    with claim, tempfile.TemporaryDirectory() as folder:
        if run in read_runs(table):
            return
        print("Running", *run, flush=True)
        workload = SCALES[run.scale][run.workload]
        micro = workload.batch_size // MICRO_BATCHES
        workload = replace(workload, **workload.control) if run.arm.startswith("control") else workload
        if run.arm == "control-same-micro-batch" and isinstance(workload, Finetune):
            workload = replace(workload, micro_batch=micro, batch_size=workload.batch_size // micro * micro)
        trade = {"method": "trade"} | ({"max_batch_size": cap * workload.batch_size} if cap else {})
        code = b"".join(path.read_bytes() for path in sorted(Path(igo_timm.__file__).parent.rglob("*.py")))
        start, cpu_start = time.monotonic(), sum(os.times()[:4])
        result = workload.run(run.seed, trade if run.arm.startswith("trade") else {}, sources, Path(folder))
        row = run._asdict() | {"batch_size": workload.batch_size, "lr": workload.lr} | result._asdict()
        row |= {
            "seconds": round(time.monotonic() - start),
            "cpu_seconds": round(sum(os.times()[:4]) - cpu_start),
        }
        row |= {"machine": machine(), "code_crc": zlib.crc32(code)}
        row |= {"text_crc": zlib.crc32(sources.text) if isinstance(workload, Language | Sft) else ""}
        with FileLock(sources.scratch / "table.lock"), table.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(
                [row.values()] if file.tell() else [row, row.values()]
            )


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
    failed = 0
    for run in runs:
        try:
            make_run(run, args.cap, sources, table)
        except Exception:  # The other runs may have hours to go, and the summary names this one as missing.
            traceback.print_exc()
            failed += 1
    print(write_summary(table, list(final_runs(args.scale)), args.summary or args.output))
    if failed:
        raise SystemExit(f"{failed} of the runs failed; their errors are above")


if __name__ == "__main__":
    main()
