"""Measures the gradient noise for `variance="auto"`, `--measure-every` and `igo-timm measure`."""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm._order import epoch_order
from igo_timm._seeding import own_randomness
from igo_timm.measure._estimates import summarise
from igo_timm.measure._probe import Draw, Probe, is_repeated, run_probe
from igo_timm.measure._realised import has_realised_delta, realised_delta
from igo_timm.plan._cutting import micro_batches, process_share
from igo_timm.trainer._evaluate import stored_data, stored_model
from igo_timm.trainer._folder import read_config, read_metrics
from igo_timm.trainer._hooks import Loss
from igo_timm.trainer._model import Numerics, build_model, model_config, start_training
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._settings import MIXING_OPTIONS, TrainSettings, check_run
from igo_timm.trainer._step import SummedLoss, mixer
from igo_timm.trainer._transfer import freeze_backbone
from igo_timm.trainer._trial import is_out_of_memory, place_model
from igo_timm.trainer.data._batches import Split
from igo_timm.trainer.data._open import open_data
from igo_timm.trainer.data._settings import DEFAULT_DATASET, DataSettings

_logger = logging.getLogger(__name__)
_PROBE_SAMPLES = 4096
_PROBE_UPDATES = 8  # The full gradient must be known better than an update knows it.
_LEAST_BATCHES = 4
_PROBE_EPOCHS = 2**31  # Probes take the order and augmentation of epochs that no run reaches.


