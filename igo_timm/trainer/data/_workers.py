"""Runs loader workers that outlast a signal to the whole job, but not their parent."""

import atexit
import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from igo_timm._errors import IGOError

_Result = TypeVar("_Result")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def load_in_workers(
    read: Callable[[Any], _Result], tasks: Any, workers: int, pin_memory: bool
) -> Generator[_Result, None, None]:
    """Yield `read(task)` for each task in order, computed in a `DataLoader`'s workers.

    The workers ignore SIGINT and SIGTERM, so that a run can finish its update, and end with their parent.
    """
    dismissed = multiprocessing.RawValue(ctypes.c_bool, False)
    loader = DataLoader(
        tasks,
        batch_size=None,
        collate_fn=functools.partial(_result_or_error, read),
        num_workers=min(workers, len(tasks)),
        pin_memory=pin_memory,
        worker_init_fn=functools.partial(_start_worker, dismissed),
        generator=torch.Generator(),  # Otherwise the loader draws from the global one.
    )
    # At exit, multiprocessing sends SIGTERM to the workers that are left, and would wait for ours for ever.
    dismiss = functools.partial(setattr, dismissed, "value", True)
    atexit.register(dismiss)
    try:
        with _stop_signals_held():
            results = iter(loader)
        for result in results:
            if isinstance(result, IGOError):
                raise result
            yield result
    finally:
        results = None  # type: ignore[assignment]  # Dropping the iterator shuts its workers down in order.
        dismiss()
        atexit.unregister(dismiss)


def _result_or_error(read: Callable[[Any], Any], task: Any) -> Any:
    try:
        return read(task)
    except IGOError as error:  # Raised in a worker, it would arrive with a traceback in its message.
        return error


@contextlib.contextmanager
def _stop_signals_held() -> Iterator[None]:
    """Block SIGINT and SIGTERM while workers start. They inherit that, until `_start_worker` runs."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(dismissed: ctypes.c_bool, worker_id: int) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # The trainer still needs batches to finish its update.
    threading.Thread(target=_exit_with_parent, args=(dismissed,), daemon=True).start()


def _exit_with_parent(dismissed: ctypes.c_bool) -> None:
    """End this worker once its parent has died or dismissed it."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive() and not dismissed.value:
        parent.join(timeout=0.2)
    os._exit(0)
