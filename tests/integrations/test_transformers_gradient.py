"""IGOTrainer's updates equal those of a plain loop that runs each batch in one piece."""

import copy
import json
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import Trainer

from igo_timm import IGOConfig, IGOError
from igo_timm.integrations.transformers._planning import Planner
from igo_timm.integrations.transformers._trainer import IGOTrainer
from tests.integrations import transformers_kit as kit
from tests.integrations.transformers_kit import llama
from tests.processes import run_on_two_processes

POINTS = kit.points(103)
SENTENCES = kit.sentences(45)


def assert_equals_plain_loop(
    trainer, epochs, loss=kit.classifier_loss, tolerance=1e-12, start=None, **options
):
    start = start or copy.deepcopy(trainer.model)
    expected, rows = kit.plain_loop(start, epochs, trainer.plan, loss, **options)
    trainer.train()
    assert kit.distance(trainer.model, expected) < tolerance < 1e-3 < kit.distance(start, expected)
    assert trainer.state.global_step == trainer.state.max_steps == len(rows)
    for key in rows[0]:
        assert kit.logged(trainer, key) == pytest.approx(
            [row[key] for row in rows], rel=1e-5, abs=kit.LOGGED_DIGITS
        )


@pytest.mark.parametrize("method", ["lr_batch", "momentum_batch", "lr_momentum", "constant"])
@pytest.mark.parametrize("model", [kit.Classifier, kit.KwargsClassifier])
def test_mean_over_samples_with_short_micro_batches_and_a_short_last_update(tmp_path, method, model):
    trainer = kit.make_trainer(tmp_path, model(), igo=IGOConfig(optimizer="shb", method=method))
    assert_equals_plain_loop(trainer, kit.shuffled(POINTS, 2))


@pytest.mark.parametrize(
    ("changes", "total"),
    [
        ({"num_train_epochs": 1.3}, 135),  # Whole micro-batches of the second epoch.
        ({"num_train_epochs": 1.3, "igo": IGOConfig(optimizer="shb", batch_multiple=1)}, 134),
        ({"num_train_epochs": 0.5}, 52),
        ({"max_steps": 30}, 238),  # Trainer's thirteenth update in an epoch has 7 samples.
        ({"max_steps": 5}, 40),
        ({"max_steps": 26}, 206),  # Two of Trainer's epochs.
        ({"num_train_epochs": 1.01, "igo": IGOConfig(optimizer="shb", batch_multiple=1)}, 103),  # No sliver.
    ],
)
def test_run_lengths(tmp_path, changes, total):
    trainer = kit.make_trainer(tmp_path, **changes)
    assert trainer.plan.total_samples == total
    assert_equals_plain_loop(trainer, kit.shuffled(POINTS, 3))
    assert trainer.state.epoch == pytest.approx(total / 103, abs=1 / 26)  # Trainer counts micro-batches.


@pytest.mark.parametrize(("warmup_steps", "samples"), [(5, 40), (0.25, 56)])
def test_warm_up_counts_starting_batches(tmp_path, warmup_steps, samples):
    trainer = kit.make_trainer(tmp_path, warmup_steps=warmup_steps)
    assert_equals_plain_loop(trainer, kit.shuffled(POINTS, 2), warmup=samples)


def test_a_plan_on_clipped_adamw_equals_the_plain_loop(tmp_path):
    trainer = kit.make_trainer(tmp_path, igo=IGOConfig(), max_grad_norm=0.1, learning_rate=0.01, data_seed=7)
    assert_equals_plain_loop(trainer, kit.shuffled(POINTS, 2, seed=7), clip=0.1, adamw=True)
    assert max(kit.logged(trainer, "grad_norm")) > 0.1


def test_drop_last_gives_only_full_micro_batches(tmp_path):
    trainer, sizes = kit.make_trainer(tmp_path, dataloader_drop_last=True), set()
    trainer.model.register_forward_pre_hook(
        lambda _, __, kwargs: sizes.add(len(kwargs["x"])), with_kwargs=True
    )
    assert_equals_plain_loop(trainer, kit.shuffled(POINTS, 2, keep=100))
    assert sizes == {4}


@pytest.mark.parametrize("length", [500, 103, 5])
def test_a_stream_of_any_length_equals_the_plain_loop_over_its_passes(tmp_path, length):
    points = kit.points(length)
    trainer = kit.make_trainer(tmp_path, data=kit.Stream(points), max_steps=40)
    assert_equals_plain_loop(trainer, [points * 64])


def test_a_stream_with_a_length_runs_by_epochs(tmp_path):
    class Sized(kit.Stream):
        def __len__(self):
            return len(self.samples)

    assert_equals_plain_loop(kit.make_trainer(tmp_path, data=Sized(POINTS)), [POINTS, POINTS])


def test_a_constant_plan_equals_stock_trainer_where_that_is_exact(tmp_path):
    ours = kit.make_trainer(tmp_path, data=POINTS[:96], igo=IGOConfig(method="constant"), warmup_steps=3)
    ours.train()
    args = kit.arguments(tmp_path, lr_scheduler_type="constant_with_warmup", warmup_steps=3)
    stock = Trainer(kit.Classifier(), args, train_dataset=POINTS[:96])
    stock.train()
    assert kit.distance(ours.model, stock.model) < 1e-12


