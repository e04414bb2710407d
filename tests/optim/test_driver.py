"""The driver under the user's scheduler: the trade's batch sizes, and schedulers of every kind."""

import itertools
import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import timm.scheduler
import torch
from torch.optim import lr_scheduler

from igo_timm import SHB, IGOConfig, IGOError
from igo_timm.optim._driver import Driver, LoopDescription
from igo_timm.plan._resume_state import ResumeState
from igo_timm.plan._timeline import Limits, Timeline

pytestmark = pytest.mark.filterwarnings("ignore:The traded run has only", "ignore:Detected call of")
TRADE = IGOConfig(method="trade")


def weights(seed=0):
    return torch.nn.Parameter(torch.randn(4, 4, dtype=torch.float64, generator=torch.manual_seed(seed)))


def drive(optimizer, scheduler, config=TRADE, steps=40, batch=4, resume_state=None):
    baseline = Timeline.fixed(batch, batch * steps, batch * steps)
    return Driver(optimizer, config, LoopDescription(baseline, scheduler=scheduler), resume_state)


def run(driver, between=lambda update: None, stop=None):
    """Each update's first sample, and the rates that the groups hold at it."""
    seen = {}
    for update in driver.run_schedule.timeline.updates(stop=stop):
        between(update)
        driver.begin(update)
        seen[update.start] = [float(group["lr"]) for group in driver.optimizer.param_groups]
        for group in driver.optimizer.param_groups:
            group["params"][0].grad = group["params"][0].detach().sin()
        driver.optimizer.step()
        driver.end(update)
    return seen


def usual_loop(optimizer, scheduler, between=lambda step: None):
    rates = []
    for step in range(40):
        between(step)
        rates.append([float(group["lr"]) for group in optimizer.param_groups])
        for group in optimizer.param_groups:
            group["params"][0].grad = group["params"][0].detach().sin()
        optimizer.step()
        scheduler.step()
    return rates


class SetsTheRateItself(lr_scheduler.LRScheduler):
    def step(self, epoch=None, metrics=None):
        self.last_epoch += 1
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * 0.9**self.last_epoch


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class ReadsTheOptimizer(lr_scheduler.LRScheduler):
    def get_lr(self):
        assert isinstance(self.optimizer, torch.optim.Optimizer)
        return [group["lr"] * (1 - 1 / group["params"][0].numel()) for group in self.optimizer.param_groups]


SCHEDULES = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 40, eta_min=1e-4),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 20),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, [0.05, 0.02], total_steps=40),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=5), lr_scheduler.ExponentialLR(o, 0.9)], [5]
    ),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.StepLR(o, 7), lr_scheduler.ConstantLR(o)]
    ),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [9, 30]),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, [lambda step: 1 / (1 + step), lambda step: 0.9**step]),
    "own step": SetsTheRateItself,
    "wrapper": lambda o: Wrapper(lr_scheduler.ExponentialLR(o, 0.9)),
    "reads the optimizer": ReadsTheOptimizer,
}


def build(name, kind=torch.optim.AdamW):
    optimizer = kind(
        [{"params": [weights(0)]}, {"params": [weights(1)], "lr": 0.02}], lr=0.05, weight_decay=0.01
    )
    return optimizer, SCHEDULES[name](optimizer)


def weights_of(optimizer):
    return [group["params"][0] for group in optimizer.param_groups]


@pytest.fixture(
    scope="module",
    params=list(itertools.product(SCHEDULES, [torch.optim.AdamW, SHB])),
    ids=lambda pair: f"{pair[0]}-{pair[1].__name__}",
)
def usual_run(request):
    """The arguments of `build`, and the rates and the last weights of the usual loop."""
    optimizer, scheduler = build(*request.param)
    return request.param, usual_loop(optimizer, scheduler), weights_of(optimizer)


