import functools
import itertools
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import igo_timm
from igo_timm import IGOError
from igo_timm.cli._recipe import _constants
from igo_timm.plan._cutting import micro_batches, process_share
from igo_timm.trainer._folder import read_config
from igo_timm.trainer._passes import PassChooser, Passes, few_shapes_multiple, with_multiple
from igo_timm.trainer._schedule import scheduling_of
from igo_timm.trainer._settings import check_run
from igo_timm.trainer._trial import Trial
from tests.trainer.test_resume import assert_same_run, stop_early
from tests.trainer.toys import QUICK, Net, assert_same_weights, finish, start_ranks, train_net, weights

RECIPES = Path(__file__).parents[2] / "recipes"
GROWING = {"batch_size": 8, "stages": 3, "batch_shape": [1, 2.4, 6]}


def passes_on_cifar(settings, device, processes=1, fits=2**20):
    """The sizes of the first process's passes, on a device that holds `fits` samples."""
    run = check_run(**settings)
    multiple = few_shapes_multiple(run, 256, device, None)
    optimizer = scheduling_of(run).create_optimizer(nn.Linear(2, 2))
    run_schedule = scheduling_of(with_multiple(run, multiple)).create_driver(optimizer, 50_000).run_schedule
    trial = SimpleNamespace(largest_micro_batch=lambda size, _: min(size, fits))
    chooser = PassChooser(run.train, trial, SimpleNamespace(count=processes, largest=list), None)
    passes = chooser.passes(chooser.size(256), run_schedule.plan, multiple is not None)
    shares = (process_share(0, update.size, 0, processes) for update in run_schedule.timeline.updates())
    return [len(places) for share in shares for places in passes.cut(share)]


def recipe(name):
    settings = runpy.run_path(str(RECIPES / f"{name}.py"))["PAPER"]
    return settings | _constants(name, settings)


@functools.cache
def constant_passes(processes):
    return len(passes_on_cifar({"method": "constant"}, "cuda", processes))


@pytest.fixture(
    scope="module",
    params=list(itertools.product(["resnet18", "wrn28_10", "trade"], [(1, 2**20), (1, 512), (8, 2**20)])),
    ids=str,
)
def on_a_gpu(request):
    """The sizes of a run's passes, with its processes and the samples that its device holds."""
    run, (processes, fits) = request.param
    settings = {"method": "trade"} if run == "trade" else recipe(run)
    sizes = passes_on_cifar(settings, "cuda", processes, fits)
    return sizes, processes, fits


def test_a_gpus_passes_take_every_sample(on_a_gpu):
    sizes, processes, _ = on_a_gpu
    assert sum(sizes) == 200 * 50_000 // processes


def test_a_gpu_gets_few_shapes_that_fit(on_a_gpu):
    sizes, _, fits = on_a_gpu
    assert len(set(sizes)) < 10
    assert max(sizes) <= fits


def test_a_gpu_gets_no_more_passes_than_under_constant_settings(on_a_gpu):
    sizes, processes, _ = on_a_gpu
    assert len(sizes) <= constant_passes(processes) == 39_200


def test_a_recipes_passes_do_not_grow_on_a_cpu():
    sizes = passes_on_cifar(recipe("resnet18"), "cpu")
    assert (len(sizes), len(set(sizes))) == (53_778, 112)


def test_by_default_a_gpu_gets_the_passes_of_a_cpu():
    assert passes_on_cifar({}, "cuda") == passes_on_cifar(recipe("resnet18"), "cpu")


@pytest.mark.parametrize(("size", "limit"), [(1, 5), (5, 5), (5, 7), (5, 10), (6, 50)])
def test_passes_cover_a_share_once_within_the_limit(size, limit):
    for length in range(130):
        share = range(7, 7 + length)
        parts = Passes(size, limit).cut(share)
        assert [place for part in parts for place in part] == list(share)
        assert all(0 < len(part) <= limit for part in parts)
        assert len(parts) <= len(micro_batches(share, size))


