"""Fine-tune a pretrained language model with TRL, in fewer updates by the trade.

    python examples/trl_sft_trade.py --model distilbert/distilgpt2 --text notes.txt

Each paragraph of the text file is one sample, and a tenth of them is held out. `--baseline` runs TRL's own
trainer, for comparison.
"""

import argparse
from collections.abc import Sequence

import datasets
import torch
from trl import SFTConfig, SFTTrainer

import igo_timm


def main(arguments: Sequence[str] | None = None) -> SFTTrainer:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True, help="A causal language model, by its name or its folder.")
    parser.add_argument("--text", required=True, help="A text file, with blank lines between its samples.")
    parser.add_argument("--output", default="runs/sft")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=128, help="In tokens.")
    parser.add_argument("--baseline", action="store_true", help="Keep the batch size constant.")
    flags = parser.parse_args(arguments)

    paragraphs = datasets.Dataset.from_text(flags.text, sample_by="paragraph")
    data = paragraphs.train_test_split(test_size=0.1, seed=0)
    args = SFTConfig(
        flags.output,
        per_device_train_batch_size=flags.batch_size,
        max_length=flags.max_length,
        learning_rate=5e-5,
        lr_scheduler_type="cosine",
        num_train_epochs=1,
        eval_strategy="epoch",
        save_strategy="no",
        bf16=torch.cuda.is_available(),
        report_to="none",
    )
    trainer = SFTTrainer(flags.model, args, train_dataset=data["train"], eval_dataset=data["test"])
    if not flags.baseline:
        igo_timm.attach(trainer, igo_timm.IGOConfig(method="trade"))
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
