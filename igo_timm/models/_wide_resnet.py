"""Defines WRN-28-10 (Zagoruyko and Komodakis, 2016) as the paper has it: pre-activation, and no dropout."""

from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from igo_timm.models._base import StagedNet, build, cifar_cfg, conv3x3


def _norm_act(width: int, **placement: Any) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(width, **placement), nn.ReLU(inplace=True))


class PreActBlock(nn.Module):
    """A residual block in which BatchNorm and ReLU come before each convolution."""

    def __init__(self, in_chs: int, out_chs: int, stride: int = 1, **placement: Any) -> None:
        super().__init__()
        self.preact = _norm_act(in_chs, **placement)
        self.residual = nn.Sequential(
            conv3x3(in_chs, out_chs, stride, **placement),
            _norm_act(out_chs, **placement),
            conv3x3(out_chs, out_chs, **placement),
        )
        self.projection = (
            nn.Conv2d(in_chs, out_chs, 1, stride, bias=False, **placement) if in_chs != out_chs else None
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = self.preact(x)
        if self.projection is not None:
            x = self.projection(activated)
        return x + self.residual(activated)


class WideResNet(StagedNet):
    def __init__(self, in_chans: int = 3, device: Any = None, dtype: Any = None, **head: Any) -> None:
        placement = {"device": device, "dtype": dtype}
        stages: list[tuple[nn.Module, int, int]] = []
        for in_chs, width, stride in ((16, 160, 1), (160, 320, 2), (320, 640, 2)):
            stage = nn.Sequential(
                PreActBlock(in_chs, width, stride, **placement),
                *(PreActBlock(width, width, **placement) for _ in range(3)),
            )
            stages.append((stage, width, width // 160))
        stage.append(_norm_act(width, **placement))
        super().__init__(conv3x3(in_chans, 16, **placement), stages, in_chans=in_chans, **placement, **head)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)


default_cfgs = generate_default_cfgs({"wrn28_10": cifar_cfg("stem", pool=8)})


@register_model
def wrn28_10(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create the paper's WRN-28-10 for 32×32 images."""
    return build(WideResNet, "wrn28_10", pretrained, stages=3, **kwargs)
