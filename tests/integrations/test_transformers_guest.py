"""Inside any Trainer: at the baseline's batch the run is that trainer's, and what it overrides is kept."""

import inspect
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, Sampler, WeightedRandomSampler, default_collate, get_worker_info
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import default_compute_objective

from igo_timm import IGOConfig, IGOError, IGOTrainer, attach
from tests.integrations import transformers_kit as kit

pytestmark = pytest.mark.filterwarnings("ignore:The traded run has only")
POINTS = kit.points(43)
SENTENCES = kit.sentences(43)
PLAIN_SGD = {"optim": "sgd", "lr_scheduler_type": "constant"}
SAVING = {"save_strategy": "steps", "save_steps": 4}


def attached(folder, schedule, *args, **kwargs):
    return attach(kit.make_stock(folder, *args, **kwargs), IGOConfig(batch_schedule=schedule))


def subclass(**methods):
    return type("Own", (Trainer,), methods)


def with_sampler(make):
    return subclass(_get_train_sampler=lambda self, *_: make())


def jittering(samples):
    batch = default_collate(samples)
    return batch | {"x": batch["x"] + 0.1 * (random.random() + np.random.rand() + torch.rand(4))}


class Sized(kit.Stream):
    def __len__(self):
        return len(self.samples)


class Pruning(Sampler):
    size = 40

    def set_epoch(self, epoch):
        self.size = 16 if epoch else 40

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(range(self.size))


class Growing(Pruning):
    size = 16

    def set_epoch(self, epoch):
        self.size = 28 if epoch else 16


class Endless(Sampler):
    def __iter__(self):
        return (index % 10 for index in range(10_000))


