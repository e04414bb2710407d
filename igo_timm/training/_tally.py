"""What an epoch notes about its updates. It stays on the device until a save, so no step waits for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from igo_timm.training._errors import Diverged
from igo_timm.training._step import Outcome


class Tally:
    def __init__(self, sizes: Sequence[int], updates_before: int, device: torch.device) -> None:
        self.done = 0
        self.skipped = 0
        self.seconds = 0.0
        self._sizes, self._updates_before = np.array(sizes), updates_before
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        self._losses, self._grad_norms = torch.zeros((2, len(sizes)), dtype=dtype, device=device)

    def add(self, outcome: Outcome) -> None:
        self._losses[self.done] = outcome.loss
        if outcome.grad_norm is not None:
            self._grad_norms[self.done] = outcome.grad_norm
        self.skipped += outcome.skipped
        self.done += 1

    def check_finite(self) -> None:
        faults = self._losses.isfinite().logical_not().nonzero()
        if len(faults):
            raise Diverged(
                f"the loss is not finite at update {self._updates_before + int(faults[0]) + 1}; "
                f"nothing after it was saved. Try a lower --lr, --warmup-epochs or --clip-grad"
            )

    def summary(self) -> dict[str, Any]:
        loss = np.average(self._losses.cpu().numpy(), weights=self._sizes)
        return {
            "updates": self.done,
            "samples": int(self._sizes.sum()),
            "skipped_updates": self.skipped,
            "train_loss": float(loss),
        }

    def gradient_summary(
        self, history: Sequence[Mapping[str, Any]], threshold: float, tested: bool
    ) -> dict[str, Any]:
        """The running mean of the gradient norm from the run's first update, and where it met `threshold`."""
        norms = self._grad_norms.cpu().double().numpy()
        counted = np.flatnonzero(np.isfinite(norms))  # fp16 skips the updates that overflow.
        if not len(counted):
            return {}
        earlier = [row for row in history if "batch_grad_norm" in row]
        counts = [row["updates"] - row["skipped_updates"] for row in earlier]
        total = sum(count * row["batch_grad_norm"] for count, row in zip(counts, earlier, strict=True))
        running = (total + norms[counted].cumsum()) / (sum(counts) + 1 + np.arange(len(counted)))
        summary: dict[str, Any] = {
            "batch_grad_norm": float(norms[counted].mean()),
            "batch_grad_norm_max": float(norms[counted].max()),
            "running_grad_norm": float(running[-1]),
        }
        if tested and (running <= threshold).any():
            summary["updates_to_threshold"] = self._updates_before + int(counted[running <= threshold][0]) + 1
        return summary

    def state_dict(self) -> dict[str, Any]:
        counters = {"done": self.done, "skipped": self.skipped, "seconds": self.seconds}
        return counters | {"losses": self._losses, "grad_norms": self._grad_norms}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.done, self.skipped, self.seconds = state["done"], state["skipped"], state["seconds"]
        self._losses.copy_(state["losses"])
        self._grad_norms.copy_(state["grad_norms"])
