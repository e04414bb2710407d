"""Run by each of two gloo processes: trains, and writes how far each run lies from the plain loop."""

import gc
import json
import sys
from pathlib import Path

import pytest
import torch

from igo_timm import IGOConfig, IGOError, attach
from tests.integrations import transformers_kit as kit

UNEVEN = IGOConfig(optimizer="shb", batch_multiple=1)


def against_plain_loop(folder, build, data, epochs, loss=kit.classifier_loss, **changes):
    trainer = kit.make_trainer(folder, build(), data, **{"igo": UNEVEN} | changes)
    trainer.train()
    expected, rows = kit.plain_loop(build(), epochs, trainer.plan, loss)
    losses = zip(kit.logged(trainer, "loss"), rows, strict=True)
    return {
        "weights": kit.distance(trainer.model, expected),
        "loss": max(abs(loss - row["loss"]) for loss, row in losses),
        "batches": [trainer.plan[0].batch_size, trainer.plan[-1].batch_size],
        "processes": trainer.args.world_size,
    }


def resumed(folder, make=kit.make_trainer, **changes):
    whole = make(folder, kit.Classifier(0.3), save_strategy="steps", save_steps=4, **changes)
    whole.train()
    whole.accelerator.wait_for_everyone()
    again = make(folder, kit.Classifier(0.3), **changes)
    again.train(str(folder / "checkpoint-4"))
    return kit.distance(whole.model, again.model)


def against_stock(folder, build, data, **changes):
    stock = kit.make_stock(folder, build(), data, **changes)
    stock.train()
    state = torch.get_rng_state()
    ours = attach(kit.make_stock(folder, build(), data, **changes), IGOConfig(batch_schedule="0:1x"))
    ours.train()
    assert torch.equal(torch.get_rng_state(), state)
    assert kit.without_times(ours) == kit.without_times(stock)
    return kit.distance(ours.model, stock.model)


def doubled(folder, **changes):
    """Twice the baseline's batch is Trainer's run at twice the accumulation, at a constant rate."""
    run = {"data": kit.points(96), "optim": "sgd", "lr_scheduler_type": "constant"} | changes
    stock = kit.make_stock(folder, gradient_accumulation_steps=4, **run)
    stock.train()
    ours = attach(kit.make_stock(folder, **run), IGOConfig(batch_schedule="0:2x"))
    ours.train()
    assert ours.state.global_step == stock.state.global_step
    return kit.distance(ours.model, stock.model)


def traded_tokens(folder):
    """Batches of 4 to 16 in steps of 1, so that a process is at times left with nothing."""
    data = kit.sentences(48)
    changes = {"per_device_train_batch_size": 1, "optim": "sgd", "given": {"data_collator": kit.pad}}
    ours = kit.make_traded(folder, kit.llama(), data, trade={"batch_multiple": 1}, **changes)
    ours.train()
    expected, _ = kit.traded_loop(
        kit.llama(),
        kit.shuffled(data, 2),
        lambda step: 1 - step / 24,
        kit.by_trainers_steps(kit.shuffled(data, 2), 4),
        batch=4,
        multiple=1,
    )
    return kit.distance(ours.model, expected)