@dataclass(frozen=True)
class Prober:
    """Measures gradient noise on batches of a training split, taking their gradients as the trainer does."""

    model: nn.Module
    split: Split
    settings: TrainSettings
    numerics: Numerics
    processes: Processes
    micro_batch_size: int
    loss: Loss | None = None

    def starting_constants(self, batch_size: int, earlier: Mapping[str, Any] | None) -> dict[str, Any]:
        """Measure the gradient's variance C² and norm K at the starting weights, for `variance="auto"`.

        A resumed run takes them from its config, `earlier`.
        """
        if earlier:
            stored = earlier["measured"]
            if not isinstance(stored, dict) or not stored.keys() >= {"variance", "grad_norm"}:
                raise IGOError("the run's config.json is damaged: it lacks the measured constants")
            return stored
        try:
            noise = summarise(self.probe(_probe_samples(batch_size), batch_size), len(self.split))
            if noise.grad_norm_is_bound and noise.measured_samples < len(self.split):
                noise = summarise(self.probe(len(self.split), batch_size), len(self.split))
            if noise.noise_scale < 1e-9:  # Rounding alone gives about 1e-14.
                raise IGOError("all samples have the same gradient, so there is no noise to graduate")
            if max(noise.variance, noise.grad_norm) > 1e30:
                raise IGOError(f"the gradients explode at the starting weights: C² is {noise.variance:g}")
        except IGOError as error:
            raise IGOError(
                f"variance=auto gives no plan: {error}. Give --variance and --grad-norm"
            ) from error
        _logger.info("At the starting weights: %s.", describe(asdict(noise)))
        if noise.grad_norm_is_bound:
            warnings.warn(
                f"The full gradient cannot be told from zero, so the plan uses an upper bound for grad_norm, "
                f"{noise.grad_norm:.4g}. The paper's K is an upper bound too.",
                stacklevel=2,
            )
        return self.processes.on_main(lambda: asdict(noise))

    def check_watching(self, optimizer: Optimizer) -> None:
        """Refuse `--measure-every` on too little data, and log what it cannot measure in this run."""
        if self.settings.measure_every:
            self._check_size(len(self.split))
            if cause := self._why_no_delta(optimizer):
                _logger.info("realised_delta is not defined %s, and is left out.", cause)

    def after_epoch(self, epoch: int, optimizer: Optimizer, batch_size: int) -> dict[str, Any]:
        """Measure the noise if `--measure-every` is due, and return what to add to the epoch's row.

        A failed measurement gives a warning, and does not end the run.
        """
        if not self.settings.measure_every or (epoch + 1) % self.settings.measure_every:
            return {}
        try:
            probe = self.probe(_probe_samples(batch_size), batch_size, epochs_done=epoch + 1)
        except IGOError as error:
            warnings.warn(f"Nothing was measured after epoch {epoch + 1}: {error}", stacklevel=2)
            return {}
        row = asdict(summarise(probe, len(self.split)))
        if not self._why_no_delta(optimizer):
            keys = ("realised_delta", "realised_delta_se", "realised_delta_is_bound")
            row.update(zip(keys, realised_delta(probe, len(self.split), optimizer, batch_size), strict=True))
        _logger.info("After epoch %d: %s.", epoch + 1, describe(row))
        return row

    def probe(self, samples: int, batch_size: int, epochs_done: int = 0) -> Probe:
        """Take the gradients of up to `samples` samples, in micro-batches as for a batch of `batch_size`."""
        processes, samples = self.processes, min(samples, len(self.split))
        self._check_size(samples)
        size = min(self.micro_batch_size, math.ceil(batch_size / processes.count))
        if size > (fitting := samples // (_LEAST_BATCHES * processes.count)):
            _logger.info(
                "With only %d samples, measuring takes %d at a time, not %d.", samples, fitting, size
            )
            size = fitting
        epoch = _PROBE_EPOCHS + 2 * epochs_done
        order = epoch_order(len(self.split), self.settings.seed, epoch)
        share = process_share(0, samples, processes.rank, processes.count)
        index_batches = [order[places.start : places.stop] for places in micro_batches(share, size)]
        summed_loss = SummedLoss(self.model, self.numerics, self.settings.smoothing, self.loss)
        mix = mixer(self.settings, self.split.num_classes, max(epochs_done - 1, 0))

        def mean_loss(batch: tuple[Tensor, Tensor]) -> Tensor:
            start_training(self.model, self.settings)
            images, labels = batch  # Mixing writes to them, and fp16 may try a batch again.
            return summed_loss(*mix((images.clone(), labels))) / len(labels)

        with own_randomness(self.numerics.device, [self.settings.seed, epoch, processes.rank]):
            return run_probe(
                self.model,
                self._draws(index_batches, epoch),
                mean_loss,
                fp16=self.numerics.precision == "fp16",
                distributed=processes.count > 1,
            )

    def _draws(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[Draw]:
        """Yield the batches of these indices, and some of them again with other augmentation."""
        repeated = [indices for number, indices in enumerate(index_batches) if is_repeated(number)]
        batch_format = self.numerics.batch_format(self.model)
        with (
            closing(self.split.batches(index_batches, epoch=epoch, **batch_format)) as batches,
            closing(self.split.batches(repeated, epoch=epoch + 1, **batch_format)) as repeats,
        ):
            for number, batch in enumerate(batches):
                yield Draw(batch, len(batch[1]))
                if is_repeated(number):
                    yield Draw(next(repeats), len(batch[1]), again=True)

    def _check_size(self, samples: int) -> None:
        least = 2 * _LEAST_BATCHES * self.processes.count  # BatchNorm needs two samples at a time.
        if samples < least:
            raise IGOError(f"measuring needs at least {least} training samples, not {samples}")

    def _why_no_delta(self, optimizer: Optimizer) -> str | None:
        """Return why this run's realised noise level δ is undefined, or None if it can be measured."""
        if not has_realised_delta(optimizer):
            return f"for {self.settings.opt}, whose step is not a fixed mix of gradient and momentum"
        return None if self.settings.clip_grad is None else "where gradients are clipped"


def describe(row: Mapping[str, Any]) -> str:
    """Format a measurement of gradient noise as one line of text, with its standard errors or bounds.

    >>> describe({"variance": 12.0, "variance_se": 0.5, "grad_norm": 0.1, "grad_norm_is_bound": True})
    'variance 12 ± 0.5, grad_norm at most 0.1'
    """
    parts = []
    for name, flag, side in (
        ("variance", "", ""),
        ("grad_norm", "grad_norm_is_bound", "at most"),
        ("noise_scale", "grad_norm_is_bound", "at least"),
        ("realised_delta", "realised_delta_is_bound", "at most"),
    ):
        if name not in row:
            continue
        if row.get(flag):
            parts.append(f"{name} {side} {row[name]:.4g}")
        else:
            parts.append(f"{name} {row[name]:.4g} ± {row[f'{name}_se']:.2g}")
    return ", ".join(parts)


def _probe_samples(batch_size: int) -> int:
    """Return the number of samples to measure on, in a run with this batch size."""
    return max(_PROBE_SAMPLES, _PROBE_UPDATES * batch_size)


def measure_run(run: str, dataset: str | None, max_samples: int | None, **flags: Any) -> dict[str, Any]:
    """Measure the noise at a run's last weights, on its training data. `flags` replace its settings."""
    config = read_config(run)
    if config["loss"]:
        raise IGOError(f"{run} trained with a loss of its own; call igo_timm.measure_noise with a loss_fn")
    kept = ["seed", "smoothing", "batch_size", "freeze_backbone", *(f.name for f in fields(DataSettings))]
    had_stopped_mixing = 0 < config["settings"]["mixup_off_epoch"] < len(read_metrics(run))
    if not had_stopped_mixing:
        kept += ["mixup", "cutmix", "cutmix_minmax", *MIXING_OPTIONS]
    stored = {name: config["settings"][name] for name in kept}
    settings = check_run(**(stored | flags))
    processes = Processes(device=settings.train.device)
    instead = "igo_timm.measure_noise(your_module, loader)"
    model, numerics = stored_model(run, None, False, settings.train.precision, processes.device, instead)
    data = stored_data(run, config, dataset, settings.data, seed=settings.train.seed, device=processes.device)
    if settings.train.freeze_backbone:
        freeze_backbone(model, data.train.num_classes)
    size = flags.get("micro_batch_size") or min(config["micro_batch_size"], settings.train.batch_size)
    return _measure(Prober(model, data.train, settings.train, numerics, processes, size), max_samples)


def measure_model(name: str, dataset: str | None, max_samples: int | None, **flags: Any) -> dict[str, Any]:
    """Measure the noise at the weights with which `train` would start, given the same flags."""
    run = check_run(name, **flags)
    settings, processes = run.train, Processes(device=run.train.device)
    model_cfg = model_config(name, settings)
    data = open_data(
        dataset or DEFAULT_DATASET,
        run.data,
        seed=settings.seed,
        device=processes.device,
        model_cfg=model_cfg,
        pretrained=settings.pretrained,
    )
    model = build_model(name, model_cfg, data.info, settings, settings.pretrained)
    numerics = place_model(model, data.info, settings.precision, True, processes)
    size = flags.get("micro_batch_size") or math.ceil(settings.batch_size / processes.count)
    return _measure(Prober(model, data.train, settings, numerics, processes, size), max_samples)


def _measure(prober: Prober, max_samples: int | None) -> dict[str, Any]:
    size, population = prober.micro_batch_size, len(prober.split)
    try:
        probe = prober.probe(max_samples or population, size * prober.processes.count)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise IGOError(f"out of memory at --micro-batch-size {size}; lower it") from error
        raise
    return asdict(summarise(probe, population))
