"""Defines four-layer networks that are small enough to train on a CPU. They are not from the paper."""

from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import nn

from igo_timm.models._base import StagedNet, build, cifar_cfg, conv3x3


class ConvNet(StagedNet):
    """Four convolutions of the given widths, each with BatchNorm and ReLU. The first three also pool."""

    def __init__(
        self,
        widths: tuple[int, int, int, int],
        in_chans: int = 3,
        device: Any = None,
        dtype: Any = None,
        **head: Any,
    ) -> None:
        placement = {"device": device, "dtype": dtype}
        stages: list[tuple[nn.Module, int, int]] = []
        for width, reduction, pooled in zip(widths, (2, 4, 8, 8), (True, True, True, False), strict=True):
            in_chs = stages[-1][1] if stages else in_chans
            # Max-pooling commutes with ReLU, and going first leaves ReLU a quarter of the work.
            pool = nn.MaxPool2d(2) if pooled else nn.Identity()
            conv, norm = conv3x3(in_chs, width, **placement), nn.BatchNorm2d(width, **placement)
            stage = nn.Sequential(conv, norm, pool, nn.ReLU(inplace=True))
            stages.append((stage, width, reduction))
        super().__init__(nn.Identity(), stages, in_chans=in_chans, **placement, **head)


default_cfgs = generate_default_cfgs(
    {name: cifar_cfg("stages.0.0", pool=4) for name in ("convnet_cifar", "convnet_cifar_small")}
)


@register_model
def convnet_cifar(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create the four-layer network, which has 334,340 parameters at 100 classes."""
    return build(ConvNet, "convnet_cifar", pretrained, stages=4, widths=(32, 64, 128, 192), **kwargs)


@register_model
def convnet_cifar_small(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create a narrower four-layer network, which has 110,580 parameters at 100 classes."""
    return build(ConvNet, "convnet_cifar_small", pretrained, stages=4, widths=(16, 32, 64, 128), **kwargs)
