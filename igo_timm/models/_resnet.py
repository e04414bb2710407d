"""Defines the paper's ResNet18, with a 3×3 stem without pooling and PyTorch's default initialisation."""

from typing import Any

from timm.models import generate_default_cfgs, register_model
from timm.models.resnet import BasicBlock
from torch import nn

from igo_timm.models._base import StagedNet, build, cifar_cfg, conv3x3


class CifarResNet18(StagedNet):
    def __init__(self, in_chans: int = 3, device: Any = None, dtype: Any = None, **head: Any) -> None:
        placement = {"device": device, "dtype": dtype}
        stem = nn.Sequential(
            conv3x3(in_chans, 64, **placement), nn.BatchNorm2d(64, **placement), nn.ReLU(inplace=True)
        )
        stages: list[tuple[nn.Module, int, int]] = [
            (nn.Sequential(BasicBlock(64, 64, **placement), BasicBlock(64, 64, **placement)), 64, 1)
        ]
        for width in (128, 256, 512):
            shortcut = nn.Sequential(
                nn.Conv2d(width // 2, width, 1, 2, bias=False, **placement),
                nn.BatchNorm2d(width, **placement),
            )
            blocks = (
                BasicBlock(width // 2, width, stride=2, downsample=shortcut, **placement),
                BasicBlock(width, width, **placement),
            )
            stages.append((nn.Sequential(*blocks), width, width // 64))
        super().__init__(stem, stages, in_chans=in_chans, **placement, **head)


default_cfgs = generate_default_cfgs({"resnet18_cifar": cifar_cfg("stem.0", pool=4)})


@register_model
def resnet18_cifar(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create the paper's ResNet18 for 32×32 images."""
    return build(CifarResNet18, "resnet18_cifar", pretrained, stages=4, **kwargs)
