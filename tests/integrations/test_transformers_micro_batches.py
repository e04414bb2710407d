"""IGOTrainer makes the micro-batches that Trainer would, and weights each by its loss's unit."""

import collections
import warnings

import pytest
import torch
import torch.nn.functional as F
from timm.data import Mixup
from transformers import default_data_collator

from igo_timm import IGOConfig, IGOError
from igo_timm.integrations.transformers._gradient import Gradient
from igo_timm.integrations.transformers._trainer import IGOTrainer
from tests.integrations import transformers_kit as kit

pytestmark = pytest.mark.filterwarnings("ignore:The traded run has only")
METHODS = pytest.mark.parametrize("method", ["lr_batch", "trade"])
SENTENCES = kit.sentences(45)


@METHODS
@pytest.mark.parametrize("length", [{}, {"num_train_epochs": 1.7}, {"max_steps": 33}])
@pytest.mark.parametrize("count", [106, 6])
def test_the_passes_are_no_others_than_trainers(tmp_path, method, length, count):
    ours = kit.make_trainer(tmp_path, data=kit.points(count), igo=IGOConfig(method=method), **length)
    stock = kit.make_stock(tmp_path, data=kit.points(count), **length)
    made, wanted = kit.micro_batch_sizes(ours.model), kit.micro_batch_sizes(stock.model)
    assert ours.train().global_step <= stock.train().global_step
    assert set(made) == set(wanted) == {4, 2}
    assert len(made) <= len(wanted)


@METHODS
@pytest.mark.parametrize("multiple", [None, 2])
def test_mixup_gets_pairs(tmp_path, method, multiple):
    mixup = Mixup(num_classes=3)

    def collate(samples):
        batch = default_data_collator(samples)
        x, labels = mixup(batch["x"], batch["labels"])
        return {"x": x, "labels": labels.double()}

    config = IGOConfig(method=method, batch_multiple=multiple)
    trainer = kit.make_trainer(tmp_path, data=kit.points(202), igo=config, given={"data_collator": collate})
    trainer.train()
    assert kit.logged(trainer, "igo/samples")[-1] == 404


@METHODS
def test_batch_norm_never_gets_a_lone_sample(tmp_path, method):
    model = kit.Classifier()
    model.net[1] = torch.nn.BatchNorm1d(8).double()
    run = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    sizes = kit.micro_batch_sizes(model)
    kit.make_trainer(tmp_path, model, kit.points(100), igo=IGOConfig(method=method), **run).train()
    assert sizes == [2] * 100


@pytest.mark.parametrize("count", [12, 20, 9])
def test_max_steps_is_never_exceeded(tmp_path, count):
    trainer = kit.make_trainer(
        tmp_path, data=kit.points(count), igo=IGOConfig(method="lr", stages=2), max_steps=10
    )
    assert trainer.train().global_step <= 10


@METHODS
@pytest.mark.parametrize("splits", [[(1, 4), (4, 1)], [(4, 1), (1, 4)]])
def test_drop_last_resumes_under_another_split(tmp_path, method, splits):
    whole, again = (
        kit.make_trainer(
            tmp_path,
            igo=IGOConfig(method=method),
            per_device_train_batch_size=size,
            gradient_accumulation_steps=steps,
            dataloader_drop_last=True,
            save_strategy="steps",
            save_steps=15,
        )
        for size, steps in splits
    )
    whole.train(), again.train(str(tmp_path / "checkpoint-15"))
    assert kit.logged(again, "igo/samples") == kit.logged(whole, "igo/samples")
    # Trainer's weights for the samples of an epoch's short last step depend on the split.
    assert kit.distance(whole.model, again.model) < (1e-2 if method == "trade" else 1e-12)


@METHODS
def test_the_micro_batch_may_grow_with_the_batch(tmp_path, method):
    runs = []
    for limit in (None, 18):
        given = {"max_per_device_train_batch_size": limit}
        trainer = kit.make_trainer(tmp_path, data=kit.points(400), igo=IGOConfig(method=method), given=given)
        runs.append((trainer.model, kit.micro_batch_sizes(trainer.model)))
        trainer.train()
    (plain, fixed), (model, grown) = runs
    assert (set(fixed), set(grown), grown[3:20]) == ({4}, {4, 8, 12, 16}, [4] * 17)
    assert kit.distance(plain, model) < 1e-10


def test_a_limit_under_the_starting_micro_batch_is_refused(tmp_path):
    with pytest.raises(IGOError, match=r"max_per_device_train_batch_size .* at least 4"):
        kit.make_trainer(tmp_path, given={"max_per_device_train_batch_size": 2})


GROWING = IGOConfig(batch_schedule="0:1x 50%:4x", max_per_device_train_batch_size=16)


@pytest.mark.parametrize("data", [kit.points(128), kit.Stream(kit.points(128))])
def test_a_grown_micro_batch_that_cannot_fit_fails_in_the_second_update(tmp_path, data):
    class Tight(kit.Classifier):
        def forward(self, x, labels):
            if len(x) == 16:
                raise torch.OutOfMemoryError
            return super().forward(x, labels)

    trainer = kit.make_trainer(tmp_path, Tight(), data, igo=GROWING, max_steps=16)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert trainer.state.global_step == 1


