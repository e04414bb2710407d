"""`measure_noise`, for any model and loader."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from igo_timm._checks import check_whole
from igo_timm._errors import IGOError
from igo_timm._outputs import logits_of
from igo_timm._seeding import own_randomness
from igo_timm.measure._estimates import NoiseMeasurement, summarise
from igo_timm.measure._loaders import Draws
from igo_timm.measure._probe import gather, run_probe, trainable


def measure_noise(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    loss_fn: Callable[[nn.Module, Any], Tensor] | None = None,
    max_batches: int | None = None,
    seed: int = 0,
    distributed: bool = True,
) -> NoiseMeasurement:
    """Measure the variance of one sample's gradient, and the full gradient's norm, at the model's weights.

    The model runs in training mode, one of the loader's batches at a time. Its weights, gradients, buffers
    and mode, and the random state, are left as they were.

    Args:
        model: Any module, perhaps wrapped in `DistributedDataParallel`.
        loader: A `DataLoader`, whose samples are shuffled here, or any iterable of shuffled batches.
        loss_fn: `loss_fn(model, batch)` gives the mean loss of a batch, which is on the model's device.
            The default is cross-entropy, for batches of `(inputs, targets)`.
        max_batches: Stop after this many batches on each process. The default is one epoch.
        seed: Decides the batches, the augmentation and dropout.
        distributed: Where `torch.distributed` is initialised, all processes call this, each with its own
            share of the data, and all get the result. False measures on the calling process alone.

    Returns:
        The paper's C² as `variance`, its K as `grad_norm` and C²/K² as `noise_scale`, with standard errors.

    Example:
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> model = nn.Linear(1, 1, bias=False)
        >>> data = TensorDataset(torch.tensor([[1.0], [3.0]]).repeat(8, 1))  # The gradients are 1 and 3.
        >>> noise = measure_noise(model, DataLoader(data), loss_fn=lambda model, batch: model(*batch).mean())
        >>> round(noise.variance, 4), round(noise.grad_norm, 4), round(noise.noise_scale, 4)
        (1.0, 2.0, 0.25)
    """
    if max_batches is not None:
        check_whole("max_batches", max_batches, at_least=3)
    check_whole("seed", seed, at_least=0)
    distributed = distributed and dist.is_available() and dist.is_initialized()
    model = _unwrapped(model)
    device = trainable(model)[0].device

    def mean_loss(batch: Any) -> Tensor:
        loss = (loss_fn or _cross_entropy)(model, _on_device(batch, device))
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise IGOError("the loss must be one number, the batch's mean, in a tensor that requires grad")
        return loss

    fp16 = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16
    draws = Draws(loader, max_batches, distributed)
    with own_randomness(device, [seed, dist.get_rank() if distributed else 0]):
        probe = run_probe(model, draws, mean_loss, fp16=fp16, distributed=distributed)
    return summarise(probe, sum(gather(draws.population, distributed)))


def _unwrapped(model: Any) -> nn.Module:
    """Take a model out of the wrappers of `torch.compile` and DDP, and refuse a sharded one.

    DDP would exchange buffers in each pass, and wait for a process that has fewer batches.
    """
    model = getattr(model, "_orig_mod", model)  # Inside torch.compile's wrapper.
    if isinstance(model, DistributedDataParallel):
        return _unwrapped(model.module)
    if not isinstance(model, nn.Module):
        raise IGOError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if any(hasattr(p, "placements") or hasattr(p, "_fsdp_flattened") for p in model.parameters()):
        raise IGOError("measure_noise needs the whole model on each process, not a sharded one")
    return model


def _cross_entropy(model: nn.Module, batch: Any) -> Tensor:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise IGOError("batches must be (inputs, targets), or else give loss_fn(model, batch)")
    return nn.functional.cross_entropy(logits_of(model(batch[0])), batch[1])


def _on_device(batch: Any, device: torch.device) -> Any:
    """Copy a batch to the device. It may be used twice, and a model may write to its input."""
    if isinstance(batch, Tensor):
        return batch.to(device, copy=True)
    if isinstance(batch, Mapping):
        return {key: _on_device(item, device) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(_on_device(item, device) for item in batch)
    return batch.to(device) if hasattr(batch, "to") else batch
