"""timm's optimizer and scheduler factories, as a user's own script calls them."""

import inspect

import pytest
import timm
import timm.scheduler
import torch
from timm.optim import create_optimizer_v2, get_optimizer_class, list_optimizers
from timm.optim._optim_factory import OptimizerRegistry, default_registry
from timm.scheduler import create_scheduler_v2

from igo_timm import QHM, SHB, IGOError, IGOLoader, IGOScheduler, make_plan

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*opt_einsum")
CLASSES = {"shb": SHB, "qhm": QHM, "nshb": QHM}
NAMES = [*CLASSES, *(f"igo_{name}" for name in CLASSES)]
TIMM_SCHEDULES = ["cosine", "tanh", "step", "multistep", "poly", "wsd", "rsqrt", "constant"]


def create(opt, lr=0.1, **kwargs):
    return create_optimizer_v2(torch.nn.Linear(2, 2), opt, lr=lr, **kwargs)


def rates(optimizer, scheduler, epochs=10):
    seen = []
    for epoch in range(epochs):
        seen.append([group["lr"] for group in optimizer.param_groups])
        scheduler.step(epoch + 1, 1.0)
    return seen


@pytest.mark.parametrize("prefix", ["", "lookahead_"])
@pytest.mark.parametrize("name", NAMES)
def test_each_name_builds_its_optimizer_with_the_users_momentum(name, prefix):
    optimizer = create(prefix + name, momentum=0.5, eps=1e-8, betas=(0.9, 0.99))
    inner = optimizer._base_optimizer if prefix else optimizer
    rule = name.removeprefix("igo_")
    assert name in list_optimizers()
    assert type(inner) is CLASSES[rule]
    assert inner.defaults["momentum"] == 0.5
    assert inner.defaults.get("nu") == {"shb": None, "qhm": 0.7, "nshb": 1}[rule]


@pytest.mark.parametrize("name", NAMES)
def test_the_factory_can_read_each_names_options(name):
    assert "momentum" in inspect.signature(get_optimizer_class(name, bind_defaults=False).__init__).parameters


@pytest.mark.parametrize("name", CLASSES)
def test_a_tensor_as_the_rate_is_read_at_each_step(name):
    def weight_after(lr):
        weight = torch.nn.Parameter(torch.zeros(2))
        optimizer = create_optimizer_v2([weight], name, lr=lr)
        for _ in range(2):
            weight.grad = torch.ones(2)
            optimizer.step()
            optimizer.param_groups[0]["lr"] /= 2
        return weight.tolist()

    assert weight_after(torch.tensor(0.5)) == weight_after(0.5)


@pytest.mark.parametrize("name", ["igo_", "igo", "adamw_igo", "igo_lookahead_shb", "igo_igo_adam"])
def test_igo_anywhere_but_before_a_name_is_an_error(name):
    with pytest.raises(IGOError, match="igo_shb, igo_qhm, igo_nshb"):
        create(name)


TRADED_NAMES = ["igo_adamw", "lookahead_igo_sgd", "IGO_LAMB", "igo_nadamw"]


@pytest.mark.parametrize("name", TRADED_NAMES)
def test_igo_before_any_name_builds_that_optimizer(name):
    optimizer, stock = create(name, max_batch_size=64), create(name.lower().replace("igo_", ""))
    assert (type(optimizer), optimizer.defaults) == (type(stock), stock.defaults)


@pytest.mark.parametrize("name", TRADED_NAMES)
def test_a_traded_name_does_not_step_untraded(name):
    optimizer = create(name, max_batch_size=64)
    with pytest.raises(IGOError, match="stepping on its own"):
        optimizer.step()


def test_outside_the_script_a_traded_name_steps_only_once_a_loader_has_its_scheduler():
    optimizer = create("igo_adamw")
    scheduler, epochs = create_scheduler_v2(optimizer, "cosine", 10)
    with pytest.raises(IGOError, match="IGOLoader"):
        optimizer.step()
    data = torch.utils.data.DataLoader(range(640), batch_size=8)
    loader = IGOLoader(data, optimizer, epochs=epochs, schedule=scheduler)
    assert (loader.plan[0].batch_size, loader.plan[-1].batch_size) == (8, 32)
    optimizer.step()


