"""The wall-clock time that the trade saves: the stock host and ours in turn, on the same samples.

Beside each ratio stands its limit: the ratio if every removed update saved all that it costs the stock run
after its last gradient (the wait for the exchange, clipping and the optimizer's step), and we cost nothing.
A grown micro-batch can pass that limit, since it also makes the passes fewer. Under Trainer, the ratio that
IGO_TIMM_DRY_RUN predicts follows.

adamw, muon, link and fsdp train a small Llama from scratch on Python's standard library, as bytes. link (DDP)
and fsdp run two processes in network namespaces, and need root. timm runs timm's train.py on a part of
CIFAR-100. ddp has no trade: it sets our trainer against a plain DDP loop, on two processes at a fixed batch.
"""

import argparse
import contextlib
import csv
import io
import logging
import math
import os
import re
import runpy
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import contenders
import slow_link
import torch
import transformers
from harness import DEVICE, in_turn, parser, print_hardware, print_ratio, spread, wait_for_device
from timm.optim import create_optimizer_v2
from timm.optim.muon import zeropower_via_newtonschulz
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from transformers.distributed import DistributedConfig

import igo_timm
from igo_timm.plan._config import DEFAULT_GROWTH
from igo_timm.trainer._model import has_fast_bf16

CASES = ("adamw", "muon", "link", "fsdp", "timm", "ddp")
ARMS = ("constant", "trade", "grown", "boosted", "tripled")
LINKED = {"link": "DDP", "fsdp": "FSDP2"}
UPDATES = 240  # Of the stock run, at --size 1.
SEQUENCES, LENGTH, HELD_OUT = 2, 64, 256  # A process's micro-batch, a sequence's bytes, and those scored.
IMAGES, EPOCHS = 16, 8  # timm's batch, and its run.
DDP_SAMPLES = 5_120


class Result(NamedTuple):
    seconds: float
    updates: int
    update_seconds: float
    loss: float


class UpdateClock(transformers.TrainerCallback):
    """Counts the updates, and sums the time from each one's last `start` to its `stop`."""

    def __init__(self) -> None:
        self.updates, self.seconds, self._started = 0, 0.0, 0.0

    def start(self, *_: Any) -> None:
        self._started = _now()

    def stop(self, *_: Any) -> None:
        self.updates += 1
        self.seconds += _now() - self._started

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.stop()

    @contextlib.contextmanager
    def watching_fsdp(self) -> Iterator[None]:
        """FSDP2 exchanges each layer's gradient on the way back, and on a CPU it waits for that."""
        reduce_scatter = DefaultReduceScatter.__call__

        def exchange(*args: Any, **kwargs: Any) -> Any:
            start = _now()
            work = reduce_scatter(*args, **kwargs)
            self.seconds += _now() - start
            self.start()
            return work

        with mock.patch.object(DefaultReduceScatter, "__call__", exchange):
            yield


def _now() -> float:
    wait_for_device()
    return time.perf_counter()


