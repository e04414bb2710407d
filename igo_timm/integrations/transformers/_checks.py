"""The set-ups that a run refuses before it starts, and the batch sizes that the others can make."""

from typing import Any

from accelerate.utils import DistributedType
from transformers.utils import is_sagemaker_mp_enabled

from igo_timm._checks import check_whole
from igo_timm._errors import IGOError
from igo_timm.integrations.transformers._data import TrainingData, overrides
from igo_timm.plan._config import IGOConfig
from igo_timm.plan._timeline import Limits


def check_settings(trainer: Any, config: IGOConfig) -> None:
    """Refuse the arguments and callbacks of a trainer under which the batch size cannot change at all."""
    args, accelerator = trainer.args, trainer.accelerator
    optim = getattr(args.optim, "value", args.optim)
    refusals = {
        "XLA, Megatron-LM or SageMaker's model parallelism; use DDP, FSDP or ZeRO": (
            accelerator.distributed_type in (DistributedType.XLA, DistributedType.MEGATRON_LM)
            or is_sagemaker_mp_enabled()
        ),
        "DeepSpeed's sequence parallelism, which replaces the data loader; use context parallelism": (
            getattr(accelerator.parallelism_config, "sp_enabled", False)
        ),
        f"optim={optim}, which steps during the backward pass; choose one that does not": (
            optim in ("lomo", "adalomo") or optim.endswith("_layerwise")
        ),
        "SPLADE's warm-up of its regulariser, which counts updates; use another loss": any(
            type(each).__name__.startswith("SpladeRegularizer") for each in trainer.callback_handler.callbacks
        ),
        "a trainer that overrides set_initial_training_values; set its length by max_steps": (
            overrides(trainer, "set_initial_training_values")
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise IGOError(f"igo_timm cannot change the batch size with {reason}")
    if config.max_per_device_train_batch_size is not None:
        limit, least = config.max_per_device_train_batch_size, args.per_device_train_batch_size
        check_whole("max_per_device_train_batch_size", limit, at_least=least)


def has_given_scheduler(trainer: Any) -> bool:
    """Return whether the trainer holds a scheduler that it will not make anew for a run."""
    return trainer.lr_scheduler is not None and not trainer._created_lr_scheduler


def check_own_mean(trainer: Any, data: TrainingData) -> None:
    """Refuse the paper's methods for a trainer whose micro-batches cannot be weighed into one mean."""
    if obstacle := _shared_samples(trainer, data) or _whole_steps(trainer):
        raise IGOError(
            f"the paper's methods weigh each micro-batch themselves, which they cannot do with {obstacle}; "
            f'use IGOConfig(method="trade") or a batch_schedule'
        )


def recutting_obstacle(trainer: Any, data: TrainingData) -> str | None:
    """Name what keeps the run from collating micro-batches of its own, or return None if nothing does."""
    if obstacle := _shared_samples(trainer, data) or _whole_steps(trainer):
        return obstacle
    if data.sampler is None and not data.is_stream:
        return "a data loader or sampler that makes its batches in a way of its own"
    if overrides(trainer, "get_batch_samples"):
        return "a trainer that overrides get_batch_samples"
    return None


def batch_limits(trainer: Any, data: TrainingData) -> Limits:
    """Return the batch sizes that this trainer can make."""
    if _whole_steps(trainer):
        return Limits(data.batch_size, data.batch_size)
    return Limits(data.round_size, data.round_size if recutting_obstacle(trainer, data) else data.processes)


def _shared_samples(trainer: Any, data: TrainingData) -> str | None:
    """Name the parallelism by which several devices share one micro-batch, or return None without any."""
    if trainer.args.n_gpu > 1:
        return "DataParallel"
    if data.processes != trainer.args.world_size:
        return "tensor or context parallelism"
    return None


def _whole_steps(trainer: Any) -> str | None:
    """Name the setting under which only whole steps of the baseline are fair samples, or return None."""
    if hasattr(trainer.args, "steps_per_generation"):
        return "a trainer that generates its samples for whole steps"
    if getattr(trainer.args, "train_sampling_strategy", None) == "batch_rebalance":
        return "train_sampling_strategy=batch_rebalance"
    return None


def foreign_loop(trainer: Any) -> IGOError:
    """Return the error for a trainer whose loop does not call the methods that we wrap."""
    return IGOError(
        f"{type(trainer).__name__} does not train by the loop of Transformers' Trainer, or chooses its own "
        f"checkpoint to resume, so igo_timm cannot change its batch size"
    )
