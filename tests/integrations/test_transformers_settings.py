"""How IGOTrainer takes its settings, what it says about them, and what it refuses."""

import logging
import os
import warnings
from unittest import mock

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from transformers import HfArgumentParser, Trainer, TrainingArguments

from igo_timm import QHM, SHB, IGOConfig, IGOError
from tests.integrations import transformers_kit as kit

PARSED = IGOConfig(
    optimizer="shb",
    variance=1700.0,
    noise_model="temperature",
    target_shape="cosine",
    batch_shape=(1, 2, 4),
    stages=6,
)


def test_flags(tmp_path):
    flags = "--optimizer shb --variance 1.7e3 --noise_model temperature --target-shape cosine --stages 6"
    flags += " --batch_shape 1,2,4 --optim sgd --use_cpu --max_grad_norm 0"
    _, config = HfArgumentParser((TrainingArguments, IGOConfig)).parse_args_into_dataclasses(flags.split())
    assert config == PARSED
    assert [stage.batch_size for stage in kit.make_trainer(tmp_path, igo=config).plan] == [
        8,
        8,
        16,
        16,
        32,
        32,
    ]


@pytest.mark.parametrize("shape", ["[1, 2, 4]", "1,2,4", "\n  - 1\n  - 2\n  - 4"])
def test_yaml(tmp_path, shape):
    path = tmp_path / "run.yaml"
    path.write_text(
        "use_cpu: true\noptimizer: shb\nvariance: 17e2\nnoise_model: temperature\n"
        f"target_shape: cosine\nstages: 6\nbatch_shape: {shape}\n"
    )
    assert HfArgumentParser((TrainingArguments, IGOConfig)).parse_yaml_file(path)[1] == PARSED


@pytest.mark.parametrize(
    ("settings", "changes", "cls", "group"),
    [
        ({}, {}, torch.optim.AdamW, {}),
        ({}, {"optim": "adafactor"}, transformers.Adafactor, {}),
        ({"optimizer": "shb"}, {"weight_decay": 1e-4}, SHB, {"momentum": 0.9, "weight_decay": 1e-4}),
        ({"optimizer": "igo_nshb", "momentum": 0.5}, {}, QHM, {"momentum": 0.5, "nu": 1}),
        ({"optimizer": "qhm"}, {}, QHM, {"nu": 0.7, "variant": "paper"}),
    ],
)
def test_the_optimizer(tmp_path, settings, changes, cls, group):
    trainer = kit.make_trainer(tmp_path, igo=IGOConfig(**settings), **changes)
    trainer.train()
    assert type(trainer.optimizer.optimizer) is cls
    assert group.items() <= trainer.optimizer.param_groups[0].items()
    last = trainer.plan[kit.logged(trainer, "igo/stage")[-1]]
    assert kit.logged(trainer, "learning_rate")[-1] == pytest.approx(last.lr) != 0.05


