"""Makes trial passes before a run, to see whether the model suits the data and what fits in memory."""

import math
import re
from contextlib import ExitStack
from dataclasses import replace

import psutil
import torch
from torch import Tensor, nn

from igo_timm._errors import IGOError
from igo_timm._outputs import logits_of
from igo_timm.measure._probe import training_mode
from igo_timm.trainer._model import Numerics, choose_precision
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._step import SummedLoss
from igo_timm.trainer.data._settings import DataInfo

_PEAK_OVER_SAVED = 3  # A pass needs about twice the activations that it saves; the rest is a margin.
_OPTIMIZER_COPIES = 3  # Adam's two buffers, and one for reducing gradients.
# Only torch's own allocator on a GPU raises a type of its own. These are the CPU's, a driver's or MPS's,
# and those of cuBLAS and cuDNN.
_NO_MEMORY = re.compile(r"can't allocate memory|out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means that the device or the host ran out of memory."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_NO_MEMORY.search(str(error)))


def place_model(
    model: nn.Module, info: DataInfo, asked: str, channels_last: bool, processes: Processes
) -> Numerics:
    """Put the main process's model on each device, check that it fits the data, and settle the precision."""
    precision = processes.on_main(lambda: choose_precision(asked, model, processes.device))
    numerics = Numerics(processes.device, precision, channels_last)
    numerics.place(model)
    model.zero_grad()
    at_risk = Trial(model, info, numerics).has_strided_conv_on_one_pixel()
    processes.copy_from_main([*model.parameters(), *model.buffers()])
    if at_risk and precision == "bf16" and processes.device.type == "cpu":
        if asked == "auto":
            return replace(numerics, precision="fp32")
        raise IGOError(
            "on a CPU, torch gets bf16 gradients wrong where a strided convolution meets a one-pixel map, "
            "as in this model at this size; use --precision fp32 or a larger --img-size"
        )
    return numerics


class Trial:
    """Runs a model on blank images, to check it or to see what fits in memory, and leaves it unchanged."""

    def __init__(self, model: nn.Module, info: DataInfo, numerics: Numerics) -> None:
        self._model, self._info, self._numerics = model, info, numerics

    def _check_model(self) -> None:
        """Refuse a model that cannot take the data's images, or gives too few logits for its classes."""
        shape = "×".join(map(str, (self._info.in_chans, *self._info.input_size)))
        self._model.eval()
        try:
            with torch.no_grad(), self._numerics.autocast():
                output = self._model(self._blank(2))
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise IGOError(f"the model cannot take {shape} images: {str(error).splitlines()[0]}") from error
        logits, classes = logits_of(output), len(self._info.class_names)
        unnamed = isinstance(output, tuple | list) and not hasattr(output, "logits")  # It may be features.
        if logits.ndim != 2 or logits.shape[1] < classes or (unnamed and logits.shape[1] > classes):
            raise IGOError(
                f"for 2 images the model must return logits of shape (2, {classes})"
                f"{' as its first output' if unnamed else ''}, not {tuple(logits.shape)}"
            )

    def has_strided_conv_on_one_pixel(self) -> bool:
        """Check the model, and tell whether a strided convolution in it gets a map one pixel high or wide.

        In bf16 on a CPU, torch gives such a convolution wrong weight gradients, which may be finite.
        """
        found = []

        def look(conv: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
            found.append(max(conv.stride) > 1 and max(conv.kernel_size) > 1 and 1 in inputs[0].shape[2:])

        with ExitStack() as hooks:
            for module in self._model.modules():
                if isinstance(module, nn.Conv2d):
                    hooks.enter_context(module.register_forward_pre_hook(look))
            self._check_model()
        return any(found)

    def largest_micro_batch(self, size: int, processes_here: int) -> int:
        """Halve `size` until a training pass fits in memory, beside the machine's other processes."""
        if self._numerics.device.type == "cpu":
            # The system kills a process that outgrows its memory, so a trial alone would not come back.
            room = psutil.virtual_memory().available / processes_here
            per_sample = _PEAK_OVER_SAVED * (self._saved_bytes(4) - self._saved_bytes(2)) / 2
            while size > 1 and size * per_sample > room:
                size = math.ceil(size / 2)
        while True:
            try:
                self._pass_beside_optimizer(size)
                return size
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise IGOError("out of memory even with --micro-batch-size 1") from error
            size = math.ceil(size / 2)

    def _pass_beside_optimizer(self, size: int) -> None:
        """Make training passes while holding as much memory as an optimizer's state would."""
        reserved = [torch.empty_like(p) for p in self._model.parameters() for _ in range(_OPTIMIZER_COPIES)]
        self.training_pass(size, repeats=2)  # The second finds gradients there, as in accumulation.
        del reserved

    def _saved_bytes(self, size: int) -> int:
        """Return the bytes that a pass over `size` images saves for its backward pass."""
        sizes = []

        def count(tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes)
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            self.training_pass(size)
        return sum(sizes)

    def training_pass(self, size: int = 2, repeats: int = 1) -> bool:
        """Run forward and backward on blank images, and tell if each trained parameter got a gradient."""
        labels = torch.zeros(size, dtype=torch.int64, device=self._numerics.device)
        try:
            with training_mode(self._model):
                for _ in range(repeats):
                    SummedLoss(self._model, self._numerics)(self._blank(size), labels).backward()
            return all(p.grad is not None for p in self._model.parameters() if p.requires_grad)
        finally:
            self._model.zero_grad()

    def _blank(self, size: int) -> Tensor:
        dtype = self._numerics.batch_format(self._model)["dtype"]
        shape = (size, self._info.in_chans, *self._info.input_size)
        images = torch.zeros(shape, dtype=dtype, device=self._numerics.device)
        return (
            images.contiguous(memory_format=torch.channels_last) if self._numerics.channels_last else images
        )