def counted_by_each_process(folder, size):
    """Pairs are dealt out, so one process gets more than the other, or all. Every row has as many tokens."""
    data = [{"input_ids": (row["input_ids"] * 2)[:4]} for row in kit.sentences(12)]
    run = {"optim": "sgd", "lr_scheduler_type": "constant", "given": {"data_collator": kit.pad}}
    run |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    stock = kit.make_stock(folder, kit.llama(), data, average_tokens_across_devices=False, **run)
    attach(stock, IGOConfig(batch_schedule={0: size})).train()
    (samples,) = kit.shuffled(data, 1)
    loss = kit.by_trainers_steps([samples], 4)
    expected = kit.loop_of_sizes(kit.llama(), samples, [size] * (12 // size), lambda _: 1, loss)
    return kit.distance(stock.model, expected)


def written(folder):
    """From under one sample a process to a grown micro-batch; then the last part again, at another batch."""
    data, config = kit.sentences(48), IGOConfig(batch_schedule="0:1 6:2 12:16 1ep:8")
    given = {"data_collator": kit.pad, "max_per_device_train_batch_size": 2}
    run = {"per_device_train_batch_size": 1, "optim": "sgd", "given": given, "igo": config}
    whole = kit.make_trainer(
        folder / "written", kit.llama(), data, save_strategy="steps", save_steps=2, **run
    )
    whole.train()
    whole.accelerator.wait_for_everyone()
    sizes = [1] * 6 + [2] * 3 + [16, 16, 4] + [8] * 6
    samples = [sample for epoch in kit.shuffled(data, 2) for sample in epoch]
    expected = kit.loop_of_sizes(
        kit.llama(), samples, sizes, lambda done: 1 - done // 4 / 24, kit.by_trainers_steps([samples], 4)
    )
    again = kit.make_trainer(folder, kit.llama(), data, **run)
    again.train(str(folder / "written" / "checkpoint-10"))
    return max(kit.distance(each.model, expected) for each in (whole, again))


def on_other_processes(folder):
    """Resume one process's run, and save runs whose order depends on the split for one process to resume."""
    kit.make_traded(folder / "shards", save_strategy="steps", save_steps=2, **kit.dealt_by_shards()).train()
    finer = kit.make_trainer(folder, igo=IGOConfig(batch_schedule="0:6"), **kit.dealt_by_shards())
    finer.accelerator.wait_for_everyone()
    with pytest.raises(IGOError, match="each process has read its own shards"):
        finer.train(str(folder / "shards" / "checkpoint-2"))
    return {
        "whole": kit.rest_of_unseeded_epoch(folder / "by two", 2),
        "resumed": kit.rest_of_unseeded_epoch(folder, 2, checkpoint=folder / "by one" / "checkpoint-2"),
    }


def main(folder):
    points, sentences = kit.points(103), kit.sentences(45)
    epochs = kit.shuffled(points, 2)
    results = {
        "moved": on_other_processes(folder),
        "uneven": against_plain_loop(folder, kit.KwargsClassifier, points, epochs),
        # An odd batch of micro-batches of 1 leaves the second process with nothing in the last round.
        "idle": against_plain_loop(folder, kit.Classifier, points, epochs, per_device_train_batch_size=1),
        "stream": against_plain_loop(
            folder,
            kit.Classifier,
            kit.Stream(points),
            [points * 3],
            max_steps=15,
            per_device_train_batch_size=4,
        ),
        "tokens": against_plain_loop(
            folder,
            kit.language_model,
            sentences,
            kit.shuffled(sentences, 2),
            kit.by_steps(kit.shuffled(sentences, 2), 4),
            given={"data_collator": kit.pad},
            per_device_train_batch_size=1,
        ),
        "padded": against_plain_loop(
            folder, kit.Classifier, points, [e + e[:1] for e in epochs], igo=IGOConfig(optimizer="shb")
        ),
        "resumed": [
            resumed(folder),
            resumed(folder / "dispatched", kit.make_traded, accelerator_config={"dispatch_batches": True}),
        ],
        "constant": [
            against_stock(folder, lambda: kit.Classifier(0.3), points),
            against_stock(folder, kit.Classifier, kit.Stream(points), max_steps=6),
            against_stock(folder, kit.Classifier, points, accelerator_config={"split_batches": True}),
            against_stock(folder, kit.KwargsClassifier, points, optim="sgd", dataloader_drop_last=True),
            against_stock(folder, kit.llama, sentences, optim="sgd", given={"data_collator": kit.pad}),
        ],
        "grown": [
            doubled(folder),
            doubled(folder, accelerator_config={"split_batches": True}),
            traded_tokens(folder),
            written(folder),
            counted_by_each_process(folder, 2),
            counted_by_each_process(folder, 6),
        ],
    }
    rank = kit.arguments(folder).process_index
    (folder / f"rank{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    gc.freeze()  # As conftest.py does for the tests.
    if kit.VERSION_4:  # It loads the optimizer onto "cpu:0", which torch does not know.
        torch.serialization.register_package(0, lambda _: None, lambda storage, _: storage)
    main(Path(sys.argv[1]))
    torch.distributed.destroy_process_group()
