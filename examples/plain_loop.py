"""A plain PyTorch loop whose cosine schedule is traded for a growing batch.

It trains a small classifier on made-up points, and goes on from its checkpoint if it is started again.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from igo_timm import IGOLoader


def make_points(count: int) -> TensorDataset:
    """Make points in the plane, each labelled by whether it lies outside the unit circle."""
    points = torch.randn(count, 2)
    return TensorDataset(points, (points.norm(dim=1) > 1).long())


def train(epochs: int, checkpoint: Path) -> nn.Module:
    torch.manual_seed(0)
    dataset = make_points(1024)
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

    # The baseline: the run that you tuned.
    batches = DataLoader(dataset, batch_size=16, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))

    # The loader steps the scheduler from here on. For sizes of your own, add batch_schedule="0:16 4ep:64".
    loader = IGOLoader(batches, optimizer, epochs=epochs, schedule=scheduler, schedule_steps="update")
    print(f"{epochs * len(batches)} updates become {loader.total_updates}")

    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])

    for epoch in range(loader.epoch, epochs):
        total_loss = 0.0
        for update in loader:
            for (inputs, labels), weight in update:
                loss = nn.functional.cross_entropy(model(inputs), labels)
                (loss * weight).backward()
                total_loss += loss.item() * len(labels)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # The baseline's threshold stays right.
            optimizer.step()
            optimizer.zero_grad()

        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        # A crash while saving must spare the last checkpoint.
        unfinished = checkpoint.with_suffix(".partial")
        torch.save(state | {"loader": loader.state_dict()}, unfinished)
        unfinished.replace(checkpoint)
        print(f"epoch {epoch}: batch {update.stage.batch_size}, loss {total_loss / len(dataset):.4f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, default=Path("plain_loop.pt"))
    train(**vars(parser.parse_args()))
