"""A LightningModule whose cosine schedule is traded for a growing batch, on one device.

It trains a small classifier on made-up points. Each "batch" that Lightning hands to `training_step` is one
update of `IGOLoader`.
"""

import argparse
from typing import Any

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from igo_timm import IGOLoader


class Classifier(lightning.LightningModule):
    def __init__(self, dataset: TensorDataset, epochs: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

        # The baseline: the run that you tuned.
        batches = DataLoader(dataset, batch_size=16, shuffle=True)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, epochs * len(batches))

        # For sizes of your own, add batch_schedule="0:16 4ep:64".
        self.loader = IGOLoader(
            batches, self.optimizer, epochs=epochs, schedule=scheduler, schedule_steps="update"
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer  # Without the scheduler, which the loader steps.

    def train_dataloader(self) -> IGOLoader:
        return self.loader

    def training_step(self, update: Any) -> None:
        mean_loss = 0.0
        for batch, weight in update:
            inputs, labels = (tensor.to(self.device) for tensor in batch)
            loss = nn.functional.cross_entropy(self.model(inputs), labels) * weight
            self.manual_backward(loss)
            mean_loss += loss.item()

        optimizer: Any = self.optimizers()
        self.clip_gradients(optimizer, 1.0, "norm")  # The baseline's threshold stays right.
        optimizer.step()
        optimizer.zero_grad()
        self.log("loss", mean_loss, batch_size=update.size, on_step=False, on_epoch=True, prog_bar=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["igo"] = self.loader.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.loader.load_state_dict(checkpoint["igo"])


def train(epochs: int, output: str, resume: str | None = None, **options: Any) -> lightning.Trainer:
    """Train the classifier. `options` go to Lightning's trainer."""
    torch.manual_seed(0)
    points = torch.randn(1024, 2)
    module = Classifier(TensorDataset(points, (points.norm(dim=1) > 1).long()), epochs)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        devices=1,
        reload_dataloaders_every_n_epochs=1,  # The number of updates differs from epoch to epoch.
        default_root_dir=output,
        **options,
    )
    trainer.fit(module, ckpt_path=resume)
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", default="output/lightning")
    parser.add_argument("--resume", help="a checkpoint from an epoch's end")
    train(**vars(parser.parse_args()))