@pytest.mark.parametrize("build", [kit.language_model, llama])
def test_mean_over_tokens(tmp_path, build):
    epochs = kit.shuffled(SENTENCES, 2)
    trainer = kit.make_trainer(tmp_path, build(), SENTENCES, given={"data_collator": kit.pad})
    assert_equals_plain_loop(trainer, epochs, kit.by_steps(epochs, 8), tolerance=1e-5)


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_a_language_model_with_one_label_for_each_sample(tmp_path, micro_batch):
    def collate(samples):
        batch = kit.pad(samples)
        return batch | {"labels": batch["input_ids"][:, 0]}

    def loss(outputs, labels, num_items_in_batch=None):
        return F.cross_entropy(outputs.logits[:, 1], labels)

    def plain_loss(model, samples):
        batch = collate(samples)
        return loss(model(batch["input_ids"], attention_mask=batch["attention_mask"]), batch["labels"])

    given = {"data_collator": collate, "compute_loss_func": loss}
    trainer = kit.make_trainer(
        tmp_path, llama(), SENTENCES, given=given, per_device_train_batch_size=micro_batch
    )
    assert_equals_plain_loop(trainer, kit.shuffled(SENTENCES, 2), plain_loss, tolerance=1e-4)


def test_micro_batches_without_a_labelled_token_add_nothing(tmp_path):
    samples = [sample if index % 3 else {"input_ids": [5]} for index, sample in enumerate(SENTENCES)]
    trainer = kit.make_trainer(
        tmp_path,
        kit.language_model(),
        samples,
        given={"data_collator": kit.pad},
        per_device_train_batch_size=1,
        gradient_accumulation_steps=8,
    )
    epochs = kit.shuffled(samples, 2)
    assert_equals_plain_loop(trainer, epochs, kit.by_steps(epochs, 8), tolerance=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda logits, labels, count: F.cross_entropy(logits, labels, reduction="sum") / count,
        lambda logits, labels, count: F.cross_entropy(logits, labels),
    ],
)
def test_compute_loss_func_may_use_or_ignore_the_count(tmp_path, function):
    class Logits(kit.Classifier):
        def forward(self, x, labels=None):
            return self.net(x)

    def loss(outputs, labels, num_items_in_batch):
        return function(outputs, labels, num_items_in_batch)

    trainer = kit.make_trainer(tmp_path, Logits(), given={"compute_loss_func": loss})
    assert_equals_plain_loop(trainer, kit.shuffled(POINTS, 2))


def test_samples_without_labels_count_one_each(tmp_path):
    class Unlabelled(kit.Classifier):
        def forward(self, x):
            return super().forward(x, x[:, :3].argmax(1))

    assert_equals_plain_loop(kit.make_trainer(tmp_path, Unlabelled()), kit.shuffled(POINTS, 2))


def test_a_training_step_that_divides_by_the_accumulation_steps(tmp_path):
    class OldStyle(IGOTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs)["loss"] / self.args.gradient_accumulation_steps
            loss = loss / self.current_gradient_accumulation_steps  # As TRL does with its MoE loss.
            self.accelerator.backward(loss)
            return loss

    trainer = kit.make_trainer(tmp_path, cls=OldStyle)
    assert_equals_plain_loop(trainer, kit.shuffled(POINTS, 2))
    assert trainer.args.gradient_accumulation_steps == 2


def test_a_training_step_that_bypasses_the_weighting_is_refused(tmp_path):
    class Bypassing(IGOTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs)["loss"]
            loss.backward()
            return loss

    with pytest.raises(IGOError, match=r"accelerator\.backward"):
        kit.make_trainer(tmp_path, cls=Bypassing).train()


def test_a_subclass_may_choose_the_order(tmp_path):
    class Backwards(IGOTrainer):
        def _get_train_sampler(self, train_dataset=None):
            return range(80, 0, -1)

    assert_equals_plain_loop(kit.make_trainer(tmp_path, cls=Backwards), [POINTS[80:0:-1]] * 2)


def test_only_a_few_baseline_batches_are_held(tmp_path):
    made, held = [], []

    def collate(samples):
        batch = transformers.default_data_collator(samples)
        held.append(sum(len(x) for reference in made if (x := reference()) is not None) + len(samples))
        made.append(weakref.ref(batch["x"]))
        return batch

    trainer = kit.make_trainer(tmp_path, data=kit.points(400), given={"data_collator": collate})
    trainer.train()
    assert trainer.plan[-1].batch_size > 40
    assert max(held) <= 4 * 8


def test_auto_find_batch_size_shrinks_only_the_micro_batch(tmp_path):
    class Small(kit.Classifier):
        def forward(self, x, labels):
            if len(x) > 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().forward(x, labels)

    trainer = kit.make_trainer(tmp_path, Small(), auto_find_batch_size=True)
    assert_equals_plain_loop(trainer, kit.shuffled(POINTS, 2))
    assert (trainer.state.train_batch_size, trainer.plan[0].batch_size) == (3, 8)


