"""What a run adds to Trainer's logs, and the figures there that depend on the size of an update."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from igo_timm.plan._plan import Stage

PREFIX = "igo/"
_MOST_WAITING = 256


class RunLog:
    """Wraps the trainer's `log` during a run, to add our keys and to weigh the losses by their samples.

    Attributes:
        samples: The samples that the run has seen, with those before a resume.
        keeps_trainers_figures: Whether Trainer's own loss, rate and speed stand, as the run is the baseline.
        train_loss: The mean loss of the samples, once the run has ended, where Trainer's is not that.
    """

    def __init__(self, trainer: Any, samples: int, seconds: float) -> None:
        """Begin the log of a run that has `samples` and `seconds` behind it."""
        self._trainer, self._log = trainer, trainer.log
        self._first_sample, self._seconds_before, self._start = samples, seconds, time.monotonic()
        self._describe_update: Callable[[], Stage] | None = None
        self._rate = 0.0
        self.keeps_trainers_figures = False
        self._recent, self._whole = _MeanLoss(trainer), _MeanLoss(trainer)
        self.samples = samples
        self.train_loss: float | None = None

    @property
    def seconds(self) -> float:
        """The time that the run has taken, with that before a resume."""
        return round(self._seconds_before + time.monotonic() - self._start, 3)

    def add_update(
        self, describe: Callable[[], Stage], rate: float, losses: list[Tensor], steps: float, end: int
    ) -> None:
        """Note an update that covered `steps` of the baseline's, and ended at sample `end`."""
        self._describe_update, self._rate, self.samples = describe, rate, end
        if not self.keeps_trainers_figures:
            self._recent.add(losses, steps)

    def distrust_trainers_loss(self) -> None:
        """Note that Trainer has lost its sum of the losses so far, by starting its loop again."""
        self._recent.is_trainers = False

    def __call__(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Log through the trainer, with our keys added and the figures that depend on the batch put right."""
        own: dict[str, Any] = {}
        if {"loss", "learning_rate"} <= logs.keys() and self._describe_update:  # Trainer's own entry.
            stage = self._describe_update()
            own = {name: getattr(stage, name) for name in ("stage", "momentum", "batch_size", "delta")}
            if not self.keeps_trainers_figures:
                logs["loss"], logs["learning_rate"] = self._recent.result(logs["loss"]), self._rate
            self._recent.move_into(self._whole)
        if "train_runtime" in logs and "train_loss" in logs:
            self._recent.move_into(self._whole)
            logs["train_loss"] = self.train_loss = self._whole.result(logs["train_loss"])
            if logs["train_runtime"] and not self.keeps_trainers_figures:
                # Trainer takes all updates to be of one size.
                speed = (self.samples - self._first_sample) / logs["train_runtime"]
                logs["train_samples_per_second"] = round(speed, 3)
        else:
            own |= {"samples": self.samples, "seconds": self.seconds}
        # The caller keeps `logs` as its scores, and a search for hyperparameters adds all of those up.
        shown = logs | {PREFIX + name: value for name, value in own.items()}
        self._log(shown, *args, **kwargs)
        logs.update({key: value for key, value in shown.items() if not key.startswith(PREFIX)})


def without_own_keys(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a log's entries without the keys that a run has added."""
    return [{key: value for key, value in entry.items() if not key.startswith(PREFIX)} for entry in history]


class _MeanLoss:
    """Keeps a mean of updates' losses, each weighted by the baseline steps that it covers.

    Attributes:
        is_trainers: Whether Trainer's mean over the updates is the same, as each was one step.
    """

    def __init__(self, trainer: Any) -> None:
        self._gather: Callable[[Tensor], Tensor] = trainer.accelerator.gather
        self._filters = trainer.args.logging_nan_inf_filter
        self._sums = torch.zeros(2, device=trainer.args.device)  # Of the weighted losses, and of the weights.
        self._losses: list[Tensor] = []  # They are summed many at a time, which takes far fewer operations.
        self._weights: list[tuple[float, float]] = []
        self.is_trainers = True

    def add(self, losses: list[Tensor], steps: float) -> None:
        """Add an update, from the losses of its slots, whose sum is its loss."""
        self._losses += [loss.detach() for loss in losses]
        self._weights += [(steps, steps / len(losses))] * len(losses)
        self.is_trainers = self.is_trainers and steps == 1
        if len(self._losses) >= _MOST_WAITING:
            self._sum_up()

    def move_into(self, other: "_MeanLoss") -> None:
        """Add these losses to another mean, and start anew."""
        self._sum_up()
        other._sums += self._sums
        other.is_trainers = other.is_trainers and self.is_trainers
        self._sums.zero_()
        self.is_trainers = True

    def result(self, trainers: float) -> float:
        """Return the mean over all processes, given Trainer's own. Every process must make this call."""
        if self.is_trainers:
            return trainers
        self._sum_up()
        total, weight = self._gather(self._sums[None]).sum(0).tolist()
        return total / weight if weight else trainers

    def _sum_up(self) -> None:
        """Add the waiting losses to the sums, without reading anything back from the device."""
        if not self._losses:
            return
        losses = torch.stack(self._losses).flatten()
        factors, shares = torch.tensor(self._weights, device=losses.device).T
        terms = torch.stack([losses * factors, shares])
        self._sums += (terms.where(losses.isfinite(), 0) if self._filters else terms).sum(1)
        self._losses, self._weights = [], []
