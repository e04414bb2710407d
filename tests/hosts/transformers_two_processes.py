"""Run by each of two gloo processes: trains, and writes how far each run lies from the plain loop."""

import gc
import json
import sys
from pathlib import Path

from tests.hosts import transformers_kit as kit


def against_plain_loop(folder, build, data, epochs, loss=kit.classifier_loss, **changes):
    trainer = kit.make_trainer(folder, build(), data, **changes)
    trainer.train()
    expected, rows = kit.plain_loop(build(), epochs, trainer.plan, loss)
    losses = zip(kit.logged(trainer, "loss"), rows, strict=True)
    return {
        "weights": kit.distance(trainer.model, expected),
        "loss": max(abs(loss - row["loss"]) for loss, row in losses),
        "batches": [trainer.plan[0].batch_size, trainer.plan[-1].batch_size],
        "processes": trainer.args.world_size,
    }


def resumed(folder):
    whole = kit.make_trainer(folder, kit.Classifier(0.3), save_strategy="steps", save_steps=4)
    whole.train()
    whole.accelerator.wait_for_everyone()
    again = kit.make_trainer(folder, kit.Classifier(0.3))
    again.train(str(folder / "checkpoint-4"))
    return kit.distance(whole.model, again.model)


def main(folder):
    points, sentences = kit.points(103), kit.sentences(45)
    epochs = kit.shuffled(points, 2)
    results = {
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
            kit.token_loss,
            given={"data_collator": kit.pad},
            per_device_train_batch_size=1,
        ),
        "resumed": resumed(folder),
    }
    rank = kit.arguments(folder).process_index
    (folder / f"rank{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    gc.freeze()  # As conftest.py does for the tests.
    main(Path(sys.argv[1]))
    kit.torch.distributed.destroy_process_group()
