"""Implements timm's model interface for a network that is a stack of stages and a linear head."""

from typing import Any

import torch
from timm.layers import create_classifier
from timm.models import build_model_with_cfg, checkpoint_seq
from torch import Tensor, nn

from igo_timm._errors import IGOError


def cifar_cfg(first_conv: str, pool: int) -> dict[str, Any]:
    """Return a pretrained config with CIFAR-100's preprocessing and no weights."""
    return {
        "num_classes": 100,
        "input_size": (3, 32, 32),
        "pool_size": (pool, pool),
        "crop_pct": 1.0,
        "interpolation": "bilinear",
        "mean": (0.5071, 0.4865, 0.4409),
        "std": (0.2673, 0.2564, 0.2762),
        "first_conv": first_conv,
        "classifier": "fc",
        "license": "apache-2.0",
    }


def build(cls: type["StagedNet"], name: str, pretrained: bool, stages: int, **kwargs: Any) -> nn.Module:
    """Create a network through timm's builder, with one feature map for each of its `stages`."""
    features = {"flatten_sequential": True, "out_indices": tuple(range(stages))}
    return build_model_with_cfg(cls, name, pretrained, feature_cfg=features, **kwargs)


def conv3x3(in_chs: int, out_chs: int, stride: int = 1, **placement: Any) -> nn.Conv2d:
    """Create a padded 3×3 convolution without bias. `placement` is its device and dtype."""
    return nn.Conv2d(in_chs, out_chs, 3, stride, padding=1, bias=False, **placement)


class StagedNet(nn.Module):
    """A stem, a stack of stages and a linear head, with the methods that timm expects of a model.

    Args:
        stem: The layers before the first stage.
        stages: Each stage, with its output's channels and the factor by which it is smaller than the image.
    """

    def __init__(
        self,
        stem: nn.Module,
        stages: list[tuple[nn.Module, int, int]],
        *,
        in_chans: int,
        num_classes: int = 100,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if drop_path_rate:
            raise IGOError("the CIFAR networks have no stochastic depth; leave drop_path_rate out")
        self.in_chans = in_chans
        self.stem = stem
        self.stages = nn.Sequential(*(stage for stage, _, _ in stages))
        self.feature_info = [
            {"num_chs": width, "reduction": reduction, "module": f"stages.{index}"}
            for index, (_, width, reduction) in enumerate(stages)
        ]
        self.num_features = self.head_hidden_size = stages[-1][1]
        self.num_classes = num_classes
        self.drop_rate = drop_rate
        self.grad_checkpointing = False
        self.global_pool, self.fc = create_classifier(
            self.num_features, num_classes, global_pool, device=device, dtype=dtype
        )

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"stem": r"^stem", "blocks": r"^stages\.(\d+)"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def get_classifier(self) -> nn.Module:
        return self.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        weight = next(self.parameters())
        pool_type = self.global_pool.pool_type if global_pool is None else global_pool
        self.num_classes = num_classes
        self.global_pool, self.fc = create_classifier(
            self.num_features, num_classes, pool_type, device=weight.device, dtype=weight.dtype
        )
        self.global_pool.train(self.training)
        self.fc.train(self.training)

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        if self.grad_checkpointing and not torch.jit.is_scripting():
            return checkpoint_seq(self.stages, x)
        return self.stages(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.global_pool(x)
        if self.drop_rate:
            x = nn.functional.dropout(x, self.drop_rate, self.training)
        return x if pre_logits else self.fc(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))
