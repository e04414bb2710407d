"""The probe: one pass over batches at fixed weights, which keeps a few sums of their gradients.

A contrast is a batch's gradient minus the mean of those before it, scaled to the variance of one sample.
Contrasts are uncorrelated, so their spread gives standard errors. A repeat is the like difference between
two passes over the same samples, in which only augmentation and dropout are left.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from igo_timm._errors import IGOError

_SKETCH_WIDTH = 2**15
_SKETCHES = 64
_FP16_SCALE = 2.0**16


class Draw(NamedTuple):
    """A batch whose gradient the probe takes.

    Attributes:
        batch: The batch, as the loader gave it.
        size: Its number of samples.
        again: Whether they are the samples of the draw before, augmented anew.
    """

    batch: Any
    size: int
    again: bool = False


def is_repeated(index: int) -> bool:
    """Tell whether a process draws its batch number `index` twice, to measure the augmentation's noise."""
    return index < 4 or index % 8 == 0


class Sketcher:
    """Projects long vectors to short random sketches that have about the same inner products.

    Only the standard errors rest on it.
    """

    def __init__(self, like: Tensor) -> None:
        signs = torch.randint(2, like.shape, dtype=torch.int8, generator=torch.Generator().manual_seed(0))
        self._signs = signs.mul_(2).sub_(1).to(like.device)

    def __call__(self, vector: Tensor) -> np.ndarray:
        signed = vector * self._signs
        if len(signed) > _SKETCH_WIDTH:
            whole = len(signed) // _SKETCH_WIDTH * _SKETCH_WIDTH
            signed, rest = signed[:whole].view(-1, _SKETCH_WIDTH).sum(0), signed[whole:]
            signed[: len(rest)] += rest
        return signed.cpu().numpy()


@dataclass
class Spread:
    """A record of differences between gradients, from which their variance is estimated.

    Attributes:
        squares: For each difference, its squared norm in each parameter.
        sketches: Short random projections of the first few differences.
    """

    squares: list[np.ndarray]
    sketches: list[np.ndarray]

    def add(self, vector: Tensor, sizes: Sequence[int], sketch: Sketcher, most_sketches: int) -> None:
        """Record one difference of gradients, which is a flat vector of parameters of these `sizes`."""
        self.squares.append(torch.stack([part.sum() for part in vector.square().split(sizes)]).cpu().numpy())
        if len(self.sketches) < most_sketches:
            self.sketches.append(sketch(vector))


@dataclass(frozen=True)
class Probe:
    """The result of one pass over the batches at fixed weights, on all processes together.

    Attributes:
        parameters: The trainable parameters.
        mean: The mean gradient of all samples, as one flat vector.
        samples: The number of those samples.
        contrasts: The differences between different batches' gradients.
        repeats: The differences between two passes over the same samples.
        sketch: The projection by which their sketches were made.
    """

    parameters: list[nn.Parameter]
    mean: Tensor
    samples: int
    contrasts: Spread
    repeats: Spread
    sketch: Sketcher


def trainable(model: nn.Module) -> list[nn.Parameter]:
    """List the model's parameters that require a gradient, and raise if there is none."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise IGOError("the model has no trainable parameter whose gradient could be measured")
    return parameters


def gather(value: Any, distributed: bool) -> list[Any]:
    """Return each process's `value`, by rank. If `distributed`, every process must call this."""
    if not distributed:
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def run_probe(
    model: nn.Module,
    draws: Iterable[Draw],
    mean_loss: Callable[[Any], Tensor],
    *,
    fp16: bool,
    distributed: bool,
) -> Probe:
    """Take the gradient of each batch at fixed weights, and record their mean and their spread.

    `draws` is this process's share, which may be empty. If `distributed`, every process must call this.
    """
    parameters = trainable(model)
    sizes = [parameter.numel() for parameter in parameters]
    dtype = torch.promote_types(parameters[0].dtype, torch.float32)
    mean = torch.zeros(sum(sizes), dtype=dtype, device=parameters[0].device)
    sketch, contrasts, repeats = Sketcher(mean), Spread([], []), Spread([], [])
    most_sketches = max(2, _SKETCHES // (dist.get_world_size() if distributed else 1))
    samples, previous = 0, mean
    scale = _FP16_SCALE if fp16 else 1.0  # The loss scale, which halves until the gradient is finite.
    with training_mode(model) as undo:
        for batch, size, again in draws:
            while True:
                gradient = _flat_gradient(mean_loss(batch) * scale, parameters, mean).div_(scale)
                undo()
                if scale == 1 or gradient.isfinite().all():
                    break
                scale /= 2
            if again:
                repeats.add(gradient.sub_(previous).mul_(math.sqrt(size / 2)), sizes, sketch, most_sketches)
                continue
            previous, deviation = gradient, gradient - mean
            mean.add_(deviation, alpha=size / (samples + size))
            if samples:
                deviation.mul_(math.sqrt(size * samples / (samples + size)))
                contrasts.add(deviation, sizes, sketch, most_sketches)
            samples += size

    counts, all_contrasts, all_repeats = zip(*gather((samples, contrasts, repeats), distributed), strict=True)
    contrasts, repeats = _joined(all_contrasts), _joined(all_repeats)
    if distributed:
        dist.all_reduce(mean.mul_(samples / max(sum(counts), 1)))
    # These come after the exchange, so that every process raises them and none is left waiting.
    if len(contrasts.squares) < 2:
        raise IGOError("too few batches to measure a variance; give at least 3, or use a smaller batch size")
    if not (mean.isfinite().all() and np.isfinite(contrasts.squares + repeats.squares).all()):
        raise IGOError("the gradients are not finite at these weights, so their noise cannot be measured")
    return Probe(parameters, mean, sum(counts), contrasts, repeats, sketch)


def _joined(spreads: Sequence[Spread]) -> Spread:
    """Concatenate the records of gradient differences that the processes made into one."""
    squares = [row for spread in spreads for row in spread.squares]
    sketches = [row for spread in spreads for row in spread.sketches]
    return Spread(squares, sketches)


def _flat_gradient(loss: Tensor, parameters: Sequence[nn.Parameter], like: Tensor) -> Tensor:
    """Return the loss's gradient as one vector, with the type and device of `like`.

    Unlike `backward`, this leaves `.grad` alone and runs no hook that might step an optimizer.
    """
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([gradient.to_dense().reshape(-1).to(like) for gradient in gradients])


@contextmanager
def training_mode(model: nn.Module, copies_on: str | None = None) -> Iterator[Callable[[], None]]:
    """Put a model in training mode for a block, and restore its modes and buffers afterwards.

    It yields a function that undoes at once what a forward pass wrote, such as BatchNorm's statistics.
    The buffers' copies wait on the device `copies_on`, or by default beside the buffers.
    """
    modes = [(module, module.training) for module in model.modules()]
    owned = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
    written = [buffer for _, _, buffer in owned]
    # With `max_norm`, an embedding rescales its own rows.
    written += [
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
    ]
    saved = [tensor.detach().to(copies_on or tensor.device, copy=True) for tensor in written]

    def undo() -> None:
        for module, name, buffer in owned:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
        for tensor, value in zip(written, saved, strict=True):
            tensor.detach().copy_(value)

    model.train()
    try:
        with torch.enable_grad():
            yield undo
    finally:
        undo()
        for module, mode in modes:
            module.training = mode
