"""What a changing batch needs of the engines under Trainer: FSDP, DeepSpeed and torch.compile."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm.integrations.transformers._patching import replaced

_GRAPH_MODES = ("reduce-overhead", "max-autotune")


def deepspeed_config(trainer: Any) -> dict[str, Any]:
    """Return DeepSpeed's config, which is empty without DeepSpeed."""
    return (
        trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config if trainer.is_deepspeed_enabled else {}
    )


def deepspeed_makes_scheduler(trainer: Any) -> bool:
    """Return whether the scheduler only comes to exist when Accelerate prepares DeepSpeed's engine."""
    return bool(deepspeed_config(trainer).keys() & {"optimizer", "scheduler"})


def preview_deepspeed_scheduler(trainer: Any, optimizer: Optimizer, steps: int) -> Any:
    """Build the scheduler that DeepSpeed's config names, for a run of this many steps."""
    from deepspeed.runtime import lr_schedules

    config = copy.deepcopy(trainer.accelerator.state.deepspeed_plugin.hf_ds_config)
    config.trainer_config_finalize(trainer.args, trainer.model, steps)
    named = config.config["scheduler"]
    return getattr(lr_schedules, named["type"])(optimizer, **named.get("params", {}))


def reshard(trainer: Any) -> None:
    """Shard an FSDP2 model's parameters again, in case an evaluation has left them whole.

    An optimizer of the whole parameters would train nothing.
    """
    for module in trainer.model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextlib.contextmanager
def clipping_scaled(trainer: Any, factor: float) -> Iterator[None]:
    """Multiply the threshold at which Trainer or DeepSpeed clips the gradient by `factor` for a while."""
    with contextlib.ExitStack() as stack:
        if trainer.is_deepspeed_enabled:
            engine = trainer.model_wrapped
            threshold = engine.gradient_clipping() * factor
            stack.enter_context(replaced(engine, gradient_clipping=lambda: threshold))
            if hasattr(engine.optimizer, "clip_grad"):  # ZeRO's optimizers keep a copy.
                stack.enter_context(replaced(engine.optimizer, clip_grad=threshold))
        elif trainer.args.max_grad_norm:
            stack.enter_context(replaced(trainer.args, max_grad_norm=trainer.args.max_grad_norm * factor))
        yield


def without_exchange(
    trainer: Any, model: nn.Module, baseline_accumulates: bool
) -> contextlib.AbstractContextManager[None]:
    """Return the context for all but an update's last micro-batch, in which processes keep their gradients.

    FSDP then holds whole gradients on every process, so it does that only if the baseline does, or if the
    user has set `sync_each_batch` to False.
    """
    loaded_sharded = getattr(trainer, "is_distributed_loading_by_transformers", False) and isinstance(
        trainer.model, FSDPModule
    )
    is_sharded = trainer.is_fsdp_enabled or isinstance(trainer.model, FSDPModule)
    asked = trainer.args.accelerator_config.gradient_accumulation_kwargs or {}
    if trainer.is_deepspeed_enabled or asked.get("sync_each_batch", is_sharded and not baseline_accumulates):
        return contextlib.nullcontext()
    if loaded_sharded and hasattr(trainer, "_defer_fsdp_gradient_reduction"):
        return trainer._defer_fsdp_gradient_reduction()
    return trainer.accelerator.no_sync(model)


def check_cuda_graphs(trainer: Any, rounds: Iterable[int]) -> None:
    """Refuse CUDA graphs in a run that starts to accumulate. `rounds` counts each update's micro-batches."""
    plugin, counts = trainer.accelerator.state.dynamo_plugin, iter(rounds)
    graphs = plugin.backend == "CUDAGRAPHS" or (plugin.backend != "NO" and plugin.mode in _GRAPH_MODES)
    for module in trainer.model.modules():  # The user may have compiled it, or parts of it.
        compiled = module._compiled_call_impl or module
        settings = getattr(compiled, "get_compiler_config", lambda: None)()
        graphs = graphs or bool(settings and settings.get("triton.cudagraphs"))
    if graphs and next(counts, 0) == 1 and any(count > 1 for count in counts):
        raise IGOError(
            "torch.compile's CUDA graphs overwrite the last pass's gradients, so this run would fail when "
            "its batch first takes two micro-batches; use the default mode or max-autotune-no-cudagraphs"
        )
