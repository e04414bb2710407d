"""`igo-timm train` against timm's train.py: the speed of whole epochs, and the accuracy that each reaches.

Both run heavy ball under one cosine, in the same precision and layout, with a crop and a flip. timm's crop is
a resized one. Both read class folders of PNG files. A repeat is one seed. The epochs between the first and
the last are timed, with their evaluations and saves.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

from contenders import BATCH, FULL_EPOCH, WORKERS, Task, write_class_folders
from harness import DEVICE, in_turn, parser, print_hardware, print_ratio

from igo_timm.trainer._folder import read_metrics
from igo_timm.trainer._model import has_fast_bf16

SHARED = f"--opt momentum --lr 0.4 --weight-decay 5e-4 --smoothing 0 --batch-size {BATCH} --channels-last"
SHARED += f" --sched cosine --warmup-epochs 0 --device {DEVICE.type}"


def times_of(command: list[str], marks: tuple[str, ...]) -> list[float]:
    """When the command printed each line that starts with one of `marks`."""
    times, lines = [], []
    unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        [sys.executable, *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=unbuffered,
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if line.startswith(marks):
                times.append(time.perf_counter())
    if process.returncode:
        raise SystemExit("".join(lines))
    return times


def ours(args: Namespace, flags: list[str], folders: str, output: Path) -> tuple[list[float], float]:
    own = f"--augment crop_flip --sched-kwargs step_on_epochs=False --workers {WORKERS}"
    command = ["-m", "igo_timm", "train", "--dataset", folders, "--output", str(output), *flags, *own.split()]
    return times_of(command, ("Epoch ",)), read_metrics(output)[-1]["eval_top1"]


def timms(args: Namespace, flags: list[str], folders: str, output: Path) -> tuple[list[float], float]:
    own = f"--num-classes 100 -j {WORKERS} --scale 0.7 1 --color-jitter 0 --sched-on-updates --experiment run"
    own += " --amp --amp-dtype bfloat16" if has_fast_bf16(DEVICE) else ""
    command = [str(args.timm_script), "--data-dir", folders, "--output", str(output), *flags, *own.split()]
    times = times_of(command, ("Current checkpoints",))
    *_, last = csv.DictReader((output / "run" / "summary.csv").read_text().splitlines())
    return times, float(last["eval_top1"])


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--timm-script", type=Path, required=True, help="train.py from timm's repository.")
    flags.add_argument("--model", default="convnet_cifar")
    flags.add_argument("--samples", type=int, default=FULL_EPOCH, help="Training images in an epoch.")
    flags.add_argument("--epochs", type=int, default=3, choices=range(3, 11), metavar="3..10")
    args = flags.parse_args()
    print_hardware()
    trainers = {"ours": ours, "timm": timms}
    accuracies: dict[str, list[float]] = {name: [] for name in trainers}

    def rate(name: str, folders: str) -> float:
        run = f"{SHARED} --model {args.model} --epochs {args.epochs} --seed {len(accuracies[name])}"
        with tempfile.TemporaryDirectory() as output:
            ends, top1 = trainers[name](args, run.split(), folders, Path(output))
        accuracies[name].append(top1)
        return args.samples * (args.epochs - 2) / (ends[args.epochs - 2] - ends[0])

    with tempfile.TemporaryDirectory() as folders:
        write_class_folders(Task(args.model, args.dataset, args.samples), Path(folders))
        rates = in_turn({name: partial(rate, name, folders) for name in trainers}, args.repeats, "images/s")
    print_ratio(rates, "ours", "timm")
    for name, values in accuracies.items():
        print(f"{name}: top-1 of each run: {', '.join(f'{value:.1f}%' for value in values)}")


if __name__ == "__main__":
    main()
