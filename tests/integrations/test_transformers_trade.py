"""The trade in IGOTrainer: against stock Trainer, against a plain loop, and across checkpoints."""

import json
import math
import shutil

import pytest
import torch
from torch.optim import lr_scheduler
from transformers import SchedulerType, TrainerCallback

from igo_timm import IGOError
from tests.integrations import transformers_kit as kit

pytestmark = pytest.mark.filterwarnings("ignore:The traded run has only")
NO_GROWTH = {"max_batch_size": 8}
POINTS = kit.points(96)
SCHEDULES = {
    "linear": {},
    "cosine": {"num_cycles": 0.4},
    "cosine_with_restarts": {"num_cycles": 2},
    "polynomial": {"power": 2, "lr_end": 1e-3},
    "constant": {},
    "constant_with_warmup": {},
    "inverse_sqrt": {"timescale": 2},
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr": 0.01, "warmup_lr_rate": 0.2},
    "warmup_stable_decay": {"num_decay_steps": 9, "decay_type": "1-sqrt"},
}


def assert_same_run(ours, stock):
    ours.train(), stock.train()
    assert kit.logged(ours, "learning_rate") == kit.logged(stock, "learning_rate")
    assert kit.logged(ours, "loss") == pytest.approx(kit.logged(stock, "loss"), rel=1e-5)
    assert kit.distance(ours.model, stock.model) < 1e-12
    assert ours.state.global_step == ours.state.max_steps == stock.state.global_step


def test_a_callback_that_sets_the_weight_decay_is_followed(tmp_path):
    def rates(optimizer):
        return optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]

    class Raise(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            if state.global_step == 10:
                optimizer.param_groups[0]["weight_decay"] = 0.4
            between.append((*rates(optimizer), state.igo_growth))

    between, within = [], []
    trainer = kit.make_traded(tmp_path, weight_decay=0.1, data=POINTS, given={"callbacks": [Raise()]})
    optimizer = trainer.create_optimizer()
    trainer.print_plan()  # Now the next hook comes after ours.
    optimizer.register_step_pre_hook(lambda *_: within.append(math.prod(rates(optimizer))))
    trainer.train()
    _, decays, growths = zip(*between, strict=True)
    assert decays == (0.1,) * 10 + (0.4,) * (len(decays) - 10)
    assert (sum(growths), max(growths)) == (24, 4)
    assert within == pytest.approx([lr * decay * growth for lr, decay, growth in between], rel=1e-12)


def test_every_type_of_scheduler_is_tried():
    assert {kind.value for kind in SchedulerType} == {*SCHEDULES, *kit.BY_METRIC}


@pytest.mark.parametrize("name", SCHEDULES)
def test_without_growth_each_schedule_gives_the_stock_run(tmp_path, name):
    run = {"lr_scheduler_type": name, "lr_scheduler_kwargs": SCHEDULES[name], "warmup_steps": 0.1}
    run |= {"weight_decay": 0.1, "max_grad_norm": 0.5}
    assert_same_run(kit.make_traded(tmp_path, trade=NO_GROWTH, **run), kit.make_stock(tmp_path, **run))


def own_scheduler(build):
    model = kit.Classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return {"model": model, "given": {"optimizers": (optimizer, build(optimizer))}}


@pytest.mark.parametrize(
    "build",
    [lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=27), lambda o: lr_scheduler.StepLR(o, 9, 0.5)],
)
def test_a_scheduler_of_ones_own_is_followed(tmp_path, build):
    ours = kit.make_traded(tmp_path, trade=NO_GROWTH, **own_scheduler(build))
    ours.print_plan()
    assert_same_run(ours, kit.make_stock(tmp_path, **own_scheduler(build)))
    grown = kit.make_traded(tmp_path, **own_scheduler(build))
    assert grown.train().global_step < 26
    with pytest.raises(IGOError, match="has already taken 26 steps"):
        grown.train()


@pytest.mark.parametrize("name", kit.BY_METRIC)
def test_a_schedule_driven_by_a_metric_is_refused(tmp_path, name):
    run = {"lr_scheduler_type": name, "eval_strategy": "epoch", "given": {"eval_dataset": POINTS}}
    with pytest.raises(IGOError, match="depend on how the run goes"):
        kit.make_traded(tmp_path, **run).train()


@pytest.mark.parametrize("limit", [None, 12])
@pytest.mark.parametrize("multiple", [4, 1])
@pytest.mark.parametrize(
    ("build", "data", "loss", "scale", "given"),
    [
        (kit.Classifier, POINTS, kit.classifier_loss, 1, {}),
        (kit.KwargsClassifier, POINTS, kit.classifier_loss, 2, {}),  # Trainer sums its two micro-batches.
        (kit.llama, kit.sentences(96), None, 1, {"data_collator": kit.pad}),
    ],
)
def test_a_growing_run_equals_a_plain_loop(tmp_path, build, data, loss, scale, given, multiple, limit):
    loss = loss or kit.by_trainers_steps(kit.shuffled(data, 2), 8)
    given = given | {"max_per_device_train_batch_size": limit}
    run = {"trade": {"batch_multiple": multiple}, "given": given, "optim": "sgd", "max_grad_norm": 0.7}
    ours = kit.make_traded(tmp_path, build(), data, **run)
    ours.train()
    expected, sizes = kit.traded_loop(
        build(),
        kit.shuffled(data, 2),
        lambda step: 1 - step / 24,
        loss,
        multiple=multiple,
        scale=scale,
        clip=0.7,
    )
    assert max(sizes) > 16
    assert ours.state.global_step == len(sizes)
    assert kit.distance(ours.model, expected) < 1e-6 < 1e-3 < kit.distance(build(), expected)