@pytest.mark.parametrize("limit", [32, "auto"])
def test_a_grown_micro_batch_changes_only_the_passes(toy_images, tmp_path, limit):
    seen = []
    net = Net(fault=lambda call, images: (images.any() and seen.append(len(images)), images)[1])
    igo_timm.train(net, toy_images, output=tmp_path / "grown", max_micro_batch_size=limit, **QUICK | GROWING)
    train_net(toy_images, tmp_path / "plain", **GROWING)
    assert (seen[0], max(seen)) == (8, 32)
    assert_same_weights(tmp_path / "grown", tmp_path / "plain", 1e-12)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_growing_micro_batch_is_compiled_once_for_all_its_sizes(
    toy_images, tmp_path, monkeypatch, cuda_graphs
):
    graphs = []
    torch.compiler.reset()
    compile = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(torch, "compile", lambda function, mode=None, **options: compile(function, **options))
    # On a CPU, torch picks another convolution under 16 samples, and would compile for that too.
    settings = GROWING | {"stateful": True, "batch_size": 16, "max_micro_batch_size": 64}
    settings["batch_shape"] = [1, 2, 5]
    train_net(toy_images, tmp_path / "compiled", compile=True, cuda_graphs=cuda_graphs, **settings)
    train_net(toy_images, tmp_path / "eager", **settings)
    assert len(graphs) == 2 + cuda_graphs
    assert_same_weights(tmp_path / "compiled", tmp_path / "eager")


def pretend(patch, device, fits):
    choose = few_shapes_multiple
    patch.setattr(
        "igo_timm.trainer._run.few_shapes_multiple",
        lambda run, first, _, earlier: choose(run, first, device, earlier),
    )
    patch.setattr(Trial, "largest_micro_batch", lambda self, size, _: min(size, fits))


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_what_a_device_chose_holds_on_another(toy_images, tmp_path, monkeypatch, first, then):
    settings = GROWING | {"stateful": True, "few_shapes": "auto"}
    pretend(monkeypatch, first, fits=16)
    whole = train_net(toy_images, tmp_path / "whole", **settings)
    assert [stage.batch_size for stage in whole.plan] == [8, 20 if first == "cuda" else 19, 48]
    stop_early(toy_images, tmp_path / "parts", 5, **settings)
    if first == "cpu":  # As the first release wrote it.
        config = read_config(tmp_path / "parts")
        del config["few_shapes_multiple"], config["max_micro_batch_size"]
        for name in ("few_shapes", "max_micro_batch_size", "save_minutes"):
            del config["settings"][name]
        (tmp_path / "parts" / "config.json").write_text(json.dumps(config))
    pretend(monkeypatch, then, fits=64)
    other = {"few_shapes": "never" if first == "cuda" else "always"}
    with pytest.raises(IGOError, match="few_shapes was"):
        train_net(toy_images, tmp_path / "parts", resume="auto", **settings | other)
    train_net(toy_images, tmp_path / "parts", resume="auto", **settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_limit_that_no_longer_fits_shrinks_with_a_warning(toy_images, tmp_path, monkeypatch):
    settings = GROWING | {"max_micro_batch_size": "auto", "resume": "auto"}
    pretend(monkeypatch, "cpu", fits=32)
    stop_early(toy_images, tmp_path, 5, **settings)
    pretend(monkeypatch, "cpu", fits=16)
    with pytest.warns(UserWarning, match="of 32 does not fit here, so it goes on with 16"):
        train_net(toy_images, tmp_path, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_micro_batch_size": 0},
        {"max_micro_batch_size": "big"},
        {"max_micro_batch_size": 4, "micro_batch_size": 8},
        {"few_shapes": True},
        {"save_minutes": -1},
    ],
    ids=str,
)
def test_bad_values_are_refused(settings):
    with pytest.raises(IGOError, match=next(iter(settings))):
        check_run(**settings)


def test_two_processes_with_growing_passes_export_the_weights_of_one(toy_images, tmp_path):
    settings = GROWING | {"few_shapes": "always", "save_minutes": 60}
    assert finish(*start_ranks(2, train_net, toy_images, tmp_path / "two", **settings)) == [0, 0]
    train_net(toy_images, tmp_path / "one", batch_multiple=4, **GROWING)
    assert read_config(tmp_path / "two")["max_micro_batch_size"] == 32
    for name in ("model", "best"):
        ours, plain = (weights(tmp_path / run, name) for run in ("two", "one"))
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-12)


def test_a_finished_run_gives_the_module_back_ready_to_predict(toy_images, tmp_path):
    for _ in range(2):
        net = Net(stateful=True)
        igo_timm.train(net, toy_images, output=tmp_path, resume="auto", few_shapes="always", **QUICK)
        assert not net.training
