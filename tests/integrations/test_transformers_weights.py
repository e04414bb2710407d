"""Beside the user's schedule, a sample weighs what it does in Trainer, wherever the updates are cut."""

import pytest
import torch
from torch import nn
from transformers import TrainerCallback

from igo_timm import IGOConfig, attach
from tests.integrations import transformers_kit as kit


class Tally(nn.Module):
    """Has a weight for each sample, whose gradient is what that sample counts for in the loss."""

    def __init__(self, samples):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(samples, dtype=torch.float64))

    def forward(self, index, labels):
        return {"loss": -self.weights[index].mean()}


class UndividedTally(Tally):
    """Is handed the step's count of labels and ignores it, so Trainer sums its means."""

    def forward(self, index, labels, **kwargs):
        return super().forward(index, labels)


class TokenTally(Tally):
    def forward(self, index, labels, num_items_in_batch=None, **kwargs):
        return {"loss": -(self.weights[index] * labels.ne(-100).sum(1)).sum() / num_items_in_batch}


def rows(count, most_labels=1):
    labels = [[0] * (1 + index % most_labels) + [-100] * 3 for index in range(count)]
    return [{"index": index, "labels": torch.tensor(labels[index][:3])} for index in range(count)]


def tallies(folder, model, data, config=None, **changes):
    """Under plain SGD at a rate of 1, each weight ends as the sum of its sample's shares."""
    run = {"optim": "sgd", "lr_scheduler_type": "constant", "learning_rate": 1}
    trainer = kit.make_stock(folder, model, data, **run | changes)
    (attach(trainer, config) if config else trainer).train()
    return model.weights.tolist()


class Shares(TrainerCallback):
    """Lists each update's gradient, as the share that each sample has in it."""

    def __init__(self):
        self.updates = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.updates.append(-model.weights.grad)


@pytest.mark.parametrize(
    ("model", "most_labels"), [(Tally, 1), (UndividedTally, 1), (TokenTally, 1), (TokenTally, 3)]
)
@pytest.mark.parametrize(("batch", "micro_batch"), [(7, None), (19, None), (36, 12)])
@pytest.mark.parametrize("count", [32, 34])
def test_an_epochs_short_last_step_keeps_its_weights_when_cut_anew(
    tmp_path, model, most_labels, batch, micro_batch, count
):
    run = {"data": rows(count, most_labels), "gradient_accumulation_steps": 3, "num_train_epochs": 1}
    trainers = torch.tensor(tallies(tmp_path, model(count), **run), dtype=torch.float64)
    config = IGOConfig(batch_schedule={0: batch}, max_per_device_train_batch_size=micro_batch)
    tallies(tmp_path, model(count), config=config, given={"callbacks": [ours := Shares()]}, **run)

    (order,) = kit.shuffled(range(count), 1)
    if any(24 < start < count for start in range(0, count, batch)):  # Two updates share the step.
        tokens = torch.tensor([1 + index % most_labels for index in order[24:]], dtype=torch.float64)
        trainers[order[24:]] = trainers[order[24:]].sum() * tokens / tokens.sum()
    part_of_a_step = [1 / 12] * 24 + [1 / (count - 24)] * (count - 24)
    for start, shares in zip(range(0, count, batch), ours.updates, strict=True):
        samples, steps = order[start : start + batch], sum(part_of_a_step[start : start + batch])
        assert shares[samples].tolist() == pytest.approx((trainers[samples] / steps).tolist(), abs=1e-6)


@pytest.mark.parametrize(("model", "scale"), [(Tally, 1), (UndividedTally, 3), (TokenTally, 1)])
@pytest.mark.parametrize("schedule", ["0:16", "0:4", "0:28", "0:11"])
def test_an_update_that_takes_part_of_a_short_last_step_is_a_mean(tmp_path, model, scale, schedule):
    run = {"gradient_accumulation_steps": 3, "num_train_epochs": 1}
    config, ours = IGOConfig(batch_schedule=schedule), Shares()
    tallies(tmp_path, model(33), rows(33), config, given={"callbacks": [ours]}, **run)
    assert [shares.sum().item() for shares in ours.updates] == pytest.approx([scale] * len(ours.updates))
    assert sum(shares.count_nonzero() for shares in ours.updates) == 33


@pytest.mark.parametrize("model", [Tally, TokenTally])
@pytest.mark.parametrize("schedule", ["0:4", "0:12", "0:20 60:28"])
@pytest.mark.parametrize("length", [20, 21])
def test_an_update_in_which_a_stream_starts_again_is_a_mean(tmp_path, model, schedule, length):
    run = {"gradient_accumulation_steps": 4, "max_steps": 9, "given": {"callbacks": [ours := Shares()]}}
    tallies(tmp_path, model(length), kit.Stream(rows(length)), IGOConfig(batch_schedule=schedule), **run)
    assert len(ours.updates) > 5
    assert [shares.sum().item() for shares in ours.updates] == pytest.approx([1] * len(ours.updates))


