import functools

import pytest
import torch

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
