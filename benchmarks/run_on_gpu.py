"""Run the GPU tests and every benchmark within ten minutes, and write each one's output to a folder."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from igo_timm.trainer.data._settings import DEFAULT_DATASET

_HERE = Path(__file__).resolve().parent


def jobs(dataset: str, timm_script: str | None) -> dict[str, list[str]]:
    """In order of importance, since the time may run out."""

    def benchmark(script: str, flags: str = "") -> list[str]:
        return [str(_HERE / script), "--dataset", dataset, *flags.split()]

    script = ["--timm-script", timm_script] if timm_script else []
    return {
        "tests": [
            "-m",
            "pytest",
            "-q",
            "-m",
            "gpu",
            str(_HERE.parent / "tests"),
        ],
        "figure_5_hours": benchmark("../recipes/reproduce.py", "--scale paper --figures 5 --dry-run"),
        "optimizer_step": benchmark("optimizer_step.py"),
        "time_saved": [
            *benchmark("time_saved.py", f"--repeats 2 --cases adamw muon {'timm' * bool(script)}"),
            *script,
        ],
        "resnet18": benchmark("throughput.py", "--model resnet18_cifar --peers growing model --repeats 2"),
        "wrn28_10": benchmark("throughput.py", "--model wrn28_10 --peers model --samples 12800 --repeats 2"),
        "compile": benchmark("throughput.py", "--model resnet18_cifar --peers compiled graphs --repeats 1"),
        **({"versus_timm": [*benchmark("versus_timm.py", "--repeats 1"), *script]} if script else {}),
        "peers": benchmark("throughput.py", "--samples 12800 --repeats 2 --peers usual"),
        "batch_memory": benchmark("batch_memory.py", "--repeats 1"),
        "startup": benchmark("startup.py", "--repeats 1"),
        "saving": benchmark("saving.py"),
        "epoch_profile": benchmark("epoch_profile.py", "--model resnet18_cifar"),
        "data_memory": [str(_HERE / "data_memory.py")],
    }


def run(arguments: list[str], log: Path, seconds: float) -> str:
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, *arguments], stdout=file, stderr=file, process_group=0)
        try:
            return "done" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--dataset", default=DEFAULT_DATASET)
    parser.add_argument("--timm-script", help="train.py from timm's repository.")
    parser.add_argument("--minutes", type=float, default=9.5)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * args.minutes
    outcomes = {}
    for name, arguments in jobs(args.dataset, args.timm_script).items():
        left = min(deadline - time.monotonic(), 20 * args.minutes)  # No job takes over a third.
        outcomes[name] = run(arguments, args.output / f"{name}.txt", left) if left > 0 else "not started"
        print(f"{name}: {outcomes[name]}", flush=True)
    (args.output / "summary.txt").write_text("".join(f"{name}: {text}\n" for name, text in outcomes.items()))
    return int(set(outcomes.values()) != {"done"})


if __name__ == "__main__":
    raise SystemExit(main())
