"""A written batch schedule in IGOTrainer, resuming at another batch size, and set-ups that users bring."""

import itertools
import math
import random
import shutil

import datasets
import pytest
import torch
import transformers
from transformers import TrainerCallback

from igo_timm import IGOConfig, IGOError, IGOTrainer
from igo_timm.integrations.transformers._gradient import Gradient
from tests.integrations import transformers_kit as kit

pytestmark = pytest.mark.filterwarnings("ignore:The traded run has only")
COSINE = {"lr_scheduler_type": "cosine", "optim": "sgd", "num_train_epochs": 1}
SAVING = {"save_strategy": "steps", "save_steps": 40}
POINTS = kit.points(800)
ORDER = kit.shuffled(POINTS, 1)[0]


def written(folder, schedule, model=None, data=POINTS, **changes):
    return kit.make_trainer(folder, model, data, igo=IGOConfig(batch_schedule=schedule), **COSINE | changes)


def cosine(done, batch=8, total=800):
    return math.cos(math.pi / 2 * (done // batch) / (total // batch)) ** 2


def assert_plain(trainer, sizes, factor=cosine, order=ORDER):
    assert kit.distance(trainer.model, kit.loop_of_sizes(kit.Classifier(), order, sizes, factor)) < 1e-12


@pytest.mark.parametrize("limit", [None, 32])
@pytest.mark.parametrize("stream", [False, True])
def test_it_equals_a_plain_loop_from_under_a_micro_batch_up_and_down_again(tmp_path, stream, limit):
    source = {"data": kit.Stream(POINTS), "max_steps": 100} if stream else {}
    trainer = written(
        tmp_path, "0:3 60:50 70%:20", given={"max_per_device_train_batch_size": limit}, **source
    )
    trainer.train()
    assert_plain(trainer, [3] * 20 + [50] * 10 + [20] * 12, order=POINTS if stream else ORDER)


@pytest.fixture(scope="module")
def plain_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    kit.make_stock(folder, data=POINTS, **COSINE | SAVING).train()
    return str(folder / "checkpoint-40")


def test_a_plain_run_goes_on_at_twice_the_batch(tmp_path, plain_checkpoint, caplog):
    trainer = written(tmp_path, "0:16")
    assert trainer.train(plain_checkpoint).global_step == 70
    assert_plain(trainer, [8] * 40 + [16] * 30)
    assert (
        "Resuming after 320 of 800 samples: batch_schedule was None, now 0:16. The batch goes from 8"
        in caplog.text
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "To go on, set seed=42"),
        ({"data_seed": 1}, "To go on, set data_seed=42"),
        ({"accelerator_config": {"use_seedable_sampler": False}}, "cannot be drawn again"),
        ({"data": POINTS[:792]}, "800 samples an epoch, not 792"),
    ],
)
def test_a_plain_run_cannot_go_on_in_another_order(tmp_path, plain_checkpoint, changes, message):
    with pytest.raises(IGOError, match=message):
        written(tmp_path, "0:16", **changes).train(plain_checkpoint)


@pytest.mark.parametrize("change", [{"per_device_train_batch_size": 8}, {"gradient_accumulation_steps": 4}])
def test_a_plain_run_on_a_stream_must_be_given_its_batch(tmp_path, change):
    run = {"data": kit.Stream(POINTS), "max_steps": 100}
    kit.make_stock(tmp_path, **run | COSINE | SAVING).train()
    with pytest.raises(IGOError, match=r'at 8 samples a step.*batch_schedule="0:16"'):
        written(tmp_path, "0:16", **run | change).train(str(tmp_path / "checkpoint-40"))


