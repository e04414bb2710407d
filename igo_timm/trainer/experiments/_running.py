"""Trains a grid's runs, in this process or in jobs that it starts and stops."""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import igo_timm
from igo_timm._errors import Diverged, IGOError, Interrupted, OutOfMemory
from igo_timm.trainer.experiments._grid import GridRun
from igo_timm.trainer.experiments._outcomes import OUTCOME_FILE, record_end

_logger = logging.getLogger(__name__)
_START_METHOD = "spawn"  # A forked process cannot use CUDA.
SAVING_SECONDS = 10
Command = Callable[[Callable[[], object]], int]


def train_run(run: GridRun, is_main: bool = True, **machine: Any) -> None:
    """Start or continue one of a grid's runs, and then give its GPU memory back."""
    import torch

    _train_and_record(run, is_main, machine)
    if run.settings.get("compile"):  # torch compiles a function only a few times, and keeps each model.
        torch.compiler.reset()
    if torch.cuda.is_initialized():  # Or each job would keep what its largest run needed.
        gc.collect()
        torch.cuda.empty_cache()


def _train_and_record(run: GridRun, is_main: bool, machine: Mapping[str, Any]) -> None:
    """Train the run, and record how it ended. If it diverges, that is its result."""
    keywords: dict[str, Any] = {**run.keywords, **run.callbacks, **machine}
    diverged = None
    try:
        result = igo_timm.train(output=run.folder, resume="auto", **keywords)
        if not result.finished:  # A callback has stopped it, so the next command goes on with it.
            return
    except Diverged as error:
        diverged = str(error)
        _logger.warning("%s diverged, and the grid goes on: %s", run.name, diverged)
    except Interrupted as stop:  # The trainer's own advice is for a single run.
        raise Interrupted(f"stopped and saved in {run.folder}. To continue, repeat the command.") from stop
    except OutOfMemory as error:
        raise IGOError(
            f"{run.name} ran out of memory. Repeat the command with fewer --jobs, or start anew with another "
            f"--output and a lower --micro-batch-size or --max-micro-batch-size"
        ) from error
    if is_main:
        record_end(run, diverged)


def train_in_jobs(
    runs: Sequence[GridRun],
    count: int,
    command: Command,
    seconds_left: Callable[[], float],
    after_run: Callable[[], object],
) -> None:
    """Train the runs in `count` child processes, each of which takes the next run when it is free.

    The jobs are stopped in time to save before `seconds_left()` reaches 0. A job whose run fails ends, and
    the others go on. `command` gives a job its log and its exit code, and `after_run` is called whenever a
    job takes a run.
    """
    _check_callbacks_can_be_sent(runs)
    context: Any = multiprocessing.get_context(_START_METHOD)
    count = min(count, len(runs))
    taken = context.RawValue("i", 0)  # The number of runs that the jobs have taken.
    shared = (runs, taken, context.Lock(), command)
    jobs = [context.Process(target=_job, args=(number, count, *shared)) for number in range(count)]
    try:
        for job in jobs:
            job.start()
        seen = None
        while any(job.is_alive() for job in jobs) and seconds_left() > SAVING_SECONDS:
            if seen != taken.value:
                seen = taken.value
                after_run()
            time.sleep(0.1)
        if failed := [job.exitcode for job in jobs if job.exitcode]:
            raise IGOError(f"{len(failed)} of {count} jobs failed, the first with exit code {failed[0]}")
    finally:
        end = time.monotonic() + max(seconds_left(), SAVING_SECONDS)
        while (alive := [job for job in jobs if job.is_alive()]) and time.monotonic() < end:
            for job in alive:
                job.terminate()  # Again and again, since a run that is just ending may miss it.
            time.sleep(0.1)
        for job in alive:
            job.kill()
            job.join()
            _logger.warning("A job did not stop in time. Its run will go on from its last save.")


def _check_callbacks_can_be_sent(runs: Sequence[GridRun]) -> None:
    try:
        pickle.dumps([run.callbacks for run in runs])
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise IGOError(
            f"--jobs and --minutes send each callback to another process, so define it at the top level of "
            f"your script: {error}"
        ) from error


def saved_progress(runs: Sequence[GridRun]) -> set[Path]:
    """Return the files that mark how far the runs have come. Any training that is saved adds to them."""
    marks = ("checkpoints/*.json", OUTCOME_FILE)
    return {path for run in runs for mark in marks for path in run.folder.glob(mark)}


def _job(number: int, count: int, runs: Sequence[GridRun], taken: Any, lock: Any, command: Command) -> None:
    """Train one run after another in a child process, until none is left or the parent dies."""

    def stop_with_parent(parent: Any) -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    def work() -> None:
        import torch

        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // count, 1))
        while True:
            with lock:
                index, taken.value = taken.value, taken.value + 1
            if index >= len(runs):
                return
            machine: dict[str, Any] = {"progress": False} if count > 1 else {}
            if runs[index].settings.get("device") in (None, "cuda") and torch.cuda.device_count() > 1:
                machine["device"] = f"cuda:{number % torch.cuda.device_count()}"
            for handler in logging.getLogger("igo_timm").handlers:
                handler.setFormatter(logging.Formatter(f"{runs[index].name}: %(message)s"))
            train_run(runs[index], **machine)

    threading.Thread(target=stop_with_parent, args=(multiprocessing.parent_process(),), daemon=True).start()
    sys.exit(command(work))