def library_sequences(count: int) -> list[dict[str, torch.Tensor]]:
    """A fixed random choice of sequences, none of which overlap."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8)
    rows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
    if count > len(rows):
        raise SystemExit(f"--size needs {count} sequences, and the standard library has {len(rows)}")
    chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]
    return [{"input_ids": row, "labels": row} for row in rows[chosen].long()]


def language_run(case: str, schedule: str, config: igo_timm.IGOConfig | None, updates: int) -> Result:
    """Train for one epoch under `Trainer`, which follows `config` if there is one."""
    rows = library_sequences(HELD_OUT + updates * SEQUENCES * int(os.environ.get("WORLD_SIZE", 1)))
    transformers.set_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model("llama", vocab_size=256, use_cache=False, **shape)
    )
    muon = create_optimizer_v2(model.to(DEVICE), "muon", lr=2e-2) if case == "muon" else None
    clock = UpdateClock()
    model.get_input_embeddings().weight.register_post_accumulate_grad_hook(clock.start)  # The last gradient.
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(None), clock.watching_fsdp():
        args = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=SEQUENCES,
            learning_rate=2e-3,
            lr_scheduler_type=schedule,
            num_train_epochs=1,
            warmup_steps=updates // 20,
            use_cpu=DEVICE.type == "cpu",
            ddp_find_unused_parameters=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        if case == "fsdp":  # Accelerate's plugin gives DDP on a CPU.
            transformers.utils.logging.disable_progress_bar()
            model = model.from_pretrained(
                None,
                config=model.config,
                state_dict=model.state_dict(),
                distributed_config=DistributedConfig(fsdp_size=2),
            )
        start = _now()
        trainer = transformers.Trainer(
            model, args, train_dataset=rows[HELD_OUT:], optimizers=(muon, None), callbacks=[clock]
        )
        (igo_timm.attach(trainer, config) if config else trainer).train()
        seconds = _now() - start
    held_out = torch.stack([row["input_ids"] for row in rows[:HELD_OUT]]).to(DEVICE)
    with torch.no_grad():
        return Result(seconds, clock.updates, clock.seconds, model(held_out, labels=held_out).loss.item())


def script_run(
    script: Path, folders: str, opt: str, epochs: int = EPOCHS, model: str = "convnet_cifar_small"
) -> Result:
    """Run the whole of timm's script, with its evaluations and saves."""
    flags = f"--model {model} --num-classes 100 --device {DEVICE.type} -j 1 -b {IMAGES} -vb 128"
    flags += f" --opt {opt} --lr 2e-3 --epochs {epochs} --warmup-epochs 0 --sched-on-updates"
    flags += " --scale 0.7 1 --color-jitter 0 --experiment run"
    clock, argv = UpdateClock(), sys.argv
    with (
        tempfile.TemporaryDirectory() as output,
        register_optimizer_step_pre_hook(clock.start),
        register_optimizer_step_post_hook(clock.stop),
    ):
        sys.argv = [str(script), "--data-dir", folders, "--output", output, *flags.split()]
        with contextlib.redirect_stdout(None):
            start = _now()
            runpy.run_path(str(script), run_name="__main__")
            seconds = _now() - start
        sys.argv = argv
        *_, last = csv.DictReader(Path(output, "run", "summary.csv").read_text().splitlines())
    return Result(seconds, clock.updates, clock.seconds, float(last["eval_loss"]))


def compare(arms: Mapping[str, Callable[[], Result]], repeats: int) -> None:
    runs: dict[str, list[Result]] = {name: [] for name in arms}

    def timed(name: str) -> float:
        runs[name].append(arms[name]())
        return runs[name][-1].seconds

    seconds = in_turn({name: partial(timed, name) for name in arms}, repeats, "s")
    for name, results in runs.items():
        losses = ", ".join(f"{result.loss:.4f}" for result in results)
        print(f"{name}: {results[0].updates} updates; final held-out loss of each run: {losses}")
    stock = runs.pop("stock")
    shares = [result.update_seconds / result.seconds for result in stock]
    print(f"steps and exchanges / stock run: {spread(shares)}")
    for name, results in runs.items():
        removed = 1 - results[0].updates / stock[0].updates
        limits = [1 / (1 - removed * share) for share in shares]
        reached = [a.seconds / b.seconds / limit for a, b, limit in zip(stock, results, limits, strict=True)]
        print_ratio(seconds, "stock", name)
        print(f"  limit: {spread(limits)}; reached: {statistics.median(reached):.0%}", flush=True)


def predicted_ratio(run: Callable[[], Result]) -> float:
    """Return how many times as fast a dry run says that this run is. Only the first process is told."""
    with (
        mock.patch.dict(os.environ, IGO_TIMM_DRY_RUN="1"),
        mock.patch("builtins.print") as printed,
        contextlib.suppress(SystemExit),
    ):
        run()
    found = re.search(r"That is ([\d.]+) times as fast", str(printed.call_args_list))
    return float(found[1]) if found else math.nan


def compare_trainers(case: str, args: argparse.Namespace) -> None:
    grown: dict[str, Any] = {
        "batch_multiple": int(os.environ.get("WORLD_SIZE", 1)),
        "max_per_device_train_batch_size": DEFAULT_GROWTH * SEQUENCES,
    }
    configs = {
        "stock": None,
        "constant": igo_timm.IGOConfig(batch_schedule="0:1x"),
        "trade": igo_timm.IGOConfig(method="trade"),
        "grown": igo_timm.IGOConfig(method="trade", **grown),
        "boosted": igo_timm.IGOConfig(method="trade", batch_boost=2, **grown),
        "tripled": igo_timm.IGOConfig(method="trade", batch_boost=3, **grown),
    }
    arms = {name: partial(language_run, case, args.schedule, configs[name]) for name in ("stock", *args.arms)}
    for run in arms.values():  # Imports and kernels load on first use.
        run(8)
    predictions: dict[str, list[float]] = {name: [] for name in args.arms if name != "constant"}

    def predict_and_run(name: str) -> Result:
        run = partial(arms[name], round(UPDATES * args.size))
        if name in predictions:  # Just before the run, since the machine's speed drifts.
            predictions[name].append(predicted_ratio(run))
        return run()

    compare({name: partial(predict_and_run, name) for name in arms}, args.repeats)
    for name, ratios in predictions.items():
        print(f"dry run of {name}: {spread(ratios)}", flush=True)


