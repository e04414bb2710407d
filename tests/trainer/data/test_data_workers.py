import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import igo_timm.trainer.data

TRAINER = """
import signal, sys
from igo_timm.trainer.data._workers import load_in_workers

for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
batches = load_in_workers(int, range(100), workers=2, pin_memory=False)
print(next(batches), flush=True)
sys.stdin.readline()
print(sum(next(batches) for _ in range(50)), flush=True)
"""


@pytest.fixture
def trainer():
    """A process in its own group that has begun an epoch, and its workers."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    root = Path(igo_timm.trainer.data.__file__).parents[3]
    command = [sys.executable, "-c", TRAINER]
    with subprocess.Popen(command, cwd=root, text=True, start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "0\n"
            assert len(psutil.Process(process.pid).children()) >= 2
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_trainer_ends_cleanly_in_mid_epoch_after_signals_to_its_workers(trainer):
    os.killpg(trainer.pid, signal.SIGINT)
    os.killpg(trainer.pid, signal.SIGTERM)
    output, errors = trainer.communicate("\n", timeout=60)
    assert (output, trainer.returncode) == (f"{sum(range(51))}\n", 0), errors
    assert "Traceback" not in errors


def test_workers_do_not_outlive_a_killed_trainer(trainer):
    trainer.kill()
    trainer.communicate(timeout=60)  # The pipes close only when the last worker has gone.
    assert trainer.returncode == -signal.SIGKILL


def test_an_abandoned_epoch_leaves_no_workers(pets, load):
    before = set(multiprocessing.active_children())
    batches = load(pets(), data_path="disk", workers=2).train.batches(np.split(np.arange(24), 12), epoch=0)
    next(batches)
    assert len(set(multiprocessing.active_children()) - before) == 2
    del batches
    assert set(multiprocessing.active_children()) == before