def test_a_method_puts_any_igo_name_under_the_papers_plan():
    scheduler, _ = create_scheduler_v2(create("igo_adamw", method="lr"), "igo", 10)
    assert scheduler.plan == make_plan(optimizer="adamw", method="lr", epochs=10)


@pytest.mark.parametrize(
    ("opt", "kwargs", "message"),
    [
        ("lookahead_igo_admaw", {}, "did you mean lookahead_igo_adamw"),
        ("igo_adamw", {"max_batchsize": 64}, "did you mean max_batch_size"),
        ("igo_adamw", {"power": 0.5}, "a setting of the paper's methods"),
        ("igo_shb", {"metod": "lr"}, "did you mean method"),
        ("igo_shb", {"method": "fast"}, "method must be one of"),
        ("igo_shb", {"nu": 0.5}, "settings of qhm"),
        ("nshb", {"nu": 0.5}, "settings of qhm"),
        ("igo_shb", {"momentum": 1.0}, "momentum must be"),
    ],
)
def test_bad_settings_fail_at_creation(opt, kwargs, message):
    with pytest.raises(IGOError, match=message):
        create(opt, **kwargs)


@pytest.mark.parametrize("sched", ["igo", "shb", "igo_shb"])
@pytest.mark.parametrize("opt", ["igo_shb", "shb", "momentum", "lookahead_igo_shb"])
def test_plan_settings_pass_as_optimizer_keywords(opt, sched):
    optimizer = create(opt, method="momentum_batch")
    scheduler, epochs = create_scheduler_v2(optimizer, sched, 200)
    scheduler.step(100)
    group = optimizer.param_groups[0]
    assert (type(scheduler), epochs) == (IGOScheduler, 200)
    assert (group["lr"], round(group["momentum"], 6), scheduler.batch_size) == (0.1, 0.827392, 430)


@pytest.mark.parametrize(
    ("opt", "sched"), [("shb", "qhm"), ("igo_qhm", "igo_shb"), ("adamw", "nshb"), ("sgd", "shb")]
)
def test_a_scheduler_that_contradicts_the_optimizer_is_an_error(opt, sched):
    with pytest.raises(IGOError, match="contradicts"):
        create_scheduler_v2(create(opt), sched)


@pytest.mark.parametrize("opt", ["adamw", "igo_shb"])
def test_an_unknown_igo_scheduler_is_an_error(opt):
    with pytest.raises(ValueError, match="igo_adamw"):
        create_scheduler_v2(create(opt), "igo_adamw")


@pytest.fixture(scope="module")
def layered_groups():
    """The groups of an optimizer with layer decay, in epoch 2 of 10 and half-way through the warm-up."""
    model = timm.create_model("convnet_cifar")
    optimizer = create_optimizer_v2(
        model, "igo_shb", lr=0.1, weight_decay=5e-4, layer_decay=0.5, method="lr_momentum"
    )
    scheduler, _ = create_scheduler_v2(optimizer, "igo", 10, warmup_epochs=4, warmup_lr=0)
    scheduler.step(2)
    return optimizer.param_groups


def test_layer_decay_scales_lr_but_not_momentum(layered_groups):
    stage = make_plan(method="lr_momentum", epochs=10)[2]
    assert len({group["lr_scale"] for group in layered_groups}) > 2
    for group in layered_groups:
        assert group["lr"] == pytest.approx(stage.lr * group["lr_scale"] / 2)
        assert group["momentum"] == stage.momentum


def test_weight_decay_spares_vectors_under_layer_decay(layered_groups):
    for group in layered_groups:
        assert {group["weight_decay"]} == {5e-4 if param.ndim > 1 else 0 for param in group["params"]}


@pytest.mark.parametrize("sched", TIMM_SCHEDULES)
@pytest.mark.parametrize("opt", ["shb", "qhm", "momentum", "adamw"])
def test_timms_schedules_are_as_before_under_any_plain_optimizer(opt, sched):
    options = {
        "num_epochs": 10,
        "warmup_epochs": 2,
        "decay_epochs": 3,
        "decay_milestones": [4],
        "min_lr": 1e-4,
    }
    ours, stock = create(opt), create("momentum")
    stock_scheduler, _ = inspect.unwrap(create_scheduler_v2)(stock, sched, **options)
    assert rates(ours, create_scheduler_v2(ours, sched, **options)[0]) == rates(stock, stock_scheduler)


