"""WRN-28-10 (Zagoruyko and Komodakis, 2016) as the paper trains it: pre-activation, without dropout."""

from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from igo_timm.models._base import StagedNet, build, cifar_cfg, conv3x3


def _norm_act(width: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True))


class PreActBlock(nn.Module):
    def __init__(self, in_chs: int, out_chs: int, stride: int = 1) -> None:
        super().__init__()
        self.preact = _norm_act(in_chs)
        self.residual = nn.Sequential(
            conv3x3(in_chs, out_chs, stride), _norm_act(out_chs), conv3x3(out_chs, out_chs)
        )
        self.projection = nn.Conv2d(in_chs, out_chs, 1, stride, bias=False) if in_chs != out_chs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.preact(x)
        if self.projection is not None:
            x = self.projection(activated)
        return x + self.residual(activated)


class WideResNet(StagedNet):
    def __init__(self, in_chans: int = 3, **head: Any) -> None:
        stages: list[tuple[nn.Module, int, int]] = []
        for in_chs, width, stride in ((16, 160, 1), (160, 320, 2), (320, 640, 2)):
            stage = nn.Sequential(
                PreActBlock(in_chs, width, stride), *(PreActBlock(width, width) for _ in range(3))
            )
            stages.append((stage, width, width // 160))
        stage.append(_norm_act(width))
        super().__init__(conv3x3(in_chans, 16), stages, in_chans=in_chans, **head)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)


default_cfgs = generate_default_cfgs({"wrn28_10": cifar_cfg("stem", pool=8)})


@register_model
def wrn28_10(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build(WideResNet, "wrn28_10", pretrained, stages=3, **kwargs)