def test_seq2seq_trainer_takes_the_mean_over_target_tokens(tmp_path):
    class Combined(IGOTrainer, transformers.Seq2SeqTrainer):
        pass

    size = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=kit.VOCABULARY, dropout_rate=0, decoder_start_token_id=0, **size
    )
    args = kit.arguments(tmp_path, transformers.Seq2SeqTrainingArguments, num_train_epochs=1)
    model = transformers.T5ForConditionalGeneration(config).double()
    trainer = Combined(model, args, kit.pad, SENTENCES, igo=IGOConfig(optimizer="shb"))
    assert_equals_plain_loop(
        trainer, kit.shuffled(SENTENCES, 1), lambda model, samples: model(**kit.pad(samples)).loss, 1e-5
    )


@pytest.mark.parametrize("padding_free", [False, True])
def test_sft_trainer_with_lora_and_a_stream(tmp_path, monkeypatch, padding_free):
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    import datasets

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    class Combined(IGOTrainer, trl.SFTTrainer):
        pass

    changes = {"bf16": False, "padding_free": padding_free, "max_length": None, "learning_rate": 0.5}
    lora = {"r": 2, "target_modules": ["v_proj", "up_proj"], "task_type": "CAUSAL_LM"}
    trainer = Combined(
        model=llama(),
        args=kit.arguments(tmp_path, trl.SFTConfig, max_steps=10, **changes),
        train_dataset=datasets.Dataset.from_list(SENTENCES).to_iterable_dataset(),
        processing_class=kit.tokenizer(),
        peft_config=peft.LoraConfig(**lora),
        igo=IGOConfig(optimizer="shb", stages=4),
    )
    # TRL patches `forward`, so a deep copy would still run the trainer's weights.
    start = peft.get_peft_model(llama(), peft.LoraConfig(**lora))
    start.load_state_dict(trainer.model.state_dict())
    assert_equals_plain_loop(
        trainer, [SENTENCES * 2], kit.by_steps([SENTENCES * 2], 8), tolerance=1e-5, start=start
    )
    assert len(kit.logged(trainer, "mean_token_accuracy")) >= trainer.state.max_steps


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    """The folder that two processes trained in, their results, and the weights of one process's run."""
    folder = tmp_path_factory.mktemp("two")
    by_one = kit.rest_of_unseeded_epoch(folder / "by one", 1)
    run_on_two_processes("tests.integrations.transformers_two_processes", folder)
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in "01"]
    return SimpleNamespace(folder=folder, ranks=ranks, by_one=by_one)


def test_two_processes_equal_the_plain_loop_under_the_papers_method(two_processes):
    for results in two_processes.ranks:
        assert results["uneven"]["batches"][0] == 16
        assert results["idle"]["batches"][1] > results["idle"]["batches"][0]
        for name in ("uneven", "idle", "stream", "tokens", "padded"):
            assert results[name]["processes"] == 2
            assert results[name]["weights"] < (1e-5 if name == "tokens" else 1e-12), name
            assert results[name]["loss"] < 1e-5 + kit.LOGGED_DIGITS, name


def test_two_processes_resume_exactly(two_processes):
    assert [results["resumed"] for results in two_processes.ranks] == [[0, 0]] * 2


def test_two_processes_at_a_constant_batch_are_trainers_run(two_processes):
    assert [results["constant"] for results in two_processes.ranks] == [[0] * 5] * 2


def test_two_processes_at_a_grown_batch_equal_the_plain_loop(two_processes):
    for results in two_processes.ranks:
        assert results["grown"] == pytest.approx([0] * 6, abs=1e-6)


def test_two_processes_go_on_in_the_unseeded_order_of_one(two_processes):
    for results in two_processes.ranks:
        assert results["moved"]["resumed"] == pytest.approx(two_processes.by_one, abs=1e-12)


@pytest.mark.parametrize("recut", [False, True])
def test_one_process_goes_on_in_the_unseeded_order_of_two(tmp_path, two_processes, monkeypatch, recut):
    if recut:  # As `auto_find_batch_size` or a finer batch would, this has the data cut anew.
        monkeypatch.setattr(Planner, "_reason_to_recut", lambda *_: "a test asks for it")
    checkpoint = two_processes.folder / "by two" / "checkpoint-2"
    weights = kit.rest_of_unseeded_epoch(tmp_path, 1, checkpoint=checkpoint)
    assert weights == pytest.approx(two_processes.ranks[0]["moved"]["whole"], abs=1e-12)


def test_one_process_is_refused_a_stream_that_two_had_dealt_out_by_shards(tmp_path, two_processes):
    alone = kit.make_traded(tmp_path, gradient_accumulation_steps=4, **kit.dealt_by_shards())
    with pytest.raises(IGOError, match=r"order.*ignore_data_skip=True"):
        alone.train(str(two_processes.folder / "shards" / "checkpoint-2"))
