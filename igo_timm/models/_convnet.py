"""A four-layer network that is small enough to train on a CPU. It is not from the paper."""

from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import nn

from igo_timm.models._base import StagedNet, build, cifar_cfg, conv3x3


class ConvNet(StagedNet):
    def __init__(self, in_chans: int = 3, **head: Any) -> None:
        stages: list[tuple[nn.Module, int, int]] = []
        for width, reduction, pooled in ((32, 2, True), (64, 4, True), (128, 8, True), (192, 8, False)):
            in_chs = stages[-1][1] if stages else in_chans
            # Max-pooling commutes with ReLU, and going first leaves ReLU a quarter of the work.
            pool = nn.MaxPool2d(2) if pooled else nn.Identity()
            stage = nn.Sequential(conv3x3(in_chs, width), nn.BatchNorm2d(width), pool, nn.ReLU(inplace=True))
            stages.append((stage, width, reduction))
        super().__init__(nn.Identity(), stages, in_chans=in_chans, **head)


default_cfgs = generate_default_cfgs({"convnet_cifar": cifar_cfg("stages.0.0", pool=4)})


@register_model
def convnet_cifar(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build(ConvNet, "convnet_cifar", pretrained, stages=4, **kwargs)