def test_every_other_optimizer_is_as_before():
    names = [name for name in list_optimizers(exclude_filters=["fused*", "bnb*"]) if name not in NAMES]
    assert len(names) > 40
    for name in [*names, "lookahead_adamw"]:
        stock = OptimizerRegistry.create_optimizer(default_registry, torch.nn.Linear(2, 2), name, lr=0.1)
        wrapped = create(name)
        assert (type(wrapped), wrapped.defaults) == (type(stock), stock.defaults)
        assert vars(wrapped).keys() == vars(stock).keys()


@pytest.mark.parametrize(
    "build",
    [
        lambda: create("igo_shb"),
        lambda: create("lookahead_igo_qhm"),
        lambda: get_optimizer_class("igo_nshb")(torch.nn.Linear(2, 2).parameters()),
    ],
)
def test_a_planned_optimizer_without_a_scheduler_warns_once(build):
    optimizer = build()
    with pytest.warns(UserWarning, match="create_scheduler_v2"):
        optimizer.step()
    optimizer.step()


@pytest.mark.parametrize("opt", ["igo_shb", "lookahead_igo_qhm", "adamw"])
def test_an_optimizer_with_a_plans_settings_does_not_step_without_a_scheduler(opt):
    with pytest.raises(IGOError, match="was given method, but is stepping without its plan"):
        create(opt, method="lr").step()


@pytest.mark.parametrize("sizes", [{"batch_size": 4, "num_samples": 40}, {"num_samples": 10}])
@pytest.mark.parametrize("call", [lambda _: None, lambda s: s.step(0), lambda s: s.step_update(5)])
def test_a_scheduler_that_never_moves_stops_the_run_in_its_second_epoch(sizes, call):
    optimizer = create("igo_shb", method="lr", **sizes)
    scheduler = IGOScheduler(optimizer, epochs=10)
    for _ in range(14):
        optimizer.step()
        call(scheduler)
    with pytest.raises(IGOError, match="15 steps while its scheduler stayed at epoch 0"):
        optimizer.step()


def test_a_scheduler_without_an_epochs_size_must_move_before_the_first_step():
    optimizer = create("igo_shb", method="lr")
    scheduler = IGOScheduler(optimizer, epochs=10)
    with pytest.raises(IGOError, match="nothing has moved its scheduler"):
        optimizer.step()
    scheduler.step(0)
    optimizer.step()


def test_a_scheduler_that_was_replaced_no_longer_watches_the_optimizer():
    optimizer = create("igo_shb", method="lr", batch_size=4, num_samples=40)
    IGOScheduler(optimizer, epochs=4)
    scheduler = IGOScheduler(optimizer, epochs=4, stages=2)
    for step in range(40):
        scheduler.step(step // 20 * 2)
        optimizer.step()
    assert optimizer.param_groups[0]["lr"] == scheduler.plan[1].lr


def test_a_growing_batch_that_nobody_reads_warns_once():
    optimizer = create("igo_shb")
    create_scheduler_v2(optimizer, "igo", 10)[0].step(5)
    with pytest.warns(UserWarning, match="nothing reads IGOScheduler.batch_size"):
        optimizer.step()
    optimizer.step()


def test_a_setting_that_optimizer_and_scheduler_disagree_on_is_refused():
    with pytest.raises(IGOError, match="method=momentum, and the scheduler method=lr"):
        IGOScheduler(create("igo_shb", method="momentum"), epochs=10, method="lr")
    assert IGOScheduler(create("igo_shb", method="lr"), epochs=10, method="lr", power=1).plan[5].lr == 0.05


def test_a_users_own_loop_that_reads_the_batch_runs_without_a_warning():
    optimizer = create("igo_shb", batch_size=32, num_samples=1000)
    scheduler, epochs = create_scheduler_v2(optimizer, "igo", 10)
    batches = []
    for epoch in range(epochs):
        batches.append(scheduler.batch_size)
        optimizer.step()
        scheduler.step(epoch + 1)
    assert batches == [stage.batch_size for stage in make_plan(epochs=10, batch_size=32, num_samples=1000)]


def test_save_for_hf_stores_the_models_own_preprocessing(tmp_path):
    from timm.models._hub import save_for_hf

    save_for_hf(timm.create_model("convnet_cifar"), tmp_path, safe_serialization=True)
    config = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).pretrained_cfg
    assert (tuple(config["input_size"]), config["crop_pct"]) == ((3, 32, 32), 1.0)