def traded_cosine(folder, settings):
    run = {"lr_scheduler_type": "cosine", "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    return kit.make_traded(folder, data=kit.points(1600), trade=settings, num_train_epochs=1, **run)


@pytest.mark.parametrize(("settings", "most"), [({}, 0.68), ({"batch_multiple": 1}, 0.59)])
def test_a_cosine_keeps_few_updates(tmp_path, settings, most):
    assert traded_cosine(tmp_path, settings).train().global_step <= most * 200


@pytest.mark.parametrize("settings", [{}, {"batch_multiple": 1}])
def test_the_preview_is_the_run(tmp_path, capsys, caplog, settings):
    ours = traded_cosine(tmp_path, settings)
    ours.print_plan(None if settings else tmp_path / "plan.png")
    printed = capsys.readouterr().out
    sizes = kit.micro_batch_sizes(ours.model)
    updates = ours.train().global_step
    assert printed.splitlines()[0] == caplog.messages[0]
    assert caplog.messages[0] == f"200 updates become {updates}; the batch grows from 8 to 32"
    assert ("With batch_multiple=1 the run would take" in printed) == (not settings)
    assert (tmp_path / "plan.png").exists() == (set(sizes) == {8}) == (not settings)


@pytest.mark.parametrize(
    "intervals",
    [
        {"logging_steps": 10, "eval_steps": 30, "save_steps": 40, "eval_delay": 70},
        {"logging_steps": 0.1, "eval_steps": 0.3, "save_steps": 0.4, "logging_first_step": True},
    ],
)
def test_intervals_keep_their_length_in_samples(tmp_path, intervals):
    run = {"data": kit.points(800), "num_train_epochs": 1, "given": {"eval_dataset": POINTS[:4]}}
    run |= intervals | {"eval_strategy": "steps", "save_strategy": "steps"}
    ours, stock = kit.make_traded(tmp_path / "ours", **run), kit.make_stock(tmp_path / "stock", **run)
    ours.train(), stock.train()
    ends = [update.end for update in ours._igo_run_schedule().timeline.updates()]

    def first_to_reach(steps):
        return sorted({min(end for end in ends if end >= 8 * step) for step in steps})

    for key in ("loss", "eval_loss"):
        wanted = first_to_reach(row["step"] for row in stock.state.log_history if key in row)
        assert [row["igo/samples"] for row in ours.state.log_history if key in row] == wanted
    saved = {
        name: [int(path.name[11:]) for path in (tmp_path / name).iterdir()] for name in ("ours", "stock")
    }
    assert sorted(ends[step - 1] for step in saved["ours"]) == first_to_reach(saved["stock"])
    assert ours.state.global_step < 70


SAVING = {"save_strategy": "steps", "save_steps": 5}
ADAM = {"weight_decay": 0.1, "warmup_steps": 2, "lr_scheduler_type": "cosine"}


@pytest.mark.parametrize("run", [{}, {"data": kit.Stream(kit.points(43)), "max_steps": 26}])
def test_resuming_is_exact(tmp_path, run):
    whole = kit.make_traded(tmp_path, kit.Classifier(0.3), **run | ADAM | SAVING)
    whole.train()
    last = torch.load(tmp_path / f"checkpoint-{whole.state.global_step}" / "optimizer.pt")
    assert last["param_groups"][0]["weight_decay"] == 0.1
    for checkpoint in list(tmp_path.glob("checkpoint-*")):
        again = kit.make_traded(tmp_path / "again", kit.Classifier(0.3), **run | ADAM)
        again.train(str(checkpoint))
        assert kit.distance(again.model, whole.model) == 0
        for key in ("loss", "learning_rate", "igo/samples"):
            assert kit.logged(again, key) == kit.logged(whole, key)
        assert kit.logged(again, "igo/seconds") == sorted(kit.logged(again, "igo/seconds"))
        assert kit.logged(again, "igo/seconds")[-1] > 0


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    trainer = kit.make_stock(tmp_path_factory.mktemp("stock"), **ADAM | SAVING)
    trainer.train()
    return trainer


def test_a_stock_checkpoint_ends_as_its_run_under_a_trade_that_cannot_grow(tmp_path, stock):
    checkpoint = f"{stock.args.output_dir}/checkpoint-15"
    same = kit.make_traded(tmp_path, trade=NO_GROWTH, **ADAM)
    same.train(checkpoint)
    assert kit.distance(same.model, stock.model) < 1e-12


def test_a_run_that_was_switched_to_the_trade_resumes_exactly(tmp_path, stock):
    switched = kit.make_traded(tmp_path, **ADAM | SAVING)
    switched.train(f"{stock.args.output_dir}/checkpoint-15")
    assert switched.plan.starts[1] == 103 + 2 * 8 < kit.logged(switched, "igo/samples")[0]
    first = min(tmp_path.glob("checkpoint-*"))
    assert (
        json.loads((first / "trainer_state.json").read_text())["global_step"] < switched.state.max_steps < 26
    )
    again = kit.make_traded(tmp_path, **ADAM)
    again.train(str(first))
    assert kit.distance(again.model, switched.model) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gradient_accumulation_steps": 1}, 'at 8 samples a step.*batch_schedule="0:4"'),
        ({"max_steps": 10}, "has trained on 119 samples, and this run has only 80"),
    ],
)
def test_a_stock_checkpoint_of_another_run_is_refused(tmp_path, stock, changes, message):
    with pytest.raises(IGOError, match=message):
        kit.make_traded(tmp_path, **ADAM | changes).train(f"{stock.args.output_dir}/checkpoint-15")


