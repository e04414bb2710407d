import json

import pytest
import torch

import igo_timm
from igo_timm import IGOError
from igo_timm._errors import Diverged
from igo_timm.trainer._checkpoint import load_checkpoint
from igo_timm.trainer._folder import read_metrics
from tests.trainer.toys import QUICK, Net, assert_same_weights, train_net

ONE_PASS_PER_UPDATE = QUICK | {"opt": "shb", "micro_batch_size": 20}  # And 11 updates an epoch.


def diverge_at_update_15(toy_images, folder, every):
    """Return the error of a run whose loss stops being finite in its second epoch."""
    net = Net(fault=lambda call, images: images * torch.nan if call == 15 else images)
    with pytest.raises(Diverged) as raised:
        igo_timm.train(net, toy_images, output=folder, checkpoint_updates=every, **ONE_PASS_PER_UPDATE)
    return str(raised.value)


@pytest.mark.parametrize("every", [None, 2])
def test_a_non_finite_loss_names_its_update(toy_images, tmp_path, every):
    assert "at update 15;" in diverge_at_update_15(toy_images, tmp_path, every)


@pytest.mark.parametrize(("every", "saved"), [(None, 11), (2, 14)])
def test_a_non_finite_loss_replaces_nothing_that_was_saved(toy_images, tmp_path, every, saved):
    diverge_at_update_15(toy_images, tmp_path, every)
    assert int(max((tmp_path / "checkpoints").glob("*.json")).stem) == saved
    assert all(tensor.isfinite().all() for tensor in load_checkpoint(tmp_path)["model"].values())
    assert len(read_metrics(tmp_path)) == 1


def overflowing_at(update, **kwargs):
    net = Net(fault=lambda call, images: images, **kwargs)
    net.layers[0].bias.register_hook(lambda grad: grad * torch.inf if net.calls == update else grad)
    return net


def test_weights_spoilt_by_an_epochs_last_step_are_not_saved(toy_images, tmp_path):
    with pytest.raises(Diverged, match="weights are not finite after update 22"):
        igo_timm.train(overflowing_at(22), toy_images, output=tmp_path, **ONE_PASS_PER_UPDATE)
    assert len(load_checkpoint(tmp_path)["history"]) == 1


def test_fp16_counts_the_updates_that_it_skips(toy_images, tmp_path):
    def skipped(update):
        net, folder = overflowing_at(update, stateful=True), tmp_path / str(update)
        result = igo_timm.train(net, toy_images, output=folder, precision="fp16", **ONE_PASS_PER_UPDATE)
        assert result.metrics[-1]["eval_top1"] > 90
        return [row["skipped_updates"] for row in result.metrics]

    first, second, third = skipped(None)
    assert skipped(33) == [first, second, third + 1]


def needing_all_memory_above(size):
    def fault(call, images):
        if len(images) > size:
            torch.empty(2**60, dtype=torch.uint8)
        return images

    return Net(stateful=True, fault=fault)


def test_running_out_of_memory_names_the_flag(toy_images, tmp_path):
    with pytest.raises(IGOError, match="--micro-batch-size"):
        igo_timm.train(needing_all_memory_above(4), toy_images, output=tmp_path / "full", **QUICK)


def test_auto_finds_a_micro_batch_that_fits(toy_images, tmp_path):
    igo_timm.train(
        needing_all_memory_above(4), toy_images, output=tmp_path / "auto", micro_batch_size="auto", **QUICK
    )
    assert json.loads((tmp_path / "auto" / "config.json").read_text())["micro_batch_size"] == 3
    train_net(toy_images, tmp_path / "typed", stateful=True, micro_batch_size=3)
    assert_same_weights(tmp_path / "auto", tmp_path / "typed")