@pytest.mark.parametrize(("given", "lr"), [({}, 0.05), ({"lr": 0.2}, 0.2)])
def test_optimizer_cls_and_kwargs_gets_the_learning_rate(tmp_path, given, lr):
    given = {"optimizer_cls_and_kwargs": (SHB, given)}
    assert kit.make_trainer(tmp_path, igo=IGOConfig(), given=given).plan[0].lr == lr


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_a_given_optimizer_keeps_the_ratio_of_its_groups(tmp_path, caplog, wrap):
    model = kit.Classifier()
    groups = [{"params": model.net[0].parameters(), "lr": wrap(0.125)}, {"params": model.net[3].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=wrap(0.25), momentum=0.8)
    config = IGOConfig(method="lr_momentum")
    trainer = kit.make_trainer(tmp_path, model, igo=config, given={"optimizers": (optimizer, None)})
    trainer.train()
    last = trainer.plan[-1]
    assert (trainer.plan[0].lr, trainer.plan[0].momentum) == (0.25, 0.8)
    assert [float(group["lr"]) for group in optimizer.param_groups] == pytest.approx([last.lr / 2, last.lr])
    assert optimizer.param_groups[0]["momentum"] == last.momentum < 0.8
    assert "not from learning_rate=0.05" in caplog.text


def test_an_optimizer_without_a_learning_rate_is_refused(tmp_path):
    model = kit.Classifier()
    given = {"optimizers": (transformers.Adafactor(model.parameters()), None)}
    with pytest.raises(IGOError, match=r"starting lr.*Adafactor"):
        kit.make_trainer(tmp_path, model, igo=IGOConfig(), given=given).train()


def test_a_given_optimizer_may_not_contradict_the_plan(tmp_path):
    model = kit.Classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(IGOError, match=r"names the optimizer shb, but .* AdamW"):
        kit.make_trainer(tmp_path, model, given={"optimizers": (optimizer, None)}).train()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(IGOError, match="replaces the scheduler"):
        kit.make_trainer(tmp_path, model, igo=IGOConfig(), given={"optimizers": (optimizer, scheduler)})


@pytest.mark.parametrize("scheduler", ["constant", "cosine", "reduce_lr_on_plateau"])
def test_the_plan_replaces_the_scheduler(tmp_path, scheduler):
    changes = {"lr_scheduler_type": scheduler, "max_grad_norm": 1.0, "eval_strategy": "epoch"}
    trainer = kit.make_trainer(tmp_path, given={"eval_dataset": kit.points(4)}, **changes)
    trainer.train()
    rates = [trainer.plan[stage].lr for stage in kit.logged(trainer, "igo/stage")]
    assert kit.logged(trainer, "learning_rate") == pytest.approx(rates)


def test_what_the_plan_ignores_is_said_once(tmp_path, caplog):
    trainer = kit.make_trainer(tmp_path, lr_scheduler_type="cosine", max_grad_norm=1.0)
    with caplog.at_level(logging.WARNING):
        trainer.train()
        trainer.train()
    for words in ("replaces lr_scheduler_type=cosine", "max_grad_norm=1", "values for ResNet18"):
        assert caplog.text.count(words) == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"learning_rate": 2e-4}, "lr 0.0002"), ({"weight_decay": 0.05}, "weight decay 0.05")],
)
def test_adam_sized_settings_warn_only_with_the_papers_optimizers(tmp_path, changes, words):
    with pytest.warns(UserWarning, match=f"Adam-sized {words}.*leave optimizer out of IGOConfig"):
        kit.make_trainer(tmp_path, **changes).train()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Adam-sized")
        kit.make_trainer(tmp_path, igo=IGOConfig(), **changes).train()
        kit.make_trainer(tmp_path).train()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"igo": IGOConfig(variance="auto")}, "variance=auto"),
        ({"igo": IGOConfig(method="momentum")}, "adamw as set does not depend on momentum"),
        ({"igo": IGOConfig(momentum=0.5)}, "momentum is 0.5"),
        ({"igo": IGOConfig(optimizer="shb", nu=0.5)}, "nu and variant"),
        ({"igo": IGOConfig(optimizer="adamw")}, "leave it out.*shb, qhm, nshb"),
        ({"igo": IGOConfig(batch_size=64)}, "per_device_train_batch_size"),
        ({"igo": IGOConfig(num_samples=64)}, "num_samples"),
        ({"igo": {"method": "lr"}}, "must be an IGOConfig"),
        ({"data": [], "train_sampling_strategy": "sequential"}, "empty"),
        ({"data": kit.points(3), "dataloader_drop_last": True}, "dataloader_drop_last"),
        ({"data": kit.Stream([]), "max_steps": 0}, "max_steps"),
        ({"num_train_epochs": 0}, "num_train_epochs"),
        ({"optim": "lomo"}, "optim=lomo"),
        ({"optim": "galore_adamw_layerwise"}, "optim=galore_adamw_layerwise"),
    ],
)
@pytest.mark.parametrize("call", ["train", "print_plan"])
def test_refusals(tmp_path, changes, message, call):
    with pytest.raises(ValueError, match=message):
        getattr(kit.make_trainer(tmp_path, **changes), call)()


