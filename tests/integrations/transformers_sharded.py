"""Run by each of two gloo processes: trains a sharded model, and saves the weights of each run."""

import gc
import sys
from pathlib import Path

import pytest
import torch
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor
from transformers import LlamaForCausalLM, Trainer
from transformers.distributed import DistributedConfig

from igo_timm import IGOConfig, IGOError
from igo_timm.integrations.transformers._trainer import IGOTrainer
from tests.integrations import transformers_kit as kit

CONFIGS = {
    "trade": IGOConfig(method="trade", batch_multiple=2),
    "paper": IGOConfig(batch_multiple=1, stages=3),
    "written": IGOConfig(batch_schedule="0:2 8:8", rescale=True),
}
CONFIGS["frozen"] = CONFIGS["trade"]  # With the norms frozen, one parameter group is empty.
SAVING = {"save_strategy": "steps", "save_steps": 9}
DATA = kit.sentences(48)


def build(folder, model, method, processes=2, **changes):
    """Twelve stock updates of four sentences, with clipping. A large epsilon makes Adam feel the scale."""
    run = {"per_device_train_batch_size": 2 // processes, "num_train_epochs": 1, "max_grad_norm": 0.5}
    run |= {"weight_decay": 0.1, "adam_epsilon": 1e-3, "learning_rate": 0.01, "optim": "adamw_torch"}
    args = kit.arguments(folder, **run | changes)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(method != "frozen" or "norm" not in name)
    if method == "stock":
        return Trainer(model, args, kit.pad, DATA)
    return IGOTrainer(model, args, kit.pad, DATA, igo=CONFIGS[method])


def under_fsdp_plugin(folder, method, kind, **changes):
    """Accelerate takes its FSDP plugin only on an accelerator, so it is put in place here."""
    trainer = build(folder, kit.llama(), method, **changes)
    state = trainer.accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type=kind
    )
    return trainer


def fsdp_weights(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    assert all(isinstance(parameter, DTensor) for parameter in trainer.model.parameters())
    return torch.cat([parameter.full_tensor().flatten() for parameter in trainer.model.parameters()])


def fsdp(folder):
    for method in ("trade", "paper", "written"):
        sharding = DistributedConfig(fsdp_size=2)
        kit.arguments(folder)  # It starts the process group.
        model = LlamaForCausalLM.from_pretrained(folder / "model", distributed_config=sharding)
        trainer = build(folder, model, method)
        trainer.evaluate(DATA[:2])
        yield f"{method} loaded", fsdp_weights(trainer)
    for method, kind in (("paper", "FULL_STATE_DICT"), ("trade", "SHARDED_STATE_DICT")):
        saving = SAVING | {"save_steps": 9 if method == "trade" else 5}
        yield f"{method} whole", fsdp_weights(under_fsdp_plugin(folder / method, method, kind, **saving))
        yield (
            f"{method} resumed",
            fsdp_weights(under_fsdp_plugin(folder, method, kind), first(folder / method)),
        )
    fsdp_weights(under_fsdp_plugin(folder / "stock", "stock", kind, **SAVING | {"save_steps": 3}))
    yield "trade switched", fsdp_weights(under_fsdp_plugin(folder, "trade", kind), first(folder / "stock"))


def zero(folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # Or it would compile its own all-reduce.
    # Accelerate finds no back end for DeepSpeed on CPUs, and would take each process to be alone.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.NO)

    def weights(method, stage, place, checkpoint=None, other=None, **changes):
        config = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto")
        config |= dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto")
        buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1000)
        config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets}
        config["zero_optimization"] |= other or {}
        if method == "trade":  # DeepSpeed is told of no accumulation at all.
            changes |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
        trainer = build(place, kit.llama(), method, deepspeed=config, use_cpu=False, **changes)
        trainer.train(checkpoint and str(checkpoint))
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        assert trainer.args.world_size == 2
        with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
            return torch.cat([parameter.flatten() for parameter in trainer.model.parameters()])

    for stage in (1, 2, 3):
        place = folder / str(stage)
        yield f"paper {stage}", weights("paper", stage, folder)
        yield f"trade {stage}", weights("trade", stage, place, **SAVING)
        yield f"trade {stage} resumed", weights("trade", stage, folder, first(place))
    yield "trade in pieces", weights("trade", 3, folder, other={"sub_group_size": 100})
    yield "written", weights("written", 2, folder)
    yield "frozen", weights("frozen", 2, folder)
    with pytest.raises(IGOError, match="offloading"):
        weights("trade", 2, folder, other={"offload_optimizer": {"device": "cpu"}})


def first(folder):
    torch.distributed.barrier()
    return min(folder.glob("checkpoint-*"), key=lambda path: int(path.name.removeprefix("checkpoint-")))


if __name__ == "__main__":
    gc.freeze()  # As conftest.py does for the tests.
    results = dict({"fsdp": fsdp, "zero": zero}[sys.argv[2]](Path(sys.argv[1])))
    if torch.distributed.get_rank() == 0:
        torch.save(results, Path(sys.argv[1], "weights.pt"))
    torch.distributed.destroy_process_group()
