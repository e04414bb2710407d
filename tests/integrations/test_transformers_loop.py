"""The plan as Trainer's state, logs and callbacks show it."""

import math

import pytest
import timm
import torch
from timm.optim import create_optimizer_v2
from transformers import Trainer, TrainerCallback

from igo_timm import IGOConfig, IGOError, make_plan
from tests.integrations import transformers_kit as kit


class Applied(TrainerCallback):
    """What the optimizer and the model really got in each update."""

    def __init__(self, model):
        self.rows, self._samples = [], 0
        model.net.register_forward_pre_hook(self._count)

    def _count(self, _, inputs):
        self._samples += len(inputs[0])

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        group = optimizer.param_groups[-1]
        self.rows.append((group["lr"], group.get("momentum", 0.9), self._samples))
        self._samples = 0


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "shb", "method": "momentum_batch"},
        {"optimizer": "nshb", "method": "lr_momentum", "momentum": 0.8},
        {"optimizer": "qhm", "nu": 0.5},
        {"optimizer": "qhm", "variant": "ma_yarats"},
        {"optimizer": "shb", "method": "batch", "noise_model": "temperature"},
        {"target_shape": "cosine", "batch_shape": "ramp", "max_batch_size": 24, "ramp": 0.5},
        {"target_shape": "1,0.5,0.1", "batch_shape": [1, 2, 4]},
    ],
)
def test_each_stage_applies_the_values_of_make_plan(tmp_path, settings):
    model, config = kit.Classifier(), IGOConfig(stages=6, **settings)
    applied = Applied(model)
    trainer = kit.make_trainer(tmp_path, model, igo=config, given={"callbacks": [applied]})
    trainer.train()
    name = settings.get("optimizer", "adamw")
    run = {"batch_size": 8, "batch_multiple": 4, "num_samples": 103, "epochs": 2}
    plan = make_plan(config, optimizer=name, lr=0.05, **run)
    updates = list(trainer._igo_driver.run_schedule.timeline.updates())
    assert trainer.plan.stages == plan.stages
    stages = [plan.stage_at(update.start) for update in updates]
    assert set(stages) == set(plan)
    assert applied.rows == [
        pytest.approx((s.lr, s.momentum, u.size), rel=1e-14) for s, u in zip(stages, updates, strict=True)
    ]
    for key in ("stage", "momentum", "batch_size", "delta"):
        assert kit.logged(trainer, f"igo/{key}") == [getattr(stage, key) for stage in stages]


def test_layer_decay_is_kept(tmp_path):
    class Images(torch.nn.Module):
        def forward(self, x, labels):
            logits = self.net(x.float().view(-1, 1, 2, 2).repeat(1, 3, 4, 4))
            return {"loss": torch.nn.functional.cross_entropy(logits, labels)}

    model, rates = Images(), []
    model.net = timm.create_model("convnet_cifar_small", num_classes=3)
    optimizer = create_optimizer_v2(model.net, "adamw", lr=1e-3, layer_decay=0.75)
    optimizer.register_step_pre_hook(lambda *_: rates.append([g["lr"] for g in optimizer.param_groups]))
    trainer = kit.make_trainer(
        tmp_path, model, kit.points(32), igo=IGOConfig(), given={"optimizers": (optimizer, None)}
    )
    trainer.train()
    scales = [group["lr_scale"] for group in optimizer.param_groups]
    assert len(set(scales)) > 2
    stages = [trainer.plan[index] for index in kit.logged(trainer, "igo/stage")]
    assert rates == [pytest.approx([stage.lr * scale for scale in scales]) for stage in stages]


def test_a_hold_as_long_as_all_stages_but_one_still_falls(tmp_path):
    trainer = kit.make_trainer(tmp_path, igo=IGOConfig(method="lr", target_shape="hold", hold=0.9))
    trainer.train()
    assert len(trainer.plan) == 10
    assert kit.logged(trainer, "learning_rate")[-1] == pytest.approx(0.05 * 0.5**0.9)


def test_settings_in_both_the_optimizer_and_the_config_are_refused(tmp_path):
    model = kit.Classifier()
    given = {"optimizers": (create_optimizer_v2(model, "igo_shb", lr=0.1, method="momentum"), None)}
    with pytest.raises(IGOError, match="given to both"):
        kit.make_trainer(tmp_path, model, igo=IGOConfig(method="lr"), given=given).train()


