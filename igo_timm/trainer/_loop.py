"""Runs the epochs of our trainer, with their evaluation, callbacks and saves.

Randomness is seeded from counters, so a resumed run needs only its place to draw the same numbers.
"""

import dataclasses
import itertools
import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from igo_timm._errors import Diverged, Interrupted
from igo_timm._order import epoch_order
from igo_timm.optim._baseline_rates import groups_kept
from igo_timm.optim._rates import write_rates
from igo_timm.plan._cutting import process_share
from igo_timm.plan._plan import Stage
from igo_timm.plan._timeline import Update
from igo_timm.trainer._evaluate import score
from igo_timm.trainer._hooks import added_numbers, asks_to_stop
from igo_timm.trainer._model import start_training
from igo_timm.trainer._run import TrainingRun, draw_curves
from igo_timm.trainer._schedule import report_epochs
from igo_timm.trainer._step import UpdateOutcome, mixer

_logger = logging.getLogger(__name__)


class Tally:
    """Collects the loss and the gradient norm of each update in one epoch, for the epoch's metrics.

    The values stay on the device until they are needed, so that no step waits for them.
    """

    def __init__(self, updates: Sequence[Update], device: torch.device) -> None:
        self.done = 0
        self.skipped = 0
        self.seconds = 0.0
        self._sizes = np.array([update.size for update in updates])
        self._updates_before = updates[0].number
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        self._losses, self._grad_norms = torch.zeros((2, len(updates)), dtype=dtype, device=device)

    def add(self, outcome: UpdateOutcome) -> None:
        self._losses[self.done] = outcome.loss
        if outcome.grad_norm is not None:
            self._grad_norms[self.done] = outcome.grad_norm
        self.skipped += outcome.skipped
        self.done += 1

    def check_finite(self) -> None:
        """Raise `Diverged`, naming the update, if any loss of the epoch so far is not finite."""
        faults = self._losses.isfinite().logical_not().nonzero()
        if len(faults):
            raise Diverged(
                f"the loss is not finite at update {self._updates_before + int(faults[0]) + 1}; "
                f"nothing after it was saved. Try a lower --lr, --warmup-epochs or --clip-grad"
            )

    def summary(self) -> dict[str, Any]:
        """Return the epoch's counts of updates and samples, and its mean training loss."""
        loss = np.average(self._losses.cpu().numpy(), weights=self._sizes)
        return {
            "updates": self.done,
            "samples": int(self._sizes.sum()),
            "skipped_updates": self.skipped,
            "train_loss": float(loss),
        }

    def gradient_summary(
        self, history: Sequence[Mapping[str, Any]], threshold: float, tested: bool
    ) -> dict[str, Any]:
        """Return the epoch's metrics of the gradient norm: its mean, its maximum and its running mean.

        The running mean starts at the run's first update, in `history`. If the epoch is `tested` and that
        mean falls to `threshold`, `updates_to_threshold` gives the update at which it did.
        """
        norms = self._grad_norms.cpu().double().numpy()
        counted = np.flatnonzero(np.isfinite(norms))  # fp16 skips the updates that overflow.
        if not len(counted):
            return {}
        earlier = [row for row in history if "batch_grad_norm" in row]
        counts = [row["updates"] - row["skipped_updates"] for row in earlier]
        total = sum(count * row["batch_grad_norm"] for count, row in zip(counts, earlier, strict=True))
        running = (total + norms[counted].cumsum()) / (sum(counts) + 1 + np.arange(len(counted)))
        summary: dict[str, Any] = {
            "batch_grad_norm": float(norms[counted].mean()),
            "batch_grad_norm_max": float(norms[counted].max()),
            "running_grad_norm": float(running[-1]),
        }
        if tested and (running <= threshold).any():
            summary["updates_to_threshold"] = self._updates_before + int(counted[running <= threshold][0]) + 1
        return summary

    def state_dict(self) -> dict[str, Any]:
        counters = {"done": self.done, "skipped": self.skipped, "seconds": self.seconds}
        return counters | {"losses": self._losses, "grad_norms": self._grad_norms}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.done, self.skipped, self.seconds = state["done"], state["skipped"], state["seconds"]
        self._losses[: self.done].copy_(state["losses"][: self.done])
        self._grad_norms[: self.done].copy_(state["grad_norms"][: self.done])


class _Halted(Exception):
    """Raised to leave the training loop after a callback has asked to stop and the run has been saved."""


