"""Run by each of two gloo processes: trains a sharded model, and saves the weights of each run."""

import copy
import gc
import sys
from pathlib import Path
from unittest import mock

import torch
from accelerate import ParallelismConfig, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor
from transformers import LlamaForCausalLM, Trainer, TrainerCallback
from transformers.distributed import DistributedConfig

from igo_timm import IGOConfig
from igo_timm.integrations.transformers._trainer import IGOTrainer
from tests.integrations import transformers_kit as kit

CONFIGS = {
    "trade": IGOConfig(method="trade", batch_multiple=2),
    "paper": IGOConfig(batch_multiple=1, stages=3),
    "written": IGOConfig(batch_schedule="0:2 8:8", rescale=True, max_per_device_train_batch_size=2),
}
CONFIGS["frozen"] = CONFIGS["trade"]  # With the norms frozen, one parameter group is empty.
OTHER_CONFIGS = {"off": IGOConfig(batch_schedule="0:1x"), "doubled": IGOConfig(batch_schedule="0:2x")}
SAVING = {"save_strategy": "steps", "save_steps": 9}
DATA = kit.sentences(48)
EQUAL = [{"input_ids": row["input_ids"][:2]} for row in DATA]


def build(folder, model, method, processes=2, data=DATA, **changes):
    """Twelve stock updates of four sentences, with clipping. A large epsilon makes Adam feel the scale."""
    run = {"per_device_train_batch_size": 2 // processes, "num_train_epochs": 1, "max_grad_norm": 0.5}
    run |= {"weight_decay": 0.1, "adam_epsilon": 1e-3, "learning_rate": 0.01, "optim": "adamw_torch"}
    args = kit.arguments(folder, **run | changes)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(method != "frozen" or "norm" not in name)
    if method == "stock":
        return Trainer(model, args, kit.pad, data)
    return IGOTrainer(model, args, kit.pad, data, igo=(CONFIGS | OTHER_CONFIGS)[method])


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


def check_gradients_stay_sharded(folder):
    """Between micro-batches a process has its shard of the gradient, unless asked to keep all of it."""

    class Watch(TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            reduced.add(next(model.parameters()).grad is not None)

    for asked, wanted in (({}, {True}), ({"sync_each_batch": False}, {False})):
        run = {"gradient_accumulation_steps": 1, "max_steps": 2}
        run["accelerator_config"] = {"gradient_accumulation_kwargs": asked}
        trainer, reduced = under_fsdp_plugin(folder, "doubled", "FULL_STATE_DICT", **run), set()
        trainer.add_callback(Watch)
        fsdp_weights(trainer)
        assert reduced == wanted


def tensor_parallel(folder):
    """Both processes train on the same samples, so the batch is one process's."""
    kit.arguments(folder)  # It starts the process group.
    model = LlamaForCausalLM.from_pretrained(
        folder / "model", distributed_config=DistributedConfig(tp_size=2)
    )
    with mock.patch.object(ParallelismConfig, "_validate_accelerator"):  # It takes only accelerators.
        trainer = build(folder, model, "doubled", processes=1)
    assert (trainer.get_tp_size(), trainer.train().global_step, trainer.plan[0].batch_size) == (2, 6, 8)
    pieces = [
        each.full_tensor() if isinstance(each, DTensor) else each for each in trainer.model.parameters()
    ]
    return torch.cat([piece.flatten() for piece in pieces])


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
    check_gradients_stay_sharded(folder)
    fsdp_weights(under_fsdp_plugin(folder / "stock", "stock", kind, **SAVING | {"save_steps": 3}))
    yield "trade switched", fsdp_weights(under_fsdp_plugin(folder, "trade", kind), first(folder / "stock"))
    AcceleratorState._reset_state()
    PartialState().distributed_type = DistributedType.MULTI_CPU
    yield "doubled with tensor parallelism", tensor_parallel(folder)


def zero(folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # Or it would compile its own all-reduce.
    # Accelerate finds no back end for DeepSpeed on CPUs, and would take each process to be alone.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.NO)

    def weights(method, stage, place, checkpoint=None, other=None, own=None, **changes):
        config = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto")
        config |= dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto")
        buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1000)
        config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets}
        config["zero_optimization"] |= other or {}
        config |= copy.deepcopy(own or {}) | {"zero_force_ds_cpu_optimizer": False}
        if method == "trade":  # DeepSpeed is told of no accumulation at all.
            changes |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
        trainer = build(place, kit.llama(), method, deepspeed=config, use_cpu=False, **changes)
        preview = None if checkpoint or method == "stock" else trainer.plan.starts
        trainer.train(checkpoint and str(checkpoint))
        assert preview is None or preview == trainer.plan.starts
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
    yield "trade at stage 0", weights("trade", 0, folder)

    # Transformers' usual config leaves the optimizer and the scheduler to DeepSpeed.
    adam = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto") | {"torch_adam": True}
    rates = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    optimizer = {"optimizer": {"type": "AdamW", "params": adam}}
    usual = optimizer | {"scheduler": {"type": "WarmupDecayLR", "params": rates}}
    for name, own in (("usual", usual), ("optimizer", optimizer)):
        run = {"own": own, "other": {"offload_optimizer": {"device": "cpu"}}, "warmup_steps": 3}
        saving = SAVING | {"save_steps": 5}
        plain = weights("stock", 2, folder / name / "plain", **run | saving)
        assert torch.equal(weights("off", 2, folder / name / "off", **run | saving), plain)
        assert torch.equal(weights("stock", 2, folder, first(folder / name / "off"), **run), plain)
        assert torch.equal(weights("off", 2, folder, first(folder / name / "plain"), **run), plain)
        for method in ("doubled", "trade"):
            whole = weights(method, 2, folder / name / method, **run | saving)
            assert not torch.equal(whole, plain)
            assert torch.equal(weights(method, 2, folder, first(folder / name / method), **run), whole)
    run = {
        "own": optimizer,
        "other": {"offload_optimizer": {"device": "cpu"}},
        "lr_scheduler_type": "constant",
    }
    plain = weights("stock", 2, folder, gradient_accumulation_steps=4, data=EQUAL, **run)
    torch.testing.assert_close(weights("doubled", 2, folder, data=EQUAL, **run), plain)


def first(folder):
    torch.distributed.barrier()
    return min(folder.glob("checkpoint-*"), key=lambda path: int(path.name.removeprefix("checkpoint-")))


if __name__ == "__main__":
    gc.freeze()  # As conftest.py does for the tests.
    results = dict({"fsdp": fsdp, "zero": zero}[sys.argv[2]](Path(sys.argv[1])))
    if torch.distributed.get_rank() == 0:
        torch.save(results, Path(sys.argv[1], "weights.pt"))
    torch.distributed.destroy_process_group()
