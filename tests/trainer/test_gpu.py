import signal

import pytest
import torch

import igo_timm
from igo_timm._errors import Interrupted
from igo_timm.trainer._loop import TrainingLoop
from igo_timm.trainer.experiments._grid import make_runs
from igo_timm.trainer.experiments._running import train_run
from tests.trainer.toys import QUICK, assert_same_weights, finish, start, train_net

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _reproducible_kernels():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("opt", ["igo_shb", "igo_qhm"])
def test_the_gpu_agrees_with_the_cpu(toy_images, tmp_path, opt):
    assert finish(start(train_net, toy_images, tmp_path / "cpu", opt=opt)) == [0]
    train_net(toy_images, tmp_path / "gpu", opt=opt, channels_last=True)
    assert_same_weights(tmp_path / "gpu", tmp_path / "cpu", 1e-6)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_learns(toy_images, tmp_path, precision):
    rows = train_net(toy_images, tmp_path, stateful=True, precision=precision).metrics
    assert rows[-1]["eval_top1"] > 90
    assert sum(row["skipped_updates"] for row in rows) < sum(row["updates"] for row in rows) / 2


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resuming_on_the_gpu(toy_images, tmp_path, precision):
    settings = {"stateful": True, "precision": precision}
    train_net(toy_images, tmp_path / "whole", **settings)
    with pytest.raises(Interrupted):
        train_net(toy_images, tmp_path / "parts", signal=(17, signal.SIGTERM), **settings)
    train_net(toy_images, tmp_path / "parts", resume="auto", **settings)
    assert_same_weights(tmp_path / "parts", tmp_path / "whole", 1e-5)


def test_an_epoch_never_waits_for_the_gpu(toy_images, tmp_path, monkeypatch):
    train_updates, watched = TrainingLoop._train_updates, []

    def watching(loop, epoch, *args):
        torch.cuda.set_sync_debug_mode("error" if epoch else "default")  # The first epoch builds tables.
        try:
            return train_updates(loop, epoch, *args)
        finally:
            watched.append(epoch)
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainingLoop, "_train_updates", watching)
    igo_timm.train("convnet_cifar", toy_images, output=tmp_path, clip_grad=1.0, **QUICK)
    assert watched == [0, 1, 2]


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_compiled_accumulation_equals_eager(toy_images, tmp_path, cuda_graphs):
    torch.compiler.reset()
    sizes = {"micro_batch_size": 4, "max_micro_batch_size": 16}
    train_net(toy_images, tmp_path / "eager", **sizes)
    train_net(toy_images, tmp_path / "compiled", compile=True, cuda_graphs=cuda_graphs, **sizes)
    assert_same_weights(tmp_path / "compiled", tmp_path / "eager", 1e-9)


def test_a_grids_run_gives_its_memory_back(toy_images, tmp_path):
    cell = {"group": "a", "label": "b", "epochs": 1, "img_size": 96}
    (run,) = make_runs(tmp_path, [cell], 1, {"model": "resnet18_cifar", "dataset": toy_images})
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    train_run(run)
    assert torch.cuda.memory_reserved() - before < (torch.cuda.max_memory_reserved() - before) / 4
