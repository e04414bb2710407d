"""Pre-train a small Llama on the bytes of a text file, with a batch that ramps up.

    python examples/pretrain_batch_ramp.py --text corpus.txt

The arguments describe the run at its full batch. The schedule starts at a quarter of that, and reaches it
after a fifth of the samples. The learning rate follows the samples, as in the run without a ramp.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from igo_timm import IGOConfig, IGOTrainer

SEQUENCE_LENGTH = 64


def main(arguments: Sequence[str] | None = None) -> IGOTrainer:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", required=True, type=Path)
    parser.add_argument("--output", default="runs/pretrain")
    parser.add_argument("--steps", type=int, default=200, help="The run's length, in full batches.")
    flags = parser.parse_args(arguments)

    tokens = torch.tensor(list(flags.text.read_bytes()))
    rows = [row for row in tokens.split(SEQUENCE_LENGTH) if len(row) == SEQUENCE_LENGTH]
    transformers.set_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model("llama", vocab_size=256, **shape)
    )
    args = transformers.TrainingArguments(
        flags.output,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        max_steps=flags.steps,
        learning_rate=2e-3,
        lr_scheduler_type="cosine",
        logging_steps=0.1,
        report_to="none",
    )
    trainer = IGOTrainer(
        model,
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        igo=IGOConfig(batch_schedule="0:0.25x 20%:..1x"),
    )
    trainer.print_plan()
    trainer.train()
    return trainer


if __name__ == "__main__":
    main()
