"""What IGOTrainer needs of Transformers, of the classes it is combined with, and of the settings."""

import inspect
from collections.abc import Sequence
from typing import Any

import transformers
from accelerate.utils import DistributedType
from transformers import Trainer
from transformers.utils import is_sagemaker_mp_enabled

from igo_timm._errors import IGOError
from igo_timm.integrations.transformers._engines import engine_refusals

SUPPORTED_VERSIONS = "5.24.1 to 5.27"
# Each private method that is called or overridden, with the parameters that are relied on.
PRIVATE_METHODS = {
    "_get_train_sampler": ("train_dataset",),
    "_init_training_state": (
        "max_steps",
        "num_update_steps_per_epoch",
        "num_train_epochs",
        "resume_from_checkpoint",
        "trial",
    ),
    "_inner_training_loop": ("batch_size", "resume_from_checkpoint"),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_maybe_log_save_evaluate": (
        "tr_loss",
        "grad_norm",
        "model",
        "trial",
        "epoch",
        "ignore_keys_for_eval",
        "start_time",
        "learning_rate",
    ),
    "_run_epoch": ("model", "epoch", "trial", "ignore_keys_for_eval", "start_time"),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_save_rng_state": ("output_dir",),
    "_track_num_input_tokens": ("inputs",),
}
PRIVATE_ATTRIBUTES = (
    "_defer_fsdp_gradient_reduction",
    "_globalstep_last_logged",
    "_loss_shifts_labels",
    "_tr_loss",
)
# Those that a Trainer has from the start.
_FIRST_ATTRIBUTES = ("_created_lr_scheduler", "is_distributed_loading_by_transformers")
# The plan decides what these would, so another class's version of one would be ignored.
_REPLACED_METHODS = (
    "_inner_training_loop",
    "_run_epoch",
    "create_scheduler",
    "get_batch_samples",
    "get_train_dataloader",
    "set_initial_training_values",
)


def unsupported_version(missing: str) -> RuntimeError:
    return RuntimeError(
        f"IGOTrainer needs {missing}, which Trainer lacks in transformers {transformers.__version__}; "
        f"it supports transformers {SUPPORTED_VERSIONS}, so install that or a newer igo_timm"
    )


def check_private_methods() -> None:
    for name, needed in PRIVATE_METHODS.items():
        method = getattr(Trainer, name, None)
        if method is None or not set(needed) <= set(inspect.signature(method).parameters):
            raise unsupported_version(f"{name}({', '.join(needed)})")


def check_private_attributes(trainer: Trainer, names: Sequence[str] = PRIVATE_ATTRIBUTES) -> None:
    for name in names:
        if not hasattr(trainer, name):
            raise unsupported_version(name)


def check_bases(combined: type, ours: type) -> None:
    """Refuse a subclass in which a part of `ours`, or of another base, would be passed over."""
    order = combined.__mro__
    for base in order[: order.index(Trainer)]:
        if base is ours:
            continue
        if issubclass(base, Trainer) and not issubclass(base, ours) and order.index(base) < order.index(ours):
            raise IGOError(f"list IGOTrainer first: class {combined.__name__}(IGOTrainer, {base.__name__})")
        for name in _REPLACED_METHODS:
            # Sentence Transformers' loader differs only by a batch sampler, which `check_settings` looks at.
            known = name == "get_train_dataloader" and base.__module__.startswith("sentence_transformers.")
            if name in vars(base) and not known:
                raise IGOError(
                    f"{base.__name__} overrides {name}, but under IGOTrainer the plan sets the batches and "
                    f"rates; override _get_train_sampler, create_optimizer, compute_loss or training_step, "
                    f"and give your scheduler in optimizers="
                )


def check_settings(trainer: Any) -> None:
    check_private_attributes(trainer, _FIRST_ATTRIBUTES)
    args, accelerator = trainer.args, trainer.accelerator
    optim = args.optim.value if hasattr(args.optim, "value") else args.optim
    refusals = engine_refusals(trainer) | {
        "XLA, Megatron-LM or SageMaker's model parallelism; use DDP, FSDP2 or ZeRO": (
            accelerator.distributed_type in (DistributedType.XLA, DistributedType.MEGATRON_LM)
            or is_sagemaker_mp_enabled()
        ),
        f"DataParallel over {args.n_gpu} GPUs, which weights their losses equally; "
        f"launch with torchrun, or show one GPU with CUDA_VISIBLE_DEVICES": args.n_gpu > 1,
        f"optim={optim}, which steps during the backward pass; choose one that does not": (
            optim in ("lomo", "adalomo") or optim.endswith("_layerwise")
        ),
        "split_batches; give one process's share as per_device_train_batch_size": accelerator.split_batches,
        "train_sampling_strategy=batch_rebalance, which fixes the batch; use group_by_length": (
            args.train_sampling_strategy == "batch_rebalance"
        ),
        "a batch_sampler other than the default, or several training sets, which fix each batch's samples": (
            getattr(args, "batch_sampler", "batch_sampler") != "batch_sampler"
            or (hasattr(args, "batch_sampler") and isinstance(trainer.train_dataset, dict))
        ),
        "SPLADE's warm-up of its regulariser, which counts updates; use another loss": any(
            type(each).__name__.startswith("SpladeRegularizer") for each in trainer.callback_handler.callbacks
        ),
        "dataloader_in_order=False, which moves samples between updates; leave it True": (
            not args.dataloader_in_order
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise IGOError(f"IGOTrainer cannot follow a plan with {reason}")
