import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from igo_timm.training._loop import Loop
from tests.training.toys import assert_same_weights, train_net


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


def test_no_update_reads_a_value_back_from_the_device(toy_images, tmp_path, monkeypatch):
    """On a GPU each of these operations would be a wait."""
    train_updates, operations = Loop._train_updates, set()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.add(operation.overloadpacket.__name__)
            return operation(*args, **(kwargs or {}))

    def watching(*args):
        with Watcher():
            return train_updates(*args)

    monkeypatch.setattr(Loop, "_train_updates", watching)
    train_net(toy_images, tmp_path, stateful=True, clip_grad=1.0, stop_grad_norm=1e-9)
    assert "convolution_backward" in operations
    assert operations.isdisjoint({"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal"})
