"""Seconds from the command to its first update, against the imports alone; and of `plan` and `--help`."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import in_turn, parser, print_hardware, print_ratio, spread

_IMPORTS = "import accelerate, datasets, timm, torch; print(flush=True)"


def to_first_update(dataset: str) -> float:
    """The first update is seen by its checkpoint, so the figure includes one save."""
    with tempfile.TemporaryDirectory() as output:
        flags = ["--model", "convnet_cifar", "--dataset", dataset, "--output", output]
        start = time.perf_counter()
        with subprocess.Popen(
            [
                sys.executable,
                "-m",
                "igo_timm",
                "train",
                *flags,
                "--epochs",
                "12",
                "--checkpoint-updates",
                "1",
            ],
            stderr=subprocess.DEVNULL,
        ) as process:
            while not list(Path(output).glob("checkpoints/[0-9]*.json")):
                if process.poll() is not None:
                    raise RuntimeError(f"igo-timm train {' '.join(flags)} failed")
                time.sleep(0.01)
            process.kill()
            return time.perf_counter() - start


def to_first_line(*arguments: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        if not process.stdout or not process.stdout.readline():
            raise RuntimeError(f"python {' '.join(arguments)} failed")
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def main() -> None:
    args = parser(__doc__).parse_args()
    print_hardware()
    to_first_update(args.dataset)  # Fills the cache.
    contenders = {
        "first update": partial(to_first_update, args.dataset),
        "imports": partial(to_first_line, "-c", _IMPORTS),
        "plan": partial(to_first_line, "-m", "igo_timm", "plan"),
        "--help": partial(to_first_line, "-m", "igo_timm", "--help"),
    }
    results = in_turn(contenders, args.repeats, "s")
    print_ratio(results, "first update", "imports")
    beyond = [a - b for a, b in zip(results["first update"], results["imports"], strict=True)]
    print(f"first update - imports: {spread(beyond)} s")


if __name__ == "__main__":
    main()
