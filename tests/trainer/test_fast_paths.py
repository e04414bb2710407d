import functools
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import igo_timm
from igo_timm.trainer._model import Numerics
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._step import CompiledLoss
from tests.trainer.toys import QUICK, Net, assert_same_weights, train_net


@pytest.mark.parametrize(("stages", "batch_multiple"), [(3, 1), (24, 1), (24, 4)])
def test_compilations_do_not_depend_on_the_stages(toy_images, tmp_path, monkeypatch, stages, batch_multiple):
    graphs = []

    def counting_backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counting_backend))
    settings = {
        "stages": stages,
        "batch_multiple": batch_multiple,
        "batch_size": 8,
        "method": "momentum_batch",
    }
    train_net(toy_images, tmp_path / "compiled", stateful=True, compile=True, **settings)
    train_net(toy_images, tmp_path / "eager", stateful=True, **settings)
    assert len(graphs) == 2
    assert_same_weights(tmp_path / "compiled", tmp_path / "eager")


def test_cuda_graphs_take_only_whole_or_grown_micro_batches(monkeypatch):
    modes = {}

    def compile(function, mode=None, **_):
        return lambda images, labels: modes.update({len(labels): mode})

    monkeypatch.setattr(torch, "compile", compile)
    loss = CompiledLoss(lambda images, labels: None, 256, cuda_graphs=True)
    for size in (256, 256, 128, 336, 384, 464, 512, 1024, 2048):  # The first pass is eager.
        loss(torch.zeros(size), torch.zeros(size))
    assert [size for size, mode in modes.items() if mode == "reduce-overhead"] == [256, 384, 512, 1024, 2048]
    assert [size for size, mode in modes.items() if mode is None] == [128, 336, 464]


class Enough(Exception):
    pass


class DeviceWatcher(TorchDispatchMode):
    """Notes what a GPU would refuse, and from the first step on, what would make the CPU wait for it."""

    def __init__(self):
        super().__init__()
        self.steps, self.fault, self.operations = 0, None, set()

    def count_step(self, *_):
        self.steps += 1
        if self.steps == 6:  # The epoch's end reads the losses, which `meta` does not hold.
            raise Enough

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors if tensor.ndim or tensor.is_meta}
        copies = name in ("_to_copy", "copy_")
        if copies and kwargs.get("device"):
            devices.add(kwargs["device"].type)
        reads = name in ("_local_scalar_dense", "is_nonzero", "nonzero", "equal") and "meta" in devices
        if reads or (len(devices) > 1 and (self.steps or not copies)):
            self.fault = f"{'wait' if reads or copies else 'mixed devices'} in {name}"
            raise Enough
        self.operations |= {name} if devices == {"meta"} and self.steps else set()
        return operation(*args, **kwargs)


@pytest.fixture
def on_meta(toy_images, tmp_path, monkeypatch):
    """The first updates of a run on `meta`, which takes every branch for a device that is not the CPU."""
    module = SimpleNamespace(manual_seed=lambda seed: None, is_available=lambda: False)
    monkeypatch.setattr(Processes, "_choose_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr("igo_timm.trainer._run._try_export", lambda run: None)  # It reads the weights.
    monkeypatch.setattr(Numerics, "autocast", lambda _: nullcontext())
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: nullcontext())

    def run(model, **settings):
        watcher = DeviceWatcher()
        with register_optimizer_step_post_hook(watcher.count_step), watcher, pytest.raises(Enough):
            igo_timm.train(model, toy_images, output=tmp_path, **QUICK | {"batch_size": 8} | settings)
        return watcher

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {"few_shapes": "auto", "stages": 12, "clip_grad": 1.0},
        {"opt": "igo_nshb", "method": "momentum", "stop_grad_norm": 0.5, "mixup": 0.8, "model_ema": True},
        {"opt": "adamw", "lr": 1e-3, "method": "trade", "micro_batch_size": 4},
    ],
    ids=["plan", "regularised", "trade"],
)
def test_a_devices_updates_never_involve_the_host(on_meta, settings):
    watcher = on_meta("convnet_cifar_small", **settings)
    assert (watcher.fault, watcher.steps) == (None, 6)
    assert "convolution_backward" in watcher.operations


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda images: torch.cat([images, torch.zeros(0, *images.shape[1:])]), "mixed devices in cat"),
        (lambda images: images + torch.zeros(8).to(images.device), "wait in _to_copy"),
        (lambda images: images * images.max().item(), "wait in _local_scalar_dense"),
    ],
)
def test_the_watcher_finds_each_kind_of_fault(on_meta, fault, found):
    assert on_meta(Net(stateful=True, fault=lambda _, images: fault(images))).fault == found


def test_a_device_tries_the_grown_micro_batch_before_the_first_update(on_meta):
    def holds_16(_, images):
        if len(images) > 16:
            raise torch.OutOfMemoryError
        return images

    net = Net(stateful=True, fault=holds_16)
    growing = {"stages": 3, "batch_shape": [1, 2, 4]}
    with pytest.raises(igo_timm.IGOError, match=r"would grow to 32, .* --max-micro-batch-size 16"):
        on_meta(net, max_micro_batch_size=64, **growing)
    assert on_meta(net, max_micro_batch_size=16, **growing).steps == 6
    assert on_meta(net, max_micro_batch_size=64, method="constant").steps == 6