def test_a_stream_that_starts_again_within_updates_loses_no_sample(tmp_path):
    config = IGOConfig(batch_schedule="0:4", rescale=True)
    run = {"gradient_accumulation_steps": 4, "max_steps": 5}
    assert tallies(tmp_path, Tally(20), kit.Stream(rows(20)), config, **run) == pytest.approx([4 / 16] * 20)


class SaveAlways(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = True


def samples_of(updates):
    return [index for shares in updates for index in shares.nonzero().flatten().tolist()]


def stream_run(folder, length, config, checkpoint=None, callbacks=(), **changes):
    """List the samples of each update on a stream of `length`, and save after each."""
    run = {"gradient_accumulation_steps": 4, "max_steps": 6, "save_strategy": "steps", "save_steps": 1}
    given = {"callbacks": [shares := Shares(), *callbacks]}
    trainer = kit.make_stock(folder, Tally(length), kit.Stream(rows(length)), given=given, **run | changes)
    (attach(trainer, config) if config else trainer).train(checkpoint and str(checkpoint))
    return shares.updates


@pytest.mark.parametrize("schedule", ["0:4", "0:3"])
@pytest.mark.parametrize("length", [20, 22])
def test_plain_trainers_checkpoint_of_a_restarted_stream_goes_on_at_the_next_sample(
    tmp_path, schedule, length
):
    before = stream_run(tmp_path, length, None)
    for done in range(1, 5):
        config, checkpoint = IGOConfig(batch_schedule=schedule), tmp_path / f"checkpoint-{done}"
        after = stream_run(tmp_path / "again", length, config, checkpoint, save_strategy="no")
        # Version 4 takes no step at the end of a pass, so each of its steps ends after 16 samples of one.
        following = 16 if kit.VERSION_4 else (max(samples_of([before[done - 1]])) + 1) % length
        assert following in samples_of(after[:1])
        assert (following - 1) % length not in samples_of(after[:1])


def test_a_resume_at_another_accumulation_repeats_nothing_of_a_restarted_stream(tmp_path):
    config = IGOConfig(batch_schedule="0:4")
    whole = stream_run(tmp_path, 20, config, max_steps=3, callbacks=[SaveAlways()])
    checkpoints = {int(path.name.rpartition("-")[2]): path for path in tmp_path.glob("checkpoint-*")}
    assert len(checkpoints) == 12
    for done, checkpoint in checkpoints.items():
        run = {"gradient_accumulation_steps": 3, "max_steps": 8, "save_strategy": "no"}
        after = stream_run(tmp_path / "again", 20, config, checkpoint, **run)
        assert samples_of(after[: len(whole) - done]) == samples_of(whole[done:])
        assert [shares.sum().item() for shares in after] == pytest.approx([1] * len(after))


@pytest.mark.parametrize("config", [None, IGOConfig(batch_schedule="0:1x")])
@pytest.mark.parametrize(("length", "micro_batch"), [(20, 8), (20, 16), (22, 2), (22, 8)])
def test_a_stream_that_was_saved_at_its_end_starts_again_at_any_micro_batch(
    tmp_path, config, length, micro_batch
):
    if kit.VERSION_4 and config is None:
        pytest.skip("this Trainer takes no step at the end of a pass")
    stream_run(tmp_path, length, config)
    run = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 16 // micro_batch}
    same = IGOConfig(batch_schedule="0:1x")
    after = stream_run(tmp_path / "again", length, same, tmp_path / "checkpoint-2", **run)
    assert samples_of(after[:1]) == list(range(16))


@pytest.mark.parametrize("model", [Tally, TokenTally])
@pytest.mark.parametrize("schedule", ["0:4", "0:16"])
def test_updates_are_means_when_a_resume_starts_the_epoch_again(tmp_path, model, schedule):
    config = IGOConfig(batch_schedule=schedule)
    run = {"data": rows(33), "config": config, "gradient_accumulation_steps": 3, "optim": "adamw_torch"}
    tallies(tmp_path, model(33), **run, save_strategy="steps", given={"callbacks": [SaveAlways()]})
    for done in (1, 2, 3):
        given = {"callbacks": [ours := Shares()]}
        again = kit.make_stock(
            tmp_path, model(33), rows(33), given=given, gradient_accumulation_steps=3, ignore_data_skip=True
        )
        attach(again, config).train(str(tmp_path / f"checkpoint-{done}"))
        assert [shares.sum().item() for shares in ours.updates] == pytest.approx([1] * len(ours.updates))


def test_a_run_that_started_an_epoch_again_resumes_exactly(tmp_path):
    def updates(folder, checkpoint=None, **changes):
        given = {"callbacks": [shares := Shares(), SaveAlways()]}
        trainer = kit.make_stock(tmp_path / folder, Tally(50), rows(50), given=given, **changes)
        attach(trainer, IGOConfig(batch_schedule="0:12 40%:8")).train(checkpoint and str(checkpoint))
        return [update.tolist() for update in shares.updates]

    updates("first")
    second = updates("second", tmp_path / "first/checkpoint-4", ignore_data_skip=True)
    for done in (1, 2, 3):
        assert updates("third", tmp_path / f"second/checkpoint-{4 + done}") == second[done:]