@pytest.mark.parametrize("length", [{}, {"max_steps": 100, "warmup_steps": 0}])
def test_at_half_the_machines_the_run_keeps_its_length_and_its_rates(tmp_path, length):
    first = kit.make_traded(tmp_path, data=POINTS, trade={"max_batch_size": 8}, **COSINE | SAVING | length)
    first.train()
    halved = COSINE | length | {"gradient_accumulation_steps": 1}
    second = kit.make_traded(
        tmp_path / "half", data=POINTS, trade={"max_batch_size": 4}, **halved | SAVING | {"save_steps": 70}
    )
    second.train(str(tmp_path / "checkpoint-40"))
    assert_plain(second, [8] * 40 + [4] * 120)
    third = kit.make_traded(tmp_path, data=POINTS, trade={"max_batch_size": 4}, **halved)
    third.train(str(tmp_path / "half" / "checkpoint-120"))
    assert kit.distance(third.model, second.model) == 0


def test_steps_that_were_changed_with_the_batch_count_the_new_batch(tmp_path):
    written(tmp_path, "0:8", max_steps=100, **SAVING).train()
    trainer = written(tmp_path, "0:8", max_steps=200, gradient_accumulation_steps=1)
    trainer.train(str(tmp_path / "checkpoint-40"))
    assert_plain(trainer, [8] * 100)


def test_a_longer_run_takes_the_longer_schedules_rates(tmp_path):
    written(tmp_path, "0:8", **SAVING).train()
    trainer = written(tmp_path, "0:8", num_train_epochs=2)
    trainer.train(str(tmp_path / "checkpoint-80"))
    order = [sample for epoch in kit.shuffled(POINTS, 2) for sample in epoch]
    assert_plain(trainer, [8] * 200, lambda done: cosine(done, total=800 if done < 640 else 1600), order)


def test_a_longer_run_logs_how_its_rate_changes(tmp_path, caplog):
    written(tmp_path, "0:8", **SAVING).train()
    written(tmp_path, "0:8", num_train_epochs=2).train(str(tmp_path / "checkpoint-80"))
    assert (
        f"learning rate goes from {0.05 * cosine(640):.4g} to {0.05 * cosine(640, total=1600):.4g}"
        in caplog.text
    )


@pytest.mark.parametrize("seed", range(12))
def test_every_sample_is_used_once_an_epoch_under_any_schedules_splits_and_resumes(
    tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(Gradient, "rehearse", lambda *_, **__: None)  # Its samples have no weight.
    draw, seen, checkpoint = random.Random(seed), [], None
    samples = draw.randint(20, 50)
    data = [
        row | {"x": torch.full((4,), float(index)).double()} for index, row in enumerate(kit.points(samples))
    ]

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if part < 2 and draw.random() < 0.3:
                control.should_save = control.should_training_stop = True

    for part in range(3):  # noqa: B007
        starts = [0, *sorted(draw.sample(range(1, 3 * samples), 3))]
        split = {
            "per_device_train_batch_size": draw.randint(1, 5),
            "gradient_accumulation_steps": draw.randint(1, 3),
        }
        given = {"callbacks": [Stop()], "max_per_device_train_batch_size": draw.choice([None, 11])}
        schedule = {start: draw.randint(1, 17) for start in starts}
        trainer = written(tmp_path, schedule, data=data, num_train_epochs=3, given=given, **split | SAVING)
        trainer.model.net.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0][:, 0].tolist()))
        trainer.train(checkpoint)
        checkpoint = True
    assert seen == [row["x"][0] for epoch in kit.shuffled(data, 3) for row in epoch]


@pytest.mark.parametrize("kind", kit.BY_METRIC)
def test_a_schedule_that_watches_a_metric_is_trainers_whole_and_resumed(tmp_path, kind):
    run = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": {"patience": 1, "mode": "max"}, "save_steps": 50}
    run |= {
        "eval_strategy": "steps",
        "eval_steps": 10,
        "save_strategy": "steps",
        "given": {"eval_dataset": POINTS[:8]},
    }
    plain = kit.make_stock(tmp_path / "plain", data=POINTS, **COSINE | run)
    whole, again, switched = (written(tmp_path, "0:8", **run) for _ in range(3))
    plain.train(), whole.train(), again.train(str(tmp_path / "checkpoint-50"))
    switched.train(str(tmp_path / "plain" / "checkpoint-50"))
    assert len(set(kit.logged(plain, "learning_rate")[50:])) > 1
    for ours in (whole, again, switched):
        assert kit.logged(ours, "learning_rate") == kit.logged(plain, "learning_rate")