def hold_then_decay(steps):
    kwargs = {"num_decay_steps": 10}
    return {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": kwargs, "max_steps": steps}


@pytest.mark.parametrize("first", [kit.make_traded, kit.make_stock])
@pytest.mark.parametrize("steps", [20, 45])
def test_a_run_may_be_lengthened_or_branched_into_an_early_decay(tmp_path, first, steps):
    first(tmp_path, **hold_then_decay(30) | SAVING).train()
    whole, branch = (kit.make_traded(tmp_path, **hold_then_decay(steps)) for _ in range(2))
    whole.train(), branch.train(str(tmp_path / "checkpoint-10"))
    assert kit.distance(whole.model, branch.model) < 1e-12
    assert branch.state.global_step == whole.state.global_step < steps


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traded")
    kit.make_traded(folder, **ADAM | SAVING | {"save_steps": 20}).train()
    return min(folder.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 42, now 1.*To go on, set"),
        ({"optim": "sgd"}, "optimizer was adamw"),
        ({"data": POINTS}, "give it the train_dataset of 103 samples"),
    ],
)
def test_a_change_to_the_part_already_run_is_refused(tmp_path, checkpoint, changes, message):
    with pytest.raises(IGOError, match=message):
        kit.make_traded(tmp_path, **ADAM | changes).train(str(checkpoint))


def test_the_trade_and_the_papers_methods_do_not_resume_each_other(tmp_path, checkpoint):
    with pytest.raises(IGOError, match="method was trade"):
        kit.make_trainer(tmp_path).train(str(checkpoint))
    kit.make_trainer(tmp_path, **SAVING).train()
    with pytest.raises(IGOError, match="method was lr_batch"):
        kit.make_traded(tmp_path).train(True)


@pytest.mark.parametrize(
    "run", [ADAM, {"ignore_data_skip": True}, own_scheduler(lambda o: lr_scheduler.StepLR(o, 9))]
)
def test_stock_trainer_fails_on_our_checkpoint_with_the_reason(tmp_path, checkpoint, run):
    if "model" in run:
        kit.make_traded(
            tmp_path, **own_scheduler(lambda o: lr_scheduler.StepLR(o, 9)) | SAVING | {"save_steps": 13}
        ).train()
        checkpoint = tmp_path / "checkpoint-10"
    stock = kit.make_stock(tmp_path, **run)
    sizes = kit.micro_batch_sizes(stock.model)
    with pytest.raises(ValueError, match=r"wrong sample and rate\. Resume it with igo_timm\.IGOTrainer"):
        stock.train(str(checkpoint))
    assert not sizes


def test_stock_trainer_fails_on_our_checkpoint_without_the_generators_file(tmp_path, checkpoint):
    copy = shutil.copytree(checkpoint, tmp_path / "copy", ignore=shutil.ignore_patterns("rng_state*"))
    with pytest.raises(TypeError):
        kit.make_stock(tmp_path, **ADAM).train(str(copy))


def test_adams_noise_is_the_stock_runs(tmp_path):
    ours = kit.make_traded(tmp_path, kit.llama(), kit.sentences(96), given={"data_collator": kit.pad})
    ours.train()
    ends = [0, *kit.logged(ours, "igo/samples")]
    for start, end, lr in zip(ends, ends[1:], kit.logged(ours, "learning_rate"), strict=False):
        assert lr / math.sqrt(end - start) == pytest.approx(0.05 * (1 - start // 8 / 24) / math.sqrt(8))


def test_the_model_card_names_the_trade(tmp_path):
    ours = kit.make_traded(tmp_path, kit.llama(), kit.sentences(96), given={"data_collator": kit.pad})
    ours.train()
    ours.create_model_card()
    assert "linear, traded by igo_timm: 24 updates become" in (tmp_path / "README.md").read_text()