class SkipsAnEpoch(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 2


class SetsTheRate(TrainerCallback):
    def on_step_begin(self, args, state, control, optimizer, **_):
        optimizer.param_groups[0]["lr"] = 0.01


def uneven_loader(self):
    batches = [list(range(start, start + 1 + start % 5)) for start in range(0, 38, 3)]
    return DataLoader(self.train_dataset, batch_sampler=batches, collate_fn=self.data_collator)


def halving_scheduler(self, num_training_steps, optimizer=None):
    self.lr_scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, num_training_steps // 3, 0.5)
    return self.lr_scheduler


def reversed_samples(self, iterator, count, device):
    batches, items = Trainer.get_batch_samples(self, iterator, count, device)
    return batches[::-1], items


def skipping_step(self, model, inputs, num_items_in_batch=None):
    if inputs["labels"][0] == 0:
        return torch.zeros(())
    return Trainer.training_step(self, model, inputs, num_items_in_batch)


TEXT = {"data": SENTENCES, "given": {"data_collator": kit.pad}}
SET_UPS = {
    "evaluated": {
        "eval_strategy": "steps",
        "eval_steps": 5,
        "given": {"eval_dataset": POINTS},
        "logging_steps": 3,
    },
    "no accumulation": {"gradient_accumulation_steps": 1, "max_grad_norm": 0.5, "num_train_epochs": 1.3},
    "short last step": {"gradient_accumulation_steps": 4, "max_steps": 7, "data_seed": 3},
    "under one batch": {"data": POINTS[:5]},
    "drop last": {"dataloader_drop_last": True, "optim": "adafactor"},
    "unseeded": {"accelerator_config": {"use_seedable_sampler": False}},
    "random collator": {"given": {"data_collator": jittering}},
    "workers": {"given": {"data_collator": jittering}, "dataloader_num_workers": 1, "num_train_epochs": 1},
    "restarted stream": {"data": kit.Stream(kit.points(46)), "max_steps": 15},
    "sized stream": {"data": Sized(POINTS), "num_train_epochs": 2.5},
    "weighted sampler": {"cls": with_sampler(lambda: WeightedRandomSampler(torch.ones(43), 30))},
    "shrinking sampler": {"cls": with_sampler(Pruning)},
    "growing sampler": {"cls": with_sampler(Growing), "num_train_epochs": 3},
    "rate set by a callback": {"given": {"callbacks": [SetsTheRate]}},
    "endless sampler": {"cls": with_sampler(Endless), "max_steps": 6},
    "skipped epoch": {"given": {"callbacks": [SkipsAnEpoch]}},
    "own loader": {"cls": subclass(get_train_dataloader=uneven_loader)},
    "own scheduler": {"cls": subclass(create_scheduler=halving_scheduler)},
    "own samples": {"cls": subclass(get_batch_samples=reversed_samples)},
    "own step": {"cls": subclass(training_step=skipping_step)},
    "own optimizer": {"given": {"optimizer_cls_and_kwargs": (torch.optim.Adam, {})}},
    "by length": TEXT
    | {"model": lambda: kit.language_model(0.1), "train_sampling_strategy": "group_by_length"},
    "tokens counted": TEXT | {"model": kit.llama, "include_num_input_tokens_seen": "all"},
    "undivided loss": TEXT | {"model": kit.bert},
}


def outcome(folder, config, model=lambda: kit.Classifier(0.3), data=POINTS, checkpoint=None, **changes):
    """Everything that a run leaves behind, but for its times and our own keys."""
    trainer = kit.make_stock(folder, model(), data, **changes)
    trainer.add_callback(events := kit.Events())
    output = (attach(trainer, config) if config else trainer).train(checkpoint and str(checkpoint))
    return {
        "weights": [parameter.tolist() for parameter in trainer.model.parameters()],
        "generators": (random.random(), np.random.rand(), torch.rand(1).item()),
        "log": kit.without_times(trainer),
        "events": events.seen,
        "output": output[:2],
    }


@pytest.mark.parametrize("name", SET_UPS)
def test_at_the_baselines_batch_the_run_is_trainers_bit_for_bit(tmp_path, name):
    plain = outcome(tmp_path, None, **SET_UPS[name])
    assert outcome(tmp_path, IGOConfig(batch_schedule="0:1x"), **SET_UPS[name]) == plain


class Doubling(DataLoader):
    def __iter__(self):
        return (batch | {"x": 2 * batch["x"]} for batch in super().__iter__())


OWN_LOADERS = {
    "subclass": lambda _: Doubling(POINTS, 4),
    "ready batches": lambda _: DataLoader(list(DataLoader(POINTS, 4)), batch_size=None),
    "own generator": lambda _: DataLoader(POINTS, 3, shuffle=True, generator=torch.Generator()),
}


@pytest.mark.parametrize("name", OWN_LOADERS)
def test_a_loader_of_ones_own_resumes_exactly(tmp_path, name):
    def run(checkpoint=None):
        own = subclass(get_train_dataloader=OWN_LOADERS[name])
        trainer = attached(tmp_path, "0:1x 90%:2x", kit.Classifier(0.3), POINTS, cls=own, **SAVING)
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        return trainer.model

    whole = run()
    assert [kit.distance(whole, run(f"checkpoint-{step}")) for step in (4, 8)] == [0, 0]


def test_the_scheduler_waits_for_an_update_that_overflowed_as_in_trainer(tmp_path, monkeypatch):
    class Overflow(TrainerCallback):
        def on_optimizer_step(self, args, state, control, optimizer, **_):
            optimizer._is_overflow = state.global_step in (1, 2)

    run = {"given": {"callbacks": [Overflow]}} | SAVING
    plain = outcome(tmp_path / "plain", None, **run)
    off = IGOConfig(batch_schedule="0:1x")
    assert outcome(tmp_path / "ours", off, **run) == plain
    for name in ("plain", "ours"):
        assert (
            outcome(tmp_path, off, checkpoint=tmp_path / name / "checkpoint-4")["weights"] == plain["weights"]
        )


def test_trainer_and_we_take_turns_on_the_checkpoints_of_a_constant_batch(tmp_path):
    off, whole = IGOConfig(batch_schedule="0:1x"), outcome(tmp_path / "whole", None)
    outcome(tmp_path / "ours", off, **SAVING)
    plain = outcome(tmp_path / "plain", None, checkpoint=tmp_path / "ours" / "checkpoint-4", **SAVING)
    ours = outcome(tmp_path, off, checkpoint=tmp_path / "plain" / "checkpoint-8")
    assert plain["weights"] == ours["weights"] == whole["weights"]


@pytest.mark.parametrize("saved_by", [None, IGOConfig(batch_schedule="0:1x")])
def test_with_ignore_data_skip_a_resume_takes_new_data_and_a_new_seed_as_in_trainer(tmp_path, saved_by):
    outcome(tmp_path, saved_by, max_steps=14, **SAVING)
    run = {"checkpoint": tmp_path / "checkpoint-8", "data": kit.points(70), "seed": 1, "max_steps": 14}
    plain = outcome(tmp_path / "plain", None, ignore_data_skip=True, **run)
    ours = outcome(tmp_path / "ours", IGOConfig(batch_schedule="0:1x"), ignore_data_skip=True, **run)
    assert ours["weights"] == plain["weights"]


def test_a_finished_run_is_not_evaluated_again_when_it_is_resumed(tmp_path):
    attached(tmp_path, "0:2x", **SAVING).train()
    again = attached(tmp_path, "0:2x", given={"callbacks": [events := kit.Events()]})
    again.train(True)
    assert "on_epoch_end" not in events.seen


def adversarial_step(self, model, inputs, num_items_in_batch=None):
    loss = Trainer.training_step(self, model, inputs, num_items_in_batch)
    second = self.compute_loss(model, inputs | {"x": inputs["x"] + 0.01})
    (second / self.current_gradient_accumulation_steps).backward()
    return loss


@pytest.mark.parametrize(
    "changes",
    [
        {"cls": subclass(training_step=adversarial_step)},
        {"cls": subclass(training_step=skipping_step)},
        {"cls": subclass(get_train_dataloader=lambda self: list(uneven_loader(self))[:12])},
        {"data": kit.Stream(kit.points(24)), "max_steps": 12},
    ],
)
def test_twice_the_batch_is_trainers_run_at_twice_the_accumulation(tmp_path, changes):
    run = {"data": kit.points(48)} | PLAIN_SGD | changes
    ours = attached(tmp_path, "0:2x", **run)
    if "max_steps" in run:  # Our updates reach across the stream's restarts.
        run |= {"data": kit.Stream(kit.points(24) * 4), "max_steps": 6}
    stock = kit.make_stock(tmp_path, gradient_accumulation_steps=4, **run)
    assert ours.train().global_step == stock.train().global_step
    assert kit.distance(ours.model, stock.model) < 1e-12


def test_a_second_backward_pass_is_refused_where_each_loss_must_be_weighted(tmp_path):
    trainer = attached(tmp_path, "0:7", cls=subclass(training_step=adversarial_step))
    with pytest.raises(IGOError, match="calls backward"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_the_trade_follows_the_scheduler_that_a_subclass_makes(tmp_path):
    own = kit.make_stock(tmp_path, data=kit.points(96), cls=subclass(create_scheduler=halving_scheduler))
    trainer = attach(own, IGOConfig(method="trade"))
    preview = trainer.plan
    trainer.train()
    assert trainer is own
    assert (type(trainer).__name__, isinstance(trainer, IGOTrainer)) == ("Own", True)
    assert [stage.batch_size for stage in preview] == [8, 16, 32]
    assert preview.starts == trainer.plan.starts == (0, 64, 128)


def test_a_run_leaves_the_trainers_methods_and_arguments_as_they_were(tmp_path):
    trainer = attach(kit.make_stock(tmp_path, max_grad_norm=0.5, **SAVING), IGOConfig(method="trade"))
    before, callbacks = trainer.args.to_dict(), list(trainer.callback_handler.callbacks)
    trainer.train()
    assert (trainer.args.to_dict(), trainer.callback_handler.callbacks) == (before, callbacks)
    assert not [name for name in vars(trainer) if callable(getattr(Trainer, name, None))]
    saved = torch.load(
        tmp_path / f"checkpoint-{trainer.state.global_step}" / "training_args.bin", weights_only=False
    )
    assert saved.max_grad_norm == 0.5


def test_a_callback_can_reweight_the_sampler(tmp_path):
    class Curriculum(TrainerCallback):
        def on_epoch_end(self, args, state, control, train_dataloader, **_):
            train_dataloader.batch_sampler.sampler.weights[1:] = 0

    for schedule in ("0:2x", "0:7"):
        cls, seen = with_sampler(lambda: WeightedRandomSampler(torch.ones(43), 32)), []
        trainer = attached(tmp_path, schedule, data=POINTS, cls=cls, given={"callbacks": [Curriculum]})
        trainer.model.net.register_forward_pre_hook(
            lambda _, inputs, seen=seen: seen.extend(inputs[0][:, 0].tolist())
        )
        trainer.train()
        assert set(seen[32:]) == {POINTS[0]["x"][0].item()} != set(seen[:32])


def test_an_optimizer_that_is_swapped_in_mid_run_is_refused(tmp_path):
    class Swap(TrainerCallback):
        def on_epoch_end(self, *_, model, **__):
            trainer.optimizer = torch.optim.SGD(model.parameters())

    trainer = attached(tmp_path, "0:2x", given={"callbacks": [Swap]})
    with pytest.raises(IGOError, match="optimizer or scheduler was replaced"):
        trainer.train()


def test_a_change_of_the_accumulation_in_mid_run_is_refused(tmp_path):
    class Doubling(TrainerCallback):
        def on_epoch_end(self, args, *_, **__):
            args.gradient_accumulation_steps *= 2

    with pytest.raises(IGOError, match="gradient_accumulation_steps was changed"):
        attached(tmp_path, "0:2x", given={"callbacks": [Doubling]}).train()


def test_a_step_of_the_scheduler_that_is_not_trainers_is_refused(tmp_path):
    def stepping(self, *arguments):
        self.lr_scheduler.step()
        return Trainer.training_step(self, *arguments)

    trainer = attached(tmp_path, "0:2x", cls=subclass(training_step=stepping))
    with pytest.raises(IGOError, match="take your own step"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_what_a_callback_sets_on_the_trainers_scheduler_takes_effect(tmp_path):
    class Lower(TrainerCallback):
        def on_epoch_end(self, *_, **__):
            trainer.lr_scheduler.base_lrs = [0.01, 0.01]

    trainer = attached(tmp_path, "0:1x", given={"callbacks": [Lower]}, **PLAIN_SGD)
    trainer.train()
    assert kit.logged(trainer, "learning_rate")[-1] == 0.01


def test_an_epoch_of_another_length_is_refused_where_the_data_is_cut_anew(tmp_path):
    with pytest.raises(IGOError, match="sampler gave 16 samples in epoch 2, not 40"):
        attached(tmp_path, "0:7", cls=with_sampler(Pruning)).train()


def test_a_growing_run_collates_a_stream_in_the_workers(tmp_path):
    def collate(samples):
        assert get_worker_info() is not None
        return default_collate(samples)

    run = {"max_steps": 4, "dataloader_num_workers": 1, "given": {"data_collator": collate}}
    assert attached(tmp_path, "0:2x", data=kit.Stream(POINTS), **run).train().global_step == 2


@pytest.mark.parametrize("schedule", ["0:2x", "0:7"])
def test_any_member_of_a_batch_that_can_move_is_moved_to_the_device(tmp_path, schedule):
    class Graph:
        def to(self, *_, **__):
            return "moved"

    def step(self, model, inputs, num_items_in_batch=None):
        graphs.append(inputs.pop("graph"))
        return Trainer.training_step(self, model, inputs, num_items_in_batch)

    graphs, given = [], {"data_collator": lambda samples: default_collate(samples) | {"graph": Graph()}}
    attached(tmp_path, schedule, data=POINTS, cls=subclass(training_step=step), given=given).train()
    assert set(graphs) == {"moved"}


def test_a_rescaled_step_is_clipped_to_the_baselines_noise(tmp_path):
    run = {"data": kit.points(32), "max_grad_norm": 1e-3, "num_train_epochs": 1} | PLAIN_SGD
    trainer = attach(kit.make_stock(tmp_path, **run), IGOConfig(batch_schedule="0:4x", rescale=True))
    trainer.train()
    pairs = zip(trainer.model.parameters(), kit.Classifier().parameters(), strict=True)
    moved = torch.cat([(after - before).flatten() for after, before in pairs]).norm().item()
    assert moved == pytest.approx(0.05 * 4 * 1e-3 / 2, rel=1e-4)


def test_logged_losses_are_means_over_the_samples(tmp_path):
    class Fixed(kit.Classifier):
        def forward(self, x, labels):
            return {"loss": labels.double().mean() + 0 * super().forward(x, labels)["loss"]}

    data = [row | {"labels": torch.tensor(int(index < 32))} for index, row in enumerate(kit.points(64))]
    trainer = attached(tmp_path, "0:8 50%:32", Fixed(), kit.Stream(data), max_steps=8, logging_steps=8)
    output = trainer.train()
    assert [output.training_loss, *kit.logged(trainer, "train_loss"), *kit.logged(trainer, "loss")] == [
        0.5
    ] * 3


def test_a_micro_batch_without_a_finite_loss_is_logged_as_the_others(tmp_path):
    losses = itertools.cycle([2.0, torch.nan, 2.0, 2.0])
    cls = subclass(training_step=lambda *_: torch.tensor(next(losses)))
    trainer = attached(tmp_path, "0:4x", data=kit.points(32), cls=cls, gradient_accumulation_steps=1)
    trainer.train()
    assert set(kit.logged(trainer, "loss")) == {2.0}


@pytest.mark.parametrize("mode", ["all", "non_padding"])
def test_tokens_are_counted_as_in_trainer(tmp_path, mode):
    run = TEXT | {"include_num_input_tokens_seen": mode, "num_train_epochs": 1}
    stock, ours = (
        kit.make_stock(tmp_path, kit.llama(), **run),
        attached(tmp_path, "0:4 8:20", kit.llama(), **run),
    )
    stock.train(), ours.train()
    assert ours.state.num_input_tokens_seen == stock.state.num_input_tokens_seen > 0


def test_our_keys_are_neither_in_a_searchs_objective_nor_on_the_model_card(tmp_path):
    class Objective(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            objectives.append(default_compute_objective(metrics))

    objectives = []
    given = {"data_collator": kit.pad, "eval_dataset": SENTENCES[:4], "callbacks": [Objective]}
    trainer = attached(tmp_path, "0:2x", kit.llama(), SENTENCES, given=given, eval_strategy="epoch")
    trainer.train()
    assert objectives == kit.logged(trainer, "eval_loss")
    assert [row["igo/samples"] for row in trainer.state.log_history if "eval_loss" in row] == [43, 86]
    trainer.create_model_card()
    card = (tmp_path / "README.md").read_text().lower()
    assert "validation loss" in card
    assert "igo/" not in card


def test_the_progress_bar_follows_the_samples(tmp_path):
    class Watch(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            bar = next(each for each in trainer.callback_handler.callbacks if hasattr(each, "training_bar"))
            if "loss" in logs:
                shown.append((bar.training_bar.n / bar.training_bar.total, logs["igo/samples"] / 64))

    shown = []
    run = {
        "data": kit.points(64),
        "num_train_epochs": 1,
        "disable_tqdm": False,
        "given": {"callbacks": [Watch]},
    }
    trainer = attached(tmp_path, "0:8 50%:32", **run)
    trainer.train()
    assert shown == [(part, part) for part in (0.125, 0.25, 0.375, 0.5, 1)]


@pytest.mark.parametrize(
    ("schedule", "accumulation", "updates"), [("0:1x 50%:2x", 1, 2), ("0:4 50%:1x", 2, 2), ("0:1x", 1, 0)]
)
def test_the_first_updates_hold_the_memory_that_accumulating_will(
    tmp_path, monkeypatch, schedule, accumulation, updates
):
    def empty_like(*args, allocate=torch.empty_like, **kwargs):
        buffers.append(weakref.ref(buffer := allocate(*args, **kwargs)))
        return buffer

    def note(*_):
        held.append(sum(buffer.numel() for each in buffers if (buffer := each()) is not None))

    buffers, held = [], []
    monkeypatch.setattr(torch, "empty_like", empty_like)
    trainer = attached(tmp_path, schedule, data=POINTS, gradient_accumulation_steps=accumulation, **PLAIN_SGD)
    trainer.model.register_forward_hook(note)
    trainer.train()
    gradients = sum(parameter.numel() for parameter in trainer.model.parameters())
    assert held == [gradients] * updates + [0] * (len(held) - updates)


class Tight(kit.Classifier):
    """Runs out of memory on a full micro-batch once it accumulates."""

    def forward(self, x, labels):
        if len(x) == 4 and self.net[0].weight.grad is not None:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x, labels)


def test_after_running_out_of_memory_the_run_goes_on_from_its_last_update(tmp_path):
    run = {
        "data": kit.points(48),
        "gradient_accumulation_steps": 1,
        "auto_find_batch_size": True,
        "logging_steps": 8,
    }
    roomy, tight = (attached(tmp_path, "0:4 24:12", model(), **run) for model in (kit.Classifier, Tight))
    assert tight.train()[:2] == pytest.approx(roomy.train()[:2])
    assert tight.state.train_batch_size == 3
    assert kit.distance(tight.model, roomy.model) < 1e-10
    assert kit.logged(tight, "loss") == pytest.approx(kit.logged(roomy, "loss"))


def test_a_resumed_run_that_runs_out_of_memory_does_not_go_back_to_its_checkpoint(tmp_path):
    run = {"data": kit.points(48), "gradient_accumulation_steps": 1, "auto_find_batch_size": True}
    attached(tmp_path, "0:4 24:12", **run | SAVING).train()
    with pytest.raises(IGOError, match="ran out of memory after 6 updates"):
        attached(tmp_path, "0:4 24:12", Tight(), **run).train(str(tmp_path / "checkpoint-4"))


def test_batch_rebalance_follows_a_schedule_of_whole_steps(tmp_path):
    pytest.importorskip("transformers", minversion="5.20")
    run = TEXT | {"train_sampling_strategy": "batch_rebalance", "data": kit.sentences(48)}
    off = outcome(tmp_path, IGOConfig(batch_schedule="0:1x"), kit.llama, **run)
    assert off == outcome(tmp_path, None, kit.llama, **run)
    assert attached(tmp_path, "0:1x 1ep:3x", kit.llama(), **run).train().global_step == 8
    with pytest.raises(IGOError, match="batch_rebalance"):
        attached(tmp_path, "0:12", kit.llama(), **run).print_plan()


def grpo(folder, schedule=None, **changes):
    trl = pytest.importorskip("trl", minversion="1.0")
    import datasets

    run = {"num_generations": 2, "max_completion_length": 3, "bf16": False, "max_steps": 7}
    run |= {"per_device_train_batch_size": 2, "steps_per_generation": 4} | changes
    trainer = trl.GRPOTrainer(
        kit.llama(),
        lambda completions, **_: [float(len(text)) for text in completions],
        kit.arguments(folder, trl.GRPOConfig, **run),
        datasets.Dataset.from_dict({"prompt": [f"{3 + n % 9} {4 + n % 7}" for n in range(40)]}),
        processing_class=kit.tokenizer(),
    )
    return attach(trainer, IGOConfig(batch_schedule=schedule)) if schedule else trainer


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint)
    return trainer.model


def test_grpo_at_the_baselines_batch_is_its_own_run(tmp_path):
    assert kit.distance(trained(grpo(tmp_path, "0:1x")), trained(grpo(tmp_path))) == 0


def test_grpo_at_a_grown_batch_resumes_exactly(tmp_path):
    grown = grpo(tmp_path, "0:2x", save_strategy="steps", save_steps=2)
    whole = trained(grown)
    assert grown.state.global_step == 4
    assert kit.distance(trained(grpo(tmp_path, "0:2x"), str(tmp_path / "checkpoint-1")), whole) == 0


def test_grpo_is_refused_a_batch_that_is_not_whole_steps(tmp_path):
    with pytest.raises(IGOError, match="generates its samples for whole steps"):
        grpo(tmp_path, "0:6").print_plan()


def test_help_shows_trainers_arguments_beside_ours():
    names = list(inspect.signature(IGOTrainer).parameters)
    assert names[:4] == ["model", "args", "data_collator", "train_dataset"]
    assert "igo" in names


def test_attach_takes_only_a_trainer_that_is_built():
    with pytest.raises(IGOError, match="already built"):
        attach(transformers.Trainer)
