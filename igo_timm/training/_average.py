"""The moving average of the weights, whose horizon in samples does not move with the batch."""

import torch
from timm.utils import ModelEmaV3
from torch import nn

from igo_timm._errors import IGOError
from igo_timm.plan._course import Course
from igo_timm.plan._timeline import Update
from igo_timm.training._settings import TrainSettings


class WeightAverage:
    def __init__(self, model: nn.Module, settings: TrainSettings, course: Course) -> None:
        if any(parameter.element_size() < 4 for parameter in model.parameters()):
            raise IGOError("model_ema needs weights in fp32, where its small steps are not rounded away")
        self._model, self._course = model, course
        self._ema = ModelEmaV3(model, decay=settings.model_ema_decay, use_warmup=settings.model_ema_warmup)
        self.module: nn.Module = self._ema.module

    @torch.no_grad()
    def follow(self, update: Update) -> None:
        decay = self._ema.get_decay(self._course.baseline.count_before(update.end))
        self._ema.apply_update_(self._model, decay ** self._course.growth(update))