class TrainingLoop:
    """Trains a run epoch by epoch, and scores, logs and saves it. `signals` collects requests to stop."""

    def __init__(self, run: TrainingRun, signals: list[int]) -> None:
        self._run, self._signals = run, signals
        self._last_save = self._last_epoch_save = time.monotonic()
        self._halt = False  # Whether a callback has asked to stop. Only the main process knows.

    def train(self) -> None:
        """Train until the run ends or a callback stops it. After a signal, save and raise `Interrupted`."""
        run = self._run
        watched = sys.stderr.isatty() or sys.stdout.isatty()  # `accelerate launch` relays stderr by a pipe.
        # The bar counts samples: updates grow, so their count would misjudge the time left.
        self._bar = tqdm(
            total=run.driver.run_schedule.timeline.total_samples,
            initial=run.driver.run_schedule.timeline.start_of(run.updates),
            unit="img",
            unit_scale=True,
            leave=False,
            dynamic_ncols=True,
            disable=not (run.settings.progress and run.processes.is_main and watched),
        )
        with self._bar, suppress(_Halted):
            while not run.finished:
                row = self._epoch(len(run.history))
                run.history.append(row)
                run.unfinished_epoch = None
                report_epochs(run.driver, [row])
                saved = self._save_or_hold()
                self._report(row)
                added = run.processes.on_main(partial(self._call_on_epoch, row))
                row.update(added)
                if added and saved:  # The callback follows the save, so that it finds the epoch's files.
                    self._save()
                # A signal counts after the last epoch too, or a caller's loop would start its next run.
                stop, halt = run.processes.largest([max(self._signals, default=0), self._halt])
                if (stop or halt) and not saved:
                    self._save()
                self._stop_if(stop, halt)

    def _epoch(self, epoch: int) -> dict[str, Any]:
        """Train what is left of one epoch, score the model, and return the epoch's row of metrics."""
        run = self._run
        updates = self._updates(epoch)
        tally = Tally(updates, run.numerics.device)
        if run.unfinished_epoch:
            tally.load_state_dict(run.unfinished_epoch)
        start = time.perf_counter() - tally.seconds
        stage = self._train_updates(epoch, updates[tally.done :], tally, start)
        tally.check_finite()

        run.processes.copy_from_main(run.model.buffers())  # Score the statistics that are saved.
        scoring = (run.data.eval, run.numerics, run.processes, run.passes.size)
        if run.average:
            run.processes.copy_from_main(run.average.module.buffers())
        row = {
            "epoch": epoch,
            **{name: getattr(stage, name) for name in ("lr", "momentum", "batch_size", "delta")},
            **tally.summary(),
            **score(run.result, *scoring)[0],
        }
        if run.average:
            raw, *_ = score(run.model, *scoring)
            row |= {"raw_top1": raw["eval_top1"], "raw_loss": raw["eval_loss"]}
        if run.settings.stop_grad_norm is not None:
            tested = epoch >= run.settings.stop_after_epochs
            row |= tally.gradient_summary(run.history, run.settings.stop_grad_norm, tested)
        row["seconds"] = time.perf_counter() - start
        optimizer = run.stepper.optimizer
        with groups_kept(optimizer):  # Measure at the rates of the last step, and then restore the groups.
            write_rates(optimizer, run.driver.rates_used())
            return row | run.prober.after_epoch(epoch, optimizer, stage.batch_size)

    def _updates(self, epoch: int) -> list[Update]:
        """List all updates of an epoch, including those that a run resumed within it has already made."""
        run, timeline = self._run, self._run.driver.run_schedule.timeline
        position = timeline.start_of(run.updates)
        origin = (sum(row["updates"] for row in run.history), epoch * timeline.epoch_samples)
        done = dataclasses.replace(timeline, origin=origin, longest_tail=0).updates(stop=position)
        return [
            *(done if run.unfinished_epoch else ()),
            *timeline.updates(position, (epoch + 1) * timeline.epoch_samples),
        ]

    def _train_updates(self, epoch: int, updates: list[Update], tally: Tally, start: float) -> Stage:
        """Make these updates of an epoch, saving or stopping between them. Return the last one's stage."""
        run = self._run
        order = epoch_order(len(run.data.train), run.settings.seed, epoch)
        shares = [self._share(update, order) for update in updates]
        index_batches = list(itertools.chain.from_iterable(shares))
        start_training(run.model, run.settings)
        mix = mixer(run.settings, run.data.train.num_classes, epoch)
        batch_format = run.numerics.batch_format(run.model)
        with closing(run.data.train.batches(index_batches, epoch=epoch, **batch_format)) as batches:
            for update, share in zip(updates, shares, strict=True):
                run.driver.begin(update)
                own = map(mix, itertools.islice(batches, len(share)))  # Lazy: the update seeds the mixing.
                clip_factor = run.driver.clip_factor()
                outcome = run.stepper.update(own, len(share), update.size, update.number, clip_factor)
                tally.add(outcome)
                if run.average:
                    run.average.follow(update)
                self._call_on_update(epoch, update, outcome)
                self._bar.update(update.size)
                if update is not updates[-1]:  # After the last update, `train` saves the epoch.
                    wishes = [max(self._signals, default=0), self._halt, self._save_is_due(update.number + 1)]
                    stop, halt, due = run.processes.largest(wishes)
                    if stop or halt or due:
                        tally.check_finite()
                        tally.seconds = time.perf_counter() - start
                        run.unfinished_epoch = tally.state_dict()
                        self._save()
                        self._stop_if(stop, halt)
        return run.driver.stage(updates[-1])

    def _call_on_epoch(self, row: dict[str, Any]) -> dict[str, float | None]:
        """Call the user's `on_epoch`, and return the numbers that it added to the row."""
        run = self._run
        if run.hooks.on_epoch is None:
            return {}
        given = row | {"epochs": run.settings.epochs}
        edited = dict(given)
        self._halt |= asks_to_stop(run.hooks.on_epoch, edited, run.result)
        added = added_numbers(given, edited)
        if added:
            self._log_to_trackers(added, row["epoch"])
        return added

    def _log_to_trackers(self, values: Mapping[str, Any], epoch: int) -> None:
        known = {name: value for name, value in values.items() if value is not None}
        self._run.processes.accelerator.log(known, step=epoch)

    def _call_on_update(self, epoch: int, update: Update, outcome: UpdateOutcome) -> None:
        run = self._run
        if run.hooks.on_update and run.processes.is_main:
            values = {
                "epoch": epoch,
                "updates": update.number + 1,
                "samples": update.end,
                "batch_size": update.size,
                "lr": max(run.driver.rates_used()),
                "loss": outcome.loss.item(),
            }
            self._halt |= asks_to_stop(run.hooks.on_update, values, run.model)
            start_training(run.model, run.settings)  # It may have scored the model.

    def _share(self, update: Update, order: np.ndarray) -> list[np.ndarray]:
        """Return the indices of the samples that this process takes of an update, by micro-batch."""
        run = self._run
        share = process_share(update.start % len(order), update.size, run.processes.rank, run.processes.count)
        return [order[places.start : places.stop] for places in run.passes.cut(share)]

    def _save_is_due(self, updates: int) -> bool:
        every, minutes = self._run.settings.checkpoint_updates, self._run.settings.checkpoint_minutes
        due_by_count = every and updates % every == 0
        due_by_time = minutes and time.monotonic() - self._last_save >= 60 * minutes
        return bool(due_by_count or due_by_time)

    def _save_or_hold(self) -> bool:
        """Save the epoch that just ended if a save is due, and return whether it was.

        Otherwise its weights are held in memory, for the next save to export.
        """
        run = self._run
        waited = time.monotonic() - self._last_epoch_save >= 60 * run.settings.save_minutes
        (due,) = run.processes.largest([waited or run.finished])
        if due:
            self._save()
            self._last_epoch_save = self._last_save
        else:
            run.processes.on_main(run.hold)
        return bool(due)

    def _save(self) -> None:
        self._run.processes.on_main(self._run.save)
        self._last_save = time.monotonic()

    def _stop_if(self, number: int, halt: int) -> None:
        """End the loop if the signal `number` has arrived, or a callback has asked to `halt`."""
        if number or halt:
            run = self._run
            run.processes.on_main(lambda: draw_curves(run))
            if not number:
                raise _Halted
            stopped = f"stopped by {signal.Signals(number).name} and saved after update {run.updates}"
            if run.finished:
                raise Interrupted(f"{stopped}, the last: the run in {run.folder} is finished")
            raise Interrupted(f"{stopped}. To continue, repeat the command with --resume {run.folder}")

    def _report(self, row: dict[str, Any]) -> None:
        """Send an epoch's row to the trackers, and log a line about it."""
        run = self._run
        if not run.processes.is_main:
            return
        self._log_to_trackers(row, row["epoch"])
        self._bar.clear()
        parts = [f"loss {row['train_loss']:.3f}", f"top-1 {row['eval_top1']:.2f}%"]
        if run.average:
            parts[-1] += f" ({row['raw_top1']:.2f}% unaveraged)"
        parts += [f"lr {row['lr']:.4g}", f"batch {row['batch_size']}"]
        if run.settings.verbose:
            parts += [f"momentum {row['momentum']:.3g}", f"noise level δ {row['delta']:.4g}"]
        parts.append(f"{row['seconds']:.1f} s")
        if row["skipped_updates"]:
            parts.append(f"{row['skipped_updates']} updates skipped by fp16 scaling")
        _logger.info("Epoch %d/%d: %s", row["epoch"] + 1, run.settings.epochs, ", ".join(parts))


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yield a list that collects SIGTERM and Ctrl-C, for a clean stop. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()  # No other may set handlers.
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread else ():
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield received