@pytest.mark.parametrize("limit", [None, 4])
@pytest.mark.parametrize(
    "config", [IGOConfig(method="trade"), IGOConfig(batch_schedule="0:4"), IGOConfig(batch_power=2)]
)
def test_a_larger_batch_does_not_give_long_rows_more_weight(tmp_path, config, limit):
    """Equal inputs: half the rows want one token, and half another, with many more labels."""
    rows = [[-100, 2, *[-100] * 14], [-100, *[3] * 15]]
    data = [
        {"input_ids": torch.ones(16).long(), "labels": torch.tensor(rows[index % 2])} for index in range(120)
    ]
    run = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    run |= {"train_sampling_strategy": "sequential", "given": {"max_per_device_train_batch_size": limit}}
    trainer = kit.make_trainer(tmp_path, kit.llama(), data, igo=config, **run)
    trainer.train()
    chances = trainer.model(data[0]["input_ids"][None]).logits[0, 0].softmax(0)
    assert chances[2].item() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    ("schedule", "collate", "limit"),
    [("0:3 30:13", kit.pad, None), ("0:12 36:32", kit.pad, 16), ("0:3 30:13", "flattening", None)],
)
def test_a_token_keeps_its_weight_wherever_the_updates_are_cut(tmp_path, schedule, collate, limit):
    data, saving = kit.sentences(64), {"save_strategy": "steps", "save_steps": 4}
    collate = transformers.DataCollatorWithFlattening() if collate == "flattening" else collate
    given = {"data_collator": collate, "max_per_device_train_batch_size": limit}
    whole, again = (written(tmp_path, schedule, kit.llama(), data, given=given, **saving) for _ in range(2))
    whole.model.config.use_cache = again.model.config.use_cache = (
        False  # Or samples in one row see each other.
    )
    whole.train()
    epochs, ends = (
        kit.shuffled(data, 1),
        [0, *(update.end for update in whole._igo_run_schedule().timeline.updates())],
    )
    sizes = [end - start for start, end in itertools.pairwise(ends)]
    loss = (kit.by_trainers_steps if collate is kit.pad else kit.by_steps)(epochs, 8)
    expected = kit.loop_of_sizes(kit.llama(), epochs[0], sizes, lambda done: cosine(done, total=64), loss)
    assert kit.distance(whole.model, expected) < 1e-6

    first = next(step for step, end in enumerate(ends) if end >= 32)
    assert ends[first] % 8
    again.train(str(tmp_path / f"checkpoint-{first}"))
    assert kit.distance(again.model, whole.model) == 0


def test_the_count_of_operations_is_trainers(tmp_path):
    run = {"data": kit.sentences(48), "given": {"data_collator": kit.pad}} | COSINE
    plain, ours = kit.make_stock(tmp_path, kit.llama(), **run), written(tmp_path, "0:16", kit.llama(), **run)
    plain.train(), ours.train()
    assert ours.state.total_flos == plain.state.total_flos > 0


def test_a_micro_batch_that_cannot_be_cut_into_rows_may_not_outgrow_the_baselines_batch(tmp_path):
    given = {
        "data_collator": transformers.DataCollatorWithFlattening(),
        "max_per_device_train_batch_size": 16,
    }
    trainer = kit.make_traded(tmp_path, kit.llama(), kit.sentences(48), given=given)
    for call in (trainer.print_plan, trainer.train):
        with pytest.raises(IGOError, match="set max_per_device_train_batch_size=8"):
            call()
    assert trainer.state.global_step == 0


def test_a_later_micro_batch_that_has_no_rows_is_not_cut(tmp_path):
    """A sample with two images, say, would shift the images of the samples after it."""

    def with_images(samples):
        return kit.pad(samples) | {"images": [0] * (len(samples) + (data[-1] in samples))}

    data = kit.sentences(48)
    given = {"data_collator": with_images, "max_per_device_train_batch_size": 16}
    config = IGOConfig(batch_schedule="0:4x")
    trainer = kit.make_trainer(tmp_path, kit.llama(), data, igo=config, given=given)
    with pytest.raises(IGOError, match="one row for each sample"):
        trainer.train()