def test_the_groups_hold_the_usual_loops_rates(usual_run):
    arguments, rates, _ = usual_run
    grown = run(drive(*build(*arguments)))
    assert grown == {start: rates[start // 4] for start in grown}
    assert len(grown) < 40


def test_without_growth_a_trade_ends_at_the_usual_loops_weights(usual_run):
    arguments, _, usual_weights = usual_run
    same = drive(*build(*arguments), IGOConfig(method="trade", max_batch_size=4))
    run(same)
    torch.testing.assert_close(weights_of(same.optimizer), usual_weights, rtol=0, atol=0)


@pytest.mark.parametrize("loaded_first", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_resuming_is_exact_in_either_order_of_loading(name, loaded_first):
    whole, first = drive(*build(name)), drive(*build(name))
    rates, stop = (
        run(whole),
        whole.run_schedule.timeline.start_of(whole.run_schedule.timeline.total_updates - 4),
    )
    run(first, stop=stop)
    optimizer = torch.optim.AdamW([{"params": [each]} for each in weights_of(first.optimizer)], lr=0.05)
    optimizer.param_groups[1]["lr"] = 0.02
    if loaded_first:
        optimizer.load_state_dict(first.optimizer.state_dict())
    second = drive(
        optimizer, SCHEDULES[name](optimizer), resume_state=ResumeState.from_dict(first.state_dict(stop))
    )
    optimizer.load_state_dict(first.optimizer.state_dict())
    assert run(second) == {start: rates[start] for start in rates if start >= stop}
    torch.testing.assert_close(weights_of(optimizer), weights_of(whole.optimizer), rtol=0, atol=0)


def test_a_rate_that_the_user_changed_survives_a_resume():
    first = drive(*build("milestones"))
    run(first, lambda update: update.number == 2 and first.optimizer.param_groups[0].update(lr=0.01), stop=20)
    second = drive(*build("milestones"), resume_state=ResumeState.from_dict(first.state_dict(20)))
    assert run(second)[36] == pytest.approx([0.001, 0.002])


def test_a_group_added_in_mid_run_gets_what_the_usual_loop_gives_it():
    def add(optimizer):
        optimizer.add_param_group({"params": [weights(2)], "lr": optimizer.param_groups[0]["lr"] / 10})

    usual, ours = build("milestones"), drive(*build("milestones"))
    rates = usual_loop(*usual, lambda step: step == 5 and add(usual[0]))
    seen = run(ours, lambda update: update.number == 5 and add(ours.optimizer))
    assert seen == {start: rates[start // 4] for start in seen}


@pytest.mark.parametrize(("config", "scheduler"), [(IGOConfig(), None), (TRADE, lambda done: 1 - done)])
def test_under_our_schedulers_an_added_group_keeps_its_ratio_to_the_others(config, scheduler):
    optimizer = SHB([weights()])

    def add(update):
        if update.number == 20:
            optimizer.add_param_group({"params": [weights(2)], "lr": optimizer.param_groups[0]["lr"] / 10})

    later = list(run(drive(optimizer, scheduler, config), add).values())[20:]
    assert later[-1][0] < later[0][0] < 0.1
    assert [added for _, added in later] == pytest.approx([first / 10 for first, _ in later])


@pytest.fixture(scope="module", params=range(100))
def random_trade(request):
    seed = request.param
    random = np.random.default_rng(seed)
    batch, epochs = int(random.integers(1, 20)), int(random.integers(1, 6))
    epoch = int(random.integers(batch, 60 * batch))
    total = epochs * epoch - int(random.integers(0, epoch)) * (seed % 3 == 0)
    baseline, whole_epochs = Timeline.fixed(batch, epoch, total, joins=seed % 2 == 0), seed % 5 == 0
    rates = np.linspace(1, 0.01, baseline.total_updates + 1) ** 2 * random.uniform(
        0.6, 1, baseline.total_updates + 1
    )
    optimizer = (SHB if seed % 4 < 2 else torch.optim.AdamW)([weights()], lr=1.0)
    cap, multiple = batch * int(random.integers(1, 10)), int(random.choice([1, 3, batch]))
    loop = LoopDescription(
        baseline, Limits(multiple, None, whole_epochs), lr_scheduler.LambdaLR(optimizer, rates.__getitem__)
    )
    driver = Driver(optimizer, IGOConfig(method="trade", max_batch_size=cap), loop)

    # The baseline, sample by sample: its rate, and the part of an update that the sample is.
    own_rates, shares = np.array(
        [(rates[u.number], 1 / u.size) for u in baseline.updates() for _ in range(u.size)]
    ).T
    updates = list(driver.run_schedule.timeline.updates())
    return SimpleNamespace(driver=driver, updates=updates, loop=loop, cap=cap, rates=own_rates, shares=shares)


def test_a_trades_updates_cover_every_sample_once(random_trade):
    updates, total = random_trade.updates, random_trade.loop.baseline.total_samples
    assert [u.start for u in updates] + [total] == [0, *(u.end for u in updates)]


def test_the_batch_is_the_largest_at_which_no_rate_passes_the_peak(random_trade):
    updates, rates, limits = random_trade.updates, random_trade.rates, random_trade.loop.limits
    batch, epoch = random_trade.loop.baseline.first_batch, random_trade.loop.baseline.epoch_samples
    for update, following in zip(updates, [*updates[1:], updates[-1]], strict=True):
        allowed = min(random_trade.cap, epoch, batch * rates.max() / rates[update.start :].max() * (1 + 1e-9))
        assert batch <= update.batch_size <= min(allowed, following.batch_size)
        if not limits.whole_epochs:
            assert update.batch_size == max(batch, allowed // limits.multiple * limits.multiple)


def test_every_update_has_the_baselines_noise(random_trade):
    driver, baseline = random_trade.driver, random_trade.loop.baseline
    batch, power = baseline.first_batch, 1 if isinstance(driver.optimizer, SHB) else 0.5
    for update in random_trade.updates:
        driver.begin(update)
        size = update.size
        if update.end % baseline.epoch_samples == 0 or update.end == baseline.total_samples:
            # The baseline's tail is short too, at a full rate.
            size = min(update.batch_size, batch * random_trade.shares[update.start : update.end].sum())
        noise = random_trade.rates[update.start] / batch**power
        assert driver.rates_used()[0] / size**power == pytest.approx(noise)


def test_a_rate_that_fell_to_a_tenth_allows_ten_batches():
    optimizer = SHB([weights()], lr=0.3)
    config = IGOConfig(method="trade", max_batch_size=999, batch_multiple=4)
    assert drive(optimizer, lr_scheduler.StepLR(optimizer, 20), config).run_schedule.plan[-1].batch_size == 40


def test_timms_scheduler_keeps_layer_decay():
    optimizer = SHB([{"params": [weights()], "lr_scale": 0.5}, {"params": [weights()]}], lr=0.4)
    scheduler = timm.scheduler.StepLRScheduler(optimizer, 20, 0.25, t_in_epochs=False)
    seen = run(drive(optimizer, scheduler))
    assert (len(seen), seen[80]) == (25, pytest.approx([0.05, 0.1]))


def test_a_run_of_a_billion_steps_is_forecast_from_a_few():
    optimizer, asked = SHB([weights()]), []
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: asked.append(step) or 1 - step / 10**9)
    run_schedule = drive(optimizer, scheduler, steps=10**9, batch=1).run_schedule
    assert run_schedule.timeline.batches.starts == pytest.approx(
        [0, 10**9 / 2, 2 * 10**9 / 3, 3 * 10**9 / 4], rel=1e-4
    )
    assert len(asked) < 200_000
    assert len(run_schedule.forecast.steps) < 2000


def driven_with_a_tensor_rate():
    optimizer = torch.optim.AdamW([weights()], lr=(lr := torch.tensor(0.05)))
    return drive(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 40)), lr


def test_the_forecast_leaves_a_tensor_rate_alone():
    _, lr = driven_with_a_tensor_rate()
    assert float(lr) == pytest.approx(0.05)


def test_a_tensor_rate_is_filled_in_place():
    driver, lr = driven_with_a_tensor_rate()
    assert run(driver)[80] == pytest.approx([0.025])
    assert driver.optimizer.param_groups[0]["lr"] is lr


def holding_a_lock(optimizer):
    scheduler = lr_scheduler.StepLR(optimizer, 20)
    scheduler.lock = threading.Lock()
    return scheduler


def with_a_memory(optimizer):
    calls = []
    return lr_scheduler.LambdaLR(optimizer, lambda _: calls.append(0) or 1 / len(calls))


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (lr_scheduler.ReduceLROnPlateau, "depend on how the run goes"),
        (lambda optimizer: Wrapper(lr_scheduler.ReduceLROnPlateau(optimizer)), "depend on how the run goes"),
        (holding_a_lock, "cannot be copied"),
        (with_a_memory, "asked twice"),
    ],
)
def test_what_cannot_be_foreseen_is_refused_but_serves_a_written_schedule(scheduler, message):
    optimizer = SHB([weights()])
    with pytest.raises(IGOError, match=f"{message}.*write a batch_schedule"):
        drive(optimizer, scheduler(optimizer))
    assert (
        len(run(drive(optimizer, scheduler(optimizer), IGOConfig(batch_schedule="0:8", rescale=True)))) == 20
    )


def test_rescaling_a_written_schedule_also_works_under_the_baselines_batch():
    optimizer = torch.optim.AdamW([weights()], lr=0.1)
    driver = drive(optimizer, None, IGOConfig(batch_schedule="0:1 50%:16", rescale=True))
    rates = [
        driver.begin(update) or driver.rates_used()[0] for update in driver.run_schedule.timeline.updates()
    ]
    assert rates == pytest.approx([0.1 * math.sqrt(1 / 4)] * 80 + [0.2] * 5)


def resumed(first, stop, scheduler=lambda optimizer: None, lr=0.1, loaded_first=False, **settings):
    """A driver that goes on from `first` after `stop` samples."""
    optimizer = torch.optim.AdamW(weights_of(first.optimizer), lr=lr)
    if loaded_first:
        optimizer.load_state_dict(first.optimizer.state_dict())
    second = drive(
        optimizer,
        scheduler(optimizer),
        resume_state=ResumeState.from_dict(first.state_dict(stop)),
        **settings,
    )
    optimizer.load_state_dict(first.optimizer.state_dict())
    return second


def test_a_rescaled_written_schedule_keeps_its_steps_on_half_the_machines():
    config = IGOConfig(batch_schedule="0:4 40:16", rescale=True)
    whole, first = (drive(torch.optim.AdamW([weights()], lr=0.1), None, config) for _ in range(2))
    run(whole), run(first, stop=72)
    run(second := resumed(first, 72, config=config, batch=2, steps=80), stop=104)
    run(third := resumed(second, 104, config=config, batch=2, steps=80))
    torch.testing.assert_close(weights_of(third.optimizer), weights_of(whole.optimizer), rtol=0, atol=1e-12)


@pytest.mark.parametrize(("rescaled_first", "later"), [(True, 16), (True, 4), (False, 16)])
def test_adams_squares_fit_the_noise_as_soon_as_rescaling_ends_or_begins(rescaled_first, later):
    optimizer = torch.optim.AdamW([weight := weights()], lr=0.1)
    first = drive(optimizer, None, IGOConfig(batch_schedule="0:16", rescale=rescaled_first))
    for update in first.run_schedule.timeline.updates(stop=80):
        first.begin(update)
        weight.grad = torch.full_like(weight, 16**-0.5)  # As noise, of variance 1 a sample.
        optimizer.step()
    second = resumed(first, 80, config=IGOConfig(batch_schedule={0: later}, rescale=not rescaled_first))
    second.begin(next(second.run_schedule.timeline.updates()))
    squares = second.optimizer.state[weight]["exp_avg_sq"] / (1 - 0.999**5)
    assert squares.mean().item() == pytest.approx(1 / later if rescaled_first else 1 / 4)


@pytest.mark.parametrize("scheduler", [lambda optimizer: None, lr_scheduler.ReduceLROnPlateau])
@pytest.mark.parametrize(("lr", "loaded_first", "expected"), [(0.3, False, 0.06), (0.1, True, 0.02)])
def test_a_new_rate_holds_where_no_scheduler_can_be_replayed(scheduler, lr, loaded_first, expected):
    optimizer, config = torch.optim.AdamW([weights()], lr=0.1), IGOConfig(batch_schedule="0:8")
    first = drive(optimizer, scheduler(optimizer), config)
    run(first, lambda update: optimizer.param_groups[0].update(lr=0.02), stop=40)
    assert run(resumed(first, 40, scheduler, lr, loaded_first, config=config))[48] == pytest.approx(
        [expected]
    )


def test_a_scheduler_with_other_settings_is_followed_from_the_resume_on(caplog):
    optimizer, config = torch.optim.AdamW([weights()], lr=0.1), IGOConfig(batch_schedule="0:8")
    run(first := drive(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 40), config), stop=80)
    seen = run(resumed(first, 80, lambda new: lr_scheduler.CosineAnnealingLR(new, 80), config=config))
    assert seen == {at: pytest.approx([0.1 * math.cos(math.pi * at / 640) ** 2]) for at in range(80, 160, 8)}
    assert "now CosineAnnealingLR(T_max=80, eta_min=0.0)" in caplog.text


def test_the_trades_cap_may_be_relative():
    optimizer = torch.optim.SGD([weights()], lr=0.1)
    driver = drive(optimizer, lambda done: 1 - done, IGOConfig(method="trade", max_batch_size="2.5x"))
    assert max(driver.run_schedule.timeline.batches.sizes) == 10


def test_the_driver_refuses_trainers_micro_batch_limit():
    config = IGOConfig(batch_schedule="0:1x", max_per_device_train_batch_size=8)
    with pytest.raises(IGOError, match="a setting of Transformers' Trainer only"):
        drive(torch.optim.SGD([weights()], lr=0.1), None, config)


@pytest.mark.parametrize(("rescale", "factor"), [(True, 0.5), (False, 1.0)])
def test_only_a_rescaled_step_lowers_the_clipping_threshold(rescale, factor):
    config = IGOConfig(batch_schedule="0:4x", rescale=rescale)
    driver = drive(torch.optim.SGD([weights()], lr=0.1), None, config)
    driver.begin(next(driver.run_schedule.timeline.updates()))
    assert driver.clip_factor() == factor


@pytest.mark.parametrize("kind", [torch.optim.AdamW, SHB])
@pytest.mark.parametrize("clip", [torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_])
def test_scaling_the_gradients_equals_lowering_the_threshold(kind, clip):
    def final_weights(scales_gradients):
        weight = weights()
        optimizer = kind([weight], lr=0.01, weight_decay=0.1)
        driver = drive(optimizer, None, IGOConfig(batch_schedule="0:1x 25%:3x", rescale=True))
        for update in driver.run_schedule.timeline.updates():
            driver.begin(update)
            weight.grad = weight.detach().sin()
            if scales_gradients:
                driver.scale_gradients_for_clipping()
            clip([weight], 0.5 if scales_gradients else 0.5 * driver.clip_factor())
            optimizer.step()
            driver.end(update)
        return weight

    torch.testing.assert_close(final_weights(True), final_weights(False), rtol=1e-6, atol=1e-6)


def warm_then_linear(done):
    return min(10 * done + 0.25, 1, 1.125 - done)


BOOSTED = IGOConfig(method="trade", batch_boost=2)


def test_a_boost_multiplies_the_batch_from_the_first_sample_under_the_same_cap():
    run_schedule = drive(torch.optim.SGD([weights()], lr=0.1), warm_then_linear, BOOSTED).run_schedule
    rates = [warm_then_linear(step / 40) for step in range(40)]
    for update in run_schedule.timeline.updates():
        assert update.batch_size == min(16, math.floor(4 * 2 / max(rates[update.start // 4 :]) + 1e-6))


@pytest.mark.parametrize(("kind", "power"), [(torch.optim.SGD, 1), (torch.optim.AdamW, 0.5)])
def test_a_boost_lifts_the_rate_over_the_baselines_peak(kind, power):
    driver = drive(kind([weights()], lr=0.1), lambda done: 1.0, BOOSTED)
    driver.begin(next(driver.run_schedule.timeline.updates()))
    assert driver.rates_used() == [pytest.approx(0.1 * 2**power)]


def test_a_boost_that_the_cap_holds_back_is_noted():
    config = IGOConfig(method="trade", batch_boost="8")
    notes = drive(torch.optim.SGD([weights()], lr=0.1), warm_then_linear, config).run_schedule.plan.notes
    assert any("asks for a first batch of 32" in note for note in notes)


def test_a_resumed_run_may_take_up_a_boost(caplog):
    first = drive(torch.optim.AdamW([weights()], lr=0.1), warm_then_linear)
    run(first, stop=8)
    stored = first.state_dict(8)
    del stored["settings"]["batch_boost"]  # As in a checkpoint from before the setting.
    second = drive(first.optimizer, warm_then_linear, BOOSTED, resume_state=ResumeState.from_dict(stored))
    run(second, stop=9)
    assert second.run_schedule.timeline.batches.entries[:2] == [(0, 4), (8, 8)]
    assert "batch_boost was 1.0, now 2" in caplog.text


@pytest.mark.parametrize("settings", [{}, {"method": "lr"}, {"batch_schedule": "0:8"}])
def test_a_boost_without_the_trade_is_refused(settings):
    with pytest.raises(IGOError, match="batch_boost needs method=trade"):
        drive(SHB([weights()], lr=0.1), None, IGOConfig(batch_boost=2, **settings))


class SeveralOptimizers(torch.optim.Optimizer):
    def __init__(self, *parts):
        self.parts, self.defaults, self.state = parts, {}, {}
        self.param_groups = [group for part in parts for group in part.param_groups]

    def step(self):
        for part in self.parts:
            part.step()


def test_each_optimizer_behind_a_wrapper_is_traded_as_it_would_be_alone():
    kinds = (torch.optim.AdamW, torch.optim.Muon)
    alone, wrapped = ([kind([weights()], lr=0.01) for kind in kinds] for _ in range(2))
    for optimizer in (*alone, SeveralOptimizers(*wrapped)):
        run(drive(optimizer, warm_then_linear, BOOSTED))
    for first, second in zip(alone, wrapped, strict=True):
        assert torch.equal(first.param_groups[0]["params"][0], second.param_groups[0]["params"][0])


@pytest.mark.parametrize("resumes", [False, True])
def test_a_skipped_step_holds_the_scheduler_back(resumes):
    def start(resume_state=None):
        optimizer = torch.optim.SGD([weights()], lr=1.0)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        return drive(optimizer, scheduler, IGOConfig(batch_schedule="0:1x"), resume_state=resume_state)

    driver, rates = start(), []
    for update in driver.run_schedule.timeline.updates(stop=20):
        if resumes and update.number == 3:
            driver = start(ResumeState.from_dict(driver.state_dict(update.start)))
        driver.begin(update)
        rates += driver.rates_used()
        driver.end(update, skipped=update.number == 1)
    assert rates == [1, 0.5, 0.5, 0.25, 0.125]