@pytest.mark.parametrize("data", [kit.points(32), kit.Stream(kit.points(32))], ids=["indexed", "stream"])
def test_callbacks_fire_as_in_stock_trainer(tmp_path, data):
    ours, stock = kit.Events(), kit.Events()
    changes = {"max_steps": 10, "eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 3}
    given = {"eval_dataset": kit.points(8)}
    config = IGOConfig(method="lr")
    kit.make_trainer(tmp_path, data=data, igo=config, given=given | {"callbacks": [ours]}, **changes).train()
    args = kit.arguments(tmp_path, **changes)
    Trainer(kit.Classifier(), args, train_dataset=data, callbacks=[stock], **given).train()
    assert ours.seen == stock.seen


def test_fractional_intervals_count_real_updates(tmp_path):
    trainer = kit.make_trainer(
        tmp_path,
        given={"eval_dataset": kit.points(8)},
        logging_steps=0.25,
        eval_strategy="steps",
        eval_steps=0.5,
        save_strategy="steps",
        save_steps=0.5,
        load_best_model_at_end=True,
    )
    trainer.train()
    updates = trainer._igo_run_schedule().timeline.total_updates
    half, quarter, history = math.ceil(updates / 2), math.ceil(updates / 4), trainer.state.log_history
    assert trainer.state.max_steps == updates < 26
    assert [row["step"] for row in history if "loss" in row] == list(range(quarter, updates + 1, quarter))
    assert [row["step"] for row in history if "eval_loss" in row] in ([half], [half, updates])
    assert {path.name for path in tmp_path.iterdir()} == {f"checkpoint-{half}", f"checkpoint-{updates}"}


def test_the_logged_grad_norm_is_the_gradients_and_not_the_plans(tmp_path):
    trainer = kit.make_trainer(tmp_path, igo=IGOConfig(optimizer="shb", grad_norm=123.0), max_grad_norm=1e6)
    trainer.train()
    model = kit.Classifier()
    kit.classifier_loss(model, kit.shuffled(kit.points(103), 1)[0][:8]).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert kit.logged(trainer, "grad_norm")[0] == pytest.approx(norm.item())


class Asking(TrainerCallback):
    def __init__(self, flag):
        self.flag = flag

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            setattr(control, self.flag, True)


def test_a_run_that_stops_early_reports_the_speed_of_its_own_samples(tmp_path):
    trainer = kit.make_trainer(tmp_path, given={"callbacks": [Asking("should_training_stop")]})
    output = trainer.train()
    assert output.global_step == 3
    samples = output.metrics["train_samples_per_second"] * output.metrics["train_runtime"]
    assert samples == pytest.approx(24, rel=0.01)


def test_a_run_that_cuts_its_own_micro_batches_cannot_skip_an_epoch(tmp_path):
    given = {"callbacks": [Asking("should_epoch_stop")]}
    with pytest.raises(IGOError, match="should_epoch_stop"):
        kit.make_trainer(tmp_path, igo=IGOConfig(batch_schedule="0:7"), given=given).train()


@pytest.mark.parametrize("config", [IGOConfig(method="lr"), IGOConfig(batch_schedule="0:1x")])
def test_a_stream_that_cannot_start_again_stops_the_run_with_a_warning(tmp_path, config):
    trainer = kit.make_trainer(tmp_path, data=kit.Stream(iter(kit.points(24))), igo=config, max_steps=100)
    with pytest.warns(UserWarning, match="stops after 24 of 800 samples"):
        trainer.train()
    assert kit.logged(trainer, "igo/samples") == [8, 16, 24]


def test_training_twice_runs_the_plan_twice(tmp_path):
    trainer = kit.make_trainer(tmp_path, igo=IGOConfig(optimizer="shb", method="lr_momentum"))
    trainer.train()
    plan, rates = trainer.plan, kit.logged(trainer, "learning_rate")
    trainer.train()
    assert (trainer.plan, kit.logged(trainer, "learning_rate")) == (plan, rates)


def test_model_init_starts_afresh_with_the_current_arguments(tmp_path):
    trainer = kit.make_trainer(tmp_path, given={"model_init": lambda: kit.Classifier()}, data_seed=42)
    trainer.train()
    trainer.args.learning_rate = 0.02
    trainer.train()
    expected, _ = kit.plain_loop(kit.Classifier(), kit.shuffled(kit.points(103), 2), trainer.plan)
    assert trainer.plan[0].lr == 0.02
    assert kit.distance(trainer.model, expected) < 1e-12


def test_reading_the_plan_beforehand_fixes_nothing(tmp_path):
    trainer = kit.make_trainer(tmp_path)
    assert trainer.plan[0].lr == 0.05
    trainer.args.learning_rate = 0.02
    trainer.create_optimizer_and_scheduler(1)
    trainer.train()
    assert kit.logged(trainer, "learning_rate")[0] == 0.02
    with pytest.raises(AttributeError):
        trainer.plan = None


def test_an_epoch_cannot_be_stopped_within_an_update(tmp_path):
    class StopsEarly(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    igo, given = IGOConfig(batch_schedule="0:1x"), {"callbacks": [StopsEarly()]}
    with pytest.raises(IGOError, match="set it in on_step_end"):
        kit.make_trainer(tmp_path, igo=igo, given=given, gradient_accumulation_steps=2).train()