@pytest.mark.parametrize("config", [IGOConfig(batch_schedule="0:4 25%:32"), IGOConfig()])
def test_trls_average_is_updated_at_the_baselines_steps(tmp_path, config):
    steps = []

    class Noting(pytest.importorskip("trl").BEMACallback):
        def _update_bema_weights(self, step):
            steps.append(step)
            super()._update_bema_weights(step)

    given = {"data_collator": kit.pad, "callbacks": [Noting(update_freq=3)]}
    kit.make_trainer(tmp_path, kit.llama(), kit.sentences(96), igo=config, given=given).train()
    assert steps == list(range(3, 25, 3))


@pytest.mark.parametrize("cut", ["trainer_state.json", "optimizer.pt"])
def test_after_a_kill_in_mid_save_the_last_whole_checkpoint_is_taken(tmp_path, cut):
    whole = written(tmp_path, "0:8", **SAVING)
    whole.train()
    shutil.rmtree(tmp_path / "checkpoint-100")
    (tmp_path / "checkpoint-80" / "trainer_state.json").unlink()
    (tmp_path / "checkpoint-80" / cut).write_text('{"half')
    again = written(tmp_path, "0:8")
    sizes = kit.micro_batch_sizes(again.model)
    again.train(True)
    assert (sum(sizes), kit.distance(again.model, whole.model)) == (480, 0)


def test_a_checkpoint_that_was_being_replaced_at_a_kill_is_passed_over(tmp_path):
    written(tmp_path, "0:8", **SAVING | {"save_steps": 50}).train()
    killed, save = written(tmp_path, "0:8", **SAVING | {"save_steps": 100}), IGOTrainer._save_rng_state
    killed._save_rng_state = lambda folder: save(killed, folder) or 1 / 0
    with pytest.raises(ZeroDivisionError):
        killed.train()
    again = written(tmp_path, "0:8")
    sizes = kit.micro_batch_sizes(again.model)
    again.train(True)
    assert sum(sizes) == 400


def test_endless_epochs_are_refused(tmp_path):
    for config in (IGOConfig(), IGOConfig(method="trade")):
        with pytest.raises(IGOError, match="times through its 8 samples"):
            kit.make_trainer(tmp_path, data=POINTS[:8], igo=config, max_steps=10**12).train()


def test_sentence_transformers_trainer(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    import tokenizers
    from sentence_transformers.sentence_transformer import losses, modules

    class Combined(IGOTrainer, library.SentenceTransformerTrainer):
        pass

    def build(kind, sampler="batch_sampler", **given):
        torch.manual_seed(0)
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({str(n): n for n in range(40)}, unk_token="0")
        )
        model = library.SentenceTransformer(
            modules=[modules.StaticEmbedding(words, embedding_dim=4)], device="cpu"
        )
        data = datasets.Dataset.from_dict(
            {"a": [str(n) for n in range(40)], "b": [str(n * 7 % 40) for n in range(40)]}
        )
        args = kit.arguments(tmp_path, library.SentenceTransformerTrainingArguments, batch_sampler=sampler)
        return kind(
            model=model,
            args=args,
            train_dataset=data,
            loss=losses.MultipleNegativesRankingLoss(model),
            **given,
        )

    plain, same = (
        build(library.SentenceTransformerTrainer),
        build(Combined, igo=IGOConfig(batch_schedule="0:8")),
    )
    plain.train(), same.train()
    assert kit.distance(same.model, plain.model) < 1e-6 < kit.distance(build(Combined).model, plain.model)
    assert build(Combined, igo=IGOConfig(method="trade")).train().global_step < plain.state.global_step
    assert build(Combined, "no_duplicates", igo=IGOConfig(batch_schedule="0:2x")).train().global_step == 6
    with pytest.raises(IGOError, match="makes its batches in a way of its own"):
        build(Combined, "no_duplicates", igo=IGOConfig(batch_schedule="0:6")).print_plan()
