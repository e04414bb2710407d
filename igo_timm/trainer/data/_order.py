"""The training loop's name for `igo_timm._order.epoch_order`."""

from igo_timm._order import epoch_order as epoch_order