def fair_muon() -> contextlib.AbstractContextManager[Any]:
    """Muon iterates in bf16. Emulated, that would be nearly all of the run, and flatter us."""
    dtype = torch.bfloat16 if has_fast_bf16(DEVICE) else torch.float32
    print(f"Muon's Newton-Schulz iteration runs in {dtype}")
    iteration = partial(zeropower_via_newtonschulz, dtype=dtype)
    return mock.patch("timm.optim.muon.zeropower_via_newtonschulz", iteration)


def compare_scripts(args: argparse.Namespace) -> None:
    samples = IMAGES * round(UPDATES * args.size / EPOCHS)
    with tempfile.TemporaryDirectory() as folders:
        contenders.write_class_folders(contenders.Task("", args.dataset, samples), Path(folders))
        run = partial(script_run, args.timm_script, folders)
        run("igo_adamw", epochs=1)  # Imports and kernels load on first use.
        compare({"stock": partial(run, "adamw"), "trade": partial(run, "igo_adamw")}, args.repeats)


def compare_with_ddp(args: argparse.Namespace) -> None:
    task = contenders.Task("convnet_cifar_small", args.dataset, round(DDP_SAMPLES * args.size))
    arms = {"ours": partial(contenders.ours_on_processes, task), "plain": partial(contenders.ddp_loop, task)}
    print_ratio(in_turn(arms, args.repeats, "s an epoch"), "ours", "plain")


def main() -> int:
    flags = parser(__doc__)
    flags.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    flags.add_argument(
        "--size", type=float, default=1, help=f"The stock run makes {UPDATES} times this updates."
    )
    flags.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS, help="Ours, under Trainer.")
    flags.add_argument("--schedule", default="cosine", choices=("cosine", "linear"), help="Under Trainer.")
    flags.add_argument("--megabits", type=int, default=100, help="The link's rate in each direction.")
    flags.add_argument("--timm-script", type=Path, help="train.py from timm's repository.")
    flags.add_argument("--rank-of", choices=CASES, help=argparse.SUPPRESS)
    args = flags.parse_args()
    if not 0.1 <= args.size <= 60 or min(args.repeats, args.megabits) < 1:
        flags.error("--size must lie between 0.1 and 60, and --repeats and --megabits be at least 1")
    if LINKED.keys() & args.cases and not slow_link.is_possible():
        flags.error(
            "link and fsdp need root, ip and tc, for network namespaces; or leave them out of --cases"
        )
    if "timm" in args.cases and not (args.timm_script and args.timm_script.is_file()):
        flags.error("the case timm needs --timm-script, the path of train.py; or leave it out of --cases")
    warnings.filterwarnings(
        "ignore", "The traded run has only|This run makes only"
    )  # The losses show what that costs.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 has no other name.
    logging.disable(logging.WARNING)  # Each run would print its plan and its progress.
    if args.rank_of:
        with contextlib.redirect_stdout(sys.stdout if os.environ["RANK"] == "0" else io.StringIO()):
            compare_with_ddp(args) if args.rank_of == "ddp" else compare_trainers(args.rank_of, args)
        torch.distributed.destroy_process_group()
        return 0

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the namespaces are removed.
    print_hardware()
    failed = False
    for case in args.cases:
        rank = [*sys.argv, "--rank-of", case]
        if case in LINKED:
            link = f"{args.megabits} Mbit/s, no added delay"
            print(f"\n{case}: AdamW under {LINKED[case]} on two CPU processes, {link}", flush=True)
            failed |= not slow_link.run_on_both_ends([sys.executable, *rank], args.megabits)
            continue
        if case == "ddp":
            print("\nddp: two CPU processes of one thread, on the loopback address", flush=True)
            launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
            environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            failed |= subprocess.call([sys.executable, *launch.split(), *rank], env=environment) != 0
            continue
        print(f"\n{case}: one process on {DEVICE.type}; threads: {torch.get_num_threads()}", flush=True)
        if case == "timm":
            compare_scripts(args)
        else:
            with fair_muon() if case == "muon" else contextlib.nullcontext():
                compare_trainers(case, args)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