def test_trying_the_grown_micro_batch_leaves_no_trace(tmp_path, monkeypatch):
    class Counting(IGOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.samples += len(inputs["x"])
            self.metrics["train"]["sizes"].append(len(inputs["x"]))
            self.sizes.append(len(inputs["x"]))
            self.total += inputs["x"].sum()
            model.passes += 1
            self.log({"size": len(inputs["x"])})
            return super().compute_loss(model, inputs, *args, **kwargs)

    def run():
        model = kit.Classifier(0.3)
        model.passes, model.target = 0, 1.0
        model.net[1] = torch.nn.BatchNorm1d(8).double()
        passes = kit.micro_batch_sizes(model)
        trainer = kit.make_trainer(tmp_path, model, kit.points(64), igo=GROWING, cls=Counting)
        trainer.samples, trainer.metrics = 0, {"train": collections.defaultdict(list)}
        trainer.sizes, trainer.total = [], torch.zeros((), dtype=torch.float64)
        trainer.train()
        state = {name: value.tolist() for name, value in model.state_dict().items()}
        counts = trainer.samples, trainer.metrics, trainer.sizes, trainer.total.item(), model.passes
        return len(passes), (state, counts, kit.without_times(trainer))

    passes, outcome = run()
    monkeypatch.setattr(Gradient, "rehearse", lambda *_, **__: None)
    assert run() == (passes - 1, outcome)


def token_losses(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")


def per_sequence(model, batch):
    return (token_losses(model, batch).sum(1) / batch["labels"][:, 1:].ne(-100).sum(1)).mean()


def odd_tokens(batch):
    return (batch["labels"][:, 1:] % 2 + 0.5) * batch["labels"][:, 1:].ne(-100)


def weighted(model, batch):
    return (token_losses(model, batch) * odd_tokens(batch)).sum() / odd_tokens(batch).sum()


def with_loss(folder, loss, unit, size=4, collate=kit.pad):
    class Own(IGOTrainer):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model, inputs)

    split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
    given = {"data_collator": collate, "loss_unit": unit}
    return kit.make_trainer(folder, kit.llama(), SENTENCES, cls=Own, given=given, num_train_epochs=1, **split)


@pytest.mark.filterwarnings("error:Samples differ")
@pytest.mark.parametrize("size", [4, 2, 1])
@pytest.mark.parametrize(
    ("loss", "unit"), [(per_sequence, "sample"), (weighted, lambda batch: odd_tokens(batch).sum())]
)
def test_a_loss_is_weighted_by_the_unit_that_the_user_names(tmp_path, loss, unit, size):
    trainer = with_loss(tmp_path, loss, unit, size)
    trainer.train()
    expected, _ = kit.plain_loop(
        kit.llama(),
        kit.shuffled(SENTENCES, 1),
        trainer.plan,
        kit.by_steps(
            kit.shuffled(SENTENCES, 1),
            8,
            lambda model, rows: loss(model, kit.pad(rows)),
            len if unit == "sample" else lambda rows: unit(kit.pad(rows)),
        ),
    )
    assert kit.distance(trainer.model, expected) < 1e-6


def test_a_unit_that_cannot_be_known_is_asked_for_once(tmp_path):
    def renamed(samples):
        return {name.replace("labels", "targets"): value for name, value in kit.pad(samples).items()}

    def on_targets(model, batch):
        return per_sequence(model, batch | {"labels": batch["targets"]})

    for trainer in with_loss(tmp_path, per_sequence, None), with_loss(tmp_path, on_targets, None, 4, renamed):
        with pytest.warns(UserWarning, match="loss_unit") as caught:
            trainer.train()
        assert sum("loss_unit" in str(warning.message) for warning in caught) == 1
    with pytest.raises(IGOError, match="counts the tensor `labels`"):
        with_loss(tmp_path, on_targets, "token", 4, renamed).train()
    with pytest.raises(IGOError, match="sample, token"):
        with_loss(tmp_path, per_sequence, "sequence")
    with pytest.warns(UserWarning, match="no effect under your own schedule"):
        kit.make_traded(tmp_path, given={"loss_unit": "sample"})


def test_a_loss_that_is_plain_to_see_gets_no_warning(tmp_path):
    def by_count(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].transpose(1, 2)
        return F.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Samples differ|The loss of")
        kit.make_trainer(tmp_path).train()
        for given in ({}, {"compute_loss_func": by_count}):
            kit.make_trainer(
                tmp_path, kit.llama(), SENTENCES, given=given | {"data_collator": kit.pad}
            ).train()
        run = {"given": {"data_collator": kit.pad}, "gradient_accumulation_steps": 1}
        kit.make_trainer(tmp_path, kit.bert(), SENTENCES, **run).train()


@pytest.mark.skipif(kit.VERSION_4, reason="its BERT takes no count of items, so Trainer divides the loss")
def test_the_user_hears_where_stock_trainer_does_not_divide_by_the_accumulation_steps(tmp_path):
    run = {"data": [{"input_ids": [2 + index % 9, 3, 4]} for index in range(48)], "num_train_epochs": 1}
    run |= {"given": {"data_collator": kit.pad}, "gradient_accumulation_steps": 3, "max_grad_norm": 1e6}
    ours, stock = kit.make_trainer(tmp_path, kit.bert(), **run), kit.make_stock(tmp_path, kit.bert(), **run)
    with pytest.warns(UserWarning, match="BertForMaskedLM ignores num_items_in_batch.* 3 times the mean"):
        ours.train()
    stock.train()
    assert kit.logged(stock, "grad_norm")[0] == pytest.approx(3 * kit.logged(ours, "grad_norm")[0], rel=1e-5)