def test_the_warm_up_of_splade_is_refused(tmp_path):
    callbacks = pytest.importorskip("sentence_transformers.sparse_encoder.callbacks")
    warm_up = object.__new__(callbacks.SpladeRegularizerWeightSchedulerCallback)  # Its loss needs a model.
    with pytest.raises(IGOError, match="SPLADE's warm-up"):
        kit.make_trainer(tmp_path, given={"callbacks": [warm_up]})


@pytest.mark.parametrize(
    "changes",
    [
        {"torch_compile_mode": "reduce-overhead"},
        {"torch_compile_backend": "cudagraphs"},
        "module",
        "in place",
    ],
)
@mock.patch.dict(os.environ)  # Version 4 leaves the backend there.
def test_cuda_graphs_are_refused_where_accumulation_would_start_in_mid_run(tmp_path, changes):
    if changes == "module":
        pytest.importorskip("accelerate", minversion="1.13")  # Before, it fails on a partly compiled model.

    class Started(Exception):
        pass

    class Stop(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            raise Started

    def train(**run):
        model = kit.Classifier()
        if changes == "module":
            model.net = torch.compile(model.net, mode="max-autotune")
        elif changes == "in place":
            model.compile(mode="reduce-overhead")
        run |= changes if isinstance(changes, dict) else {}
        kit.make_trainer(tmp_path, model, kit.points(96), given={"callbacks": [Stop]}, **run).train()

    AcceleratorState._reset_state()
    try:
        with pytest.raises(IGOError, match=r"CUDA graphs.*max-autotune-no-cudagraphs"):
            train(gradient_accumulation_steps=1)
        for run in ({}, {"gradient_accumulation_steps": 1, "igo": IGOConfig(method="lr")}):
            with pytest.raises(Started):
                train(**run)
    finally:
        AcceleratorState._reset_state()


@pytest.mark.parametrize(("optimizer", "named"), [("shb", "use shb"), (None, "adamw_torch")])
def test_the_model_card_names_the_plan_and_the_optimizer_that_ran(tmp_path, optimizer, named):
    config, given = IGOConfig(optimizer=optimizer), {"data_collator": kit.pad}
    trainer = kit.make_trainer(tmp_path, kit.language_model(), kit.sentences(45), igo=config, given=given)
    trainer.train()
    trainer.create_model_card()
    card = (tmp_path / "README.md").read_text().lower()
    assert named in card
    assert "lr_scheduler_type: igo_timm, method lr_batch" in card
    assert f"batch {trainer.plan[0].batch_size}" in card
    assert trainer.args.lr_scheduler_type == "linear"


def test_a_paper_plan_is_printed_before_training(tmp_path, capsys):
    trainer = kit.make_trainer(tmp_path)
    trainer.print_plan()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith(f"the batch grows from 8 to {trainer.plan[-1].batch_size}")
    assert sum(line.lstrip()[0].isdigit() for line in lines[1:] if line) == len(trainer.plan)


def test_a_paper_plan_is_drawn_before_training(tmp_path):
    kit.make_trainer(tmp_path).print_plan(tmp_path / "plan.svg")
    assert (tmp_path / "plan.svg").stat().st_size > 1000


def test_the_only_new_public_names_are_the_plans(tmp_path):
    stock = Trainer(kit.Classifier(), kit.arguments(tmp_path))
    added = {*dir(kit.make_trainer(tmp_path))} - {*dir(stock)}
    assert {name for name in added if name[0] != "_"} == {"plan", "print_plan"}


def test_the_papers_methods_are_refused_where_processes_share_samples(tmp_path):
    trainer = kit.make_trainer(tmp_path)
    trainer.args._n_gpu = 2
    with pytest.raises(IGOError, match="cannot do with DataParallel"):
        trainer.print_plan()


def test_a_loop_that_passes_our_methods_by_is_refused(tmp_path):
    trainer = kit.make_trainer(tmp_path)

    def own_loop(**_):
        trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)

    trainer._inner_training_loop = own_loop
    with pytest.raises(IGOError, match="does not train by the loop of Transformers' Trainer"):
        trainer.train()
