"""What a growing batch needs of the engines under Trainer: FSDP2, DeepSpeed and torch.compile."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from igo_timm._errors import IGOError

_GRAPH_MODES = ("reduce-overhead", "max-autotune")


def engine_refusals(trainer: Any) -> dict[str, bool]:
    """Each set-up that cannot follow a plan, and whether it is this trainer's."""
    state, parallelism = trainer.accelerator.state, trainer.accelerator.parallelism_config
    loaded = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    splits_samples = (
        trainer.get_tp_size() > 1
        or any((getattr(loaded, size, None) or 1) > 1 for size in ("tp_size", "pp_size", "ep_size"))
        or (parallelism is not None and parallelism.non_data_parallel_size > 1)
    )
    refusals = {
        "tensor, pipeline, expert, context or sequence parallelism; use DDP, FSDP2 or ZeRO": splits_samples,
        "FSDP 1; set the version to 2 in fsdp_config": trainer.is_fsdp_enabled and not state.is_fsdp2,
    }
    if trainer.is_deepspeed_enabled:
        plugin = state.deepspeed_plugin
        config = plugin.hf_ds_config
        refusals |= {
            "DeepSpeed without ZeRO; choose stage 1, 2 or 3": plugin.zero_stage not in (1, 2, 3),
            "an optimizer or scheduler in DeepSpeed's config; remove them, and set optim and "
            "lr_scheduler_type": "optimizer" in config.config or "scheduler" in config.config,
            "ZeRO's offloading, which is untested with a growing batch; turn it off": config.is_offload(),
        }
    return refusals


def reshard(trainer: Any) -> None:
    """After an evaluation FSDP2 may show whole parameters, and an optimizer of those would train nothing."""
    for module in trainer.model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def without_exchange(trainer: Any, model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For all but an update's last micro-batch."""
    accelerator = trainer.accelerator
    if trainer.is_deepspeed_enabled or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False):
        return contextlib.nullcontext()
    if trainer.is_distributed_loading_by_transformers and isinstance(trainer.model, FSDPModule):
        return trainer._defer_fsdp_gradient_reduction()
    return accelerator.no_sync(model)


def check_cuda_graphs(trainer: Any, rounds: Iterable[int]) -> None:
    """`rounds` holds the micro-batches of each kind of update, in the run's order."""
    plugin, counts = trainer.accelerator.state.dynamo_plugin, iter(rounds)
    graphs = plugin.backend == "CUDAGRAPHS" or (plugin.backend != "NO" and plugin.mode in _GRAPH_MODES)
    for module in trainer.model.modules():  # The user may have compiled it, or parts of it.
        compiled = module._compiled_call_impl or module
        settings = getattr(compiled, "get_compiler_config", lambda: None)()
        graphs = graphs or bool(settings and settings.get("triton.cudagraphs"))
    if graphs and next(counts) == 1 and any(count > 1 for count in counts):
        raise IGOError(
            "torch.compile's CUDA graphs overwrite the last pass's gradients, so this run would fail when "
            "its batch first takes two micro-batches; use the default mode or max-autotune-no-cudagraphs"
        )
