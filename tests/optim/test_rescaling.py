"""The trade's rule: against a plain twin, and against the baseline run under every optimizer."""

import copy
import functools
import math
import warnings

import pytest
import timm.optim
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

from igo_timm import QHM, SHB, IGOConfig, IGOError
from igo_timm.optim._driver import Driver, LoopDescription
from igo_timm.optim._families import SLOW_STEPS, OptimizerFamily
from igo_timm.optim._rescaling import Rescaling, rescale_state
from igo_timm.plan._timeline import Timeline

GROWTHS = [1, 1, 2, 2, 3.5, 4, 0.5, 1, 4, 4]
LR, DECAY = 0.01, 0.1


def noise(seed, *shape, dtype=torch.float64):
    return torch.randn(*shape or (4, 4), dtype=dtype, generator=torch.Generator().manual_seed(seed))


def rescaling(optimizer, noise_model=None):
    return Rescaling.of(optimizer, OptimizerFamily(optimizer, noise_model))


def rescaled_run(build, growths=GROWTHS, step=lambda optimizer: optimizer.step()):
    x = torch.nn.Parameter(noise(0))
    optimizer = build([x])
    for number, growth in enumerate(growths):
        rescaling(optimizer).set(growth)
        x.grad = noise(number + 1)
        step(optimizer)
    return x.detach(), optimizer


def plain_adam(growths=GROWTHS, *, coupled=False, nesterov=False, sign=1, rate_power=0.5, full_share=0.5):
    x, mean, square = noise(0), 0, 0
    for t, k in enumerate(growths, 1):
        root, share = math.sqrt(k), max(0, full_share * (1 - 1 / k))
        g = root * (sign * noise(t) + coupled * DECAY * x)
        mean, square = 0.9 * mean + 0.1 * g, 0.99 * square + 0.01 * g**2
        debiased = mean / (1 - 0.9**t)
        direction = (1 - share) * debiased + share * g
        if nesterov:
            direction = (0.9 - share) * debiased + share * g + 0.1 * g / (1 - 0.9**t)
        x = x * (1 - (not coupled) * LR * k * DECAY) - LR * k**rate_power * direction / (
            (square / (1 - 0.99**t)).sqrt() + 1e-8
        )
    return x, mean


def plain_sgd(beta=0.9, gain=1.0, own_share=0.0):
    """Its buffer is `gain / (1 - beta)` times the mean."""
    x, mean = noise(0), 0
    for t, k in enumerate(GROWTHS, 1):
        g, share = noise(t) + DECAY * x, own_share + max(0, 0.15 * (1 - 1 / k))
        mean = beta * mean + (1 - beta) * g
        x = x - LR * k * gain / (1 - beta) * ((1 - share) * mean + share * g)
    return x


def assert_equal(ours, plain):
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-12)


ADAM = {"lr": LR, "betas": (0.9, 0.99), "weight_decay": DECAY}
KERNELS = [{"foreach": False}, {"foreach": True}, {"fused": True}]


class Renamed(torch.optim.AdamW):
    pass


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam, Renamed])
def test_adam_equals_its_twin(kind, maximize, kernel):
    x, optimizer = rescaled_run(functools.partial(kind, **ADAM, **kernel, maximize=maximize))
    plain, mean = plain_adam(coupled=kind is torch.optim.Adam, sign=-1 if maximize else 1)
    assert_equal(x, plain)
    assert_equal(next(iter(optimizer.state.values()))["exp_avg"], mean)


def test_adam_equals_its_twin_once_its_bias_has_died_away():
    growths = [1] * 350 + [3] * 20
    assert_equal(
        rescaled_run(functools.partial(torch.optim.AdamW, **ADAM), growths)[0], plain_adam(growths)[0]
    )


def test_timms_adamw_equals_its_twin():
    assert_equal(rescaled_run(functools.partial(timm.optim.AdamWLegacy, **ADAM))[0], plain_adam()[0])


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_parameter_that_misses_steps_keeps_its_own_bias_correction(kernel):
    steady, rare = torch.nn.Parameter(noise(0)), torch.nn.Parameter(noise(0))
    optimizer, rare_growths = torch.optim.AdamW([steady, rare], **ADAM, **kernel), []
    for number, growth in enumerate(GROWTHS):
        rescaling(optimizer).set(growth)
        steady.grad, rare.grad = noise(number + 1), None
        if number % 3:
            rare_growths.append(growth)
            rare.grad = noise(len(rare_growths))
        optimizer.step()
    assert_equal(steady.detach(), plain_adam()[0])
    assert_equal(rare.detach(), plain_adam(rare_growths)[0])


def test_a_fused_adam_that_is_set_back_counts_its_steps_from_there():
    build = functools.partial(torch.optim.AdamW, **ADAM, fused=True)
    (early, first), (_, optimizer) = rescaled_run(build, GROWTHS[:3]), rescaled_run(build)
    optimizer.load_state_dict(first.state_dict())
    (x,) = optimizer.param_groups[0]["params"]
    x.data, x.grad = early, noise(4)
    rescaling(optimizer).set(GROWTHS[3])
    optimizer.step()
    assert_equal(x.detach(), plain_adam(GROWTHS[:4])[0])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "aten":
            self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


def test_a_fused_adam_step_adds_only_one_pass():
    x = torch.nn.Parameter(noise(0).float())
    optimizer = torch.optim.AdamW([x], **ADAM, fused=True)
    hooks = Rescaling.of(optimizer, OptimizerFamily(optimizer, None), restores_gradients=False)
    steps = []
    for number, growth in enumerate([1, 1, 3, 3]):
        hooks.set(growth)
        x.grad = noise(number + 1).float()
        with Operations() as operations:
            optimizer.step()
        steps.append(operations.names)
    assert steps[2] == steps[3] == ["full", *steps[1], "_foreach_lerp_"]  # Nor does it read a number.
    torch.testing.assert_close(x.detach(), plain_adam([1, 1, 3, 3])[0].float(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
@pytest.mark.parametrize("with_a_younger_parameter", [False, True])
def test_adam_equals_its_twin_where_its_kernel_scales_the_gradient(kind, maximize, with_a_younger_parameter):
    x, younger = (torch.nn.Parameter(noise(0).float().repeat(9, 1)) for _ in range(2))
    optimizer = kind([x, younger], **ADAM, fused=True, maximize=maximize)
    for number, growth in enumerate(GROWTHS):
        rescaling(optimizer).set(growth)
        x.grad = noise(number + 1).float().repeat(9, 1)
        younger.grad = x.grad.clone() if number and with_a_younger_parameter else None
        optimizer.step()
    plain, mean = plain_adam(coupled=kind is torch.optim.Adam, sign=-1 if maximize else 1)
    torch.testing.assert_close(x.detach(), plain.float().repeat(9, 1), rtol=0, atol=1e-6)
    torch.testing.assert_close(optimizer.state[x]["exp_avg"], mean.float().repeat(9, 1), rtol=0, atol=1e-6)
    assert not hasattr(optimizer, "grad_scale")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_a_fused_step_on_cuda_equals_its_twin_without_waiting(kind):
    def step(optimizer):
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    x = torch.nn.Parameter(noise(0).float().cuda())
    optimizer = kind([x], **ADAM, fused=True)
    for number, growth in enumerate(GROWTHS):
        rescaling(optimizer).set(growth)
        x.grad = noise(number + 1).float().cuda()
        step(optimizer)
    plain, mean = plain_adam(coupled=kind is torch.optim.Adam)
    torch.testing.assert_close(x.detach().cpu(), plain.float(), rtol=0, atol=1e-5)
    torch.testing.assert_close(optimizer.state[x]["exp_avg"].cpu(), mean.float(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("kind", [timm.optim.Muon, torch.optim.Muon])
def test_muon_equals_its_twin(kind, nesterov):
    build = functools.partial(kind, lr=LR, weight_decay=DECAY, momentum=0.9, nesterov=nesterov)
    ours, optimizer = rescaled_run(build)

    x, mean = torch.nn.Parameter(noise(0)), 0
    orthogonalised_step = build([x], momentum=0, nesterov=False)
    for t, k in enumerate(GROWTHS, 1):
        g, share = math.sqrt(k) * noise(t), 0.1 * nesterov + max(0, 0.15 * (1 - 1 / k))
        mean = 0.9 * mean + 0.1 * g
        x.grad = (1 - share) * mean + share * g
        orthogonalised_step.param_groups[0] |= {"lr": LR * k**0.75, "weight_decay": DECAY * k**0.25}
        orthogonalised_step.step()
    assert_equal(ours, x.detach())
    assert_equal(next(iter(optimizer.state.values()))["momentum_buffer"], mean)


@pytest.mark.parametrize("nesterov", [False, True])
def test_muons_fallback_on_adamw_takes_muons_rule(nesterov):
    ours, _ = rescaled_run(
        lambda params: timm.optim.Muon(
            [{"params": params, "use_fallback": True}], **ADAM, eps=1e-8, nesterov=nesterov
        )
    )
    assert_equal(ours, plain_adam(nesterov=nesterov, rate_power=0.75, full_share=0.15)[0])


@pytest.mark.parametrize("algo", ["muon", "adamuon"])
def test_muons_rescaled_state_is_that_of_larger_gradients(algo):
    def state(gradient_factor, variance_ratio):
        matrix, vector = torch.nn.Parameter(noise(0)), torch.nn.Parameter(noise(0, 4))
        optimizer = timm.optim.Muon([matrix, vector], algo=algo, eps=1e-30)
        matrix.grad, vector.grad = gradient_factor * noise(1), gradient_factor * noise(1, 4)
        optimizer.step()
        rescale_state(optimizer, OptimizerFamily(optimizer, None), variance_ratio)
        return optimizer.state_dict()["state"]

    torch.testing.assert_close(state(1, 4), state(2, 1))


def test_torchao_compiles_its_step_once_for_all_batch_sizes():
    optim = pytest.importorskip("torchao.optim")
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        x = torch.nn.Parameter(noise(0).float())
        optimizer = optim.AdamW8bit([x], lr=LR, weight_decay=DECAY)
        for growth in (2, 3, 4):
            rescaling(optimizer).set(growth)
            x.grad = torch.zeros_like(x)
            optimizer.step()
    assert len(graphs) == 1
    shrunk = math.prod(1 - LR * DECAY * growth for growth in (2, 3, 4))
    torch.testing.assert_close(x.detach(), shrunk * noise(0).float())


def test_torchaos_quantized_state_is_rescaled():
    optim = pytest.importorskip("torchao.optim")
    x = torch.nn.Parameter(torch.zeros(64, 64))
    optimizer = optim.AdamW8bit([x])
    x.grad = noise(1, 64, 64).float()
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    state = optimizer.state[x]
    before = {name: state[name].dequantize() for name in ("exp_avg", "exp_avg_sq")}
    rescale_state(optimizer, OptimizerFamily(optimizer, None), 4)
    torch.testing.assert_close(state["exp_avg"].dequantize(), 2 * before["exp_avg"], rtol=0.02, atol=1e-3)
    torch.testing.assert_close(
        state["exp_avg_sq"].dequantize(), 4 * before["exp_avg_sq"], rtol=0.02, atol=1e-6
    )


def test_nadamw_adds_the_share_to_its_own():
    assert_equal(rescaled_run(functools.partial(timm.optim.NAdamW, **ADAM))[0], plain_adam(nesterov=True)[0])


@pytest.mark.parametrize(
    ("build", "twin"),
    [
        (SHB, {}),
        (functools.partial(SHB, foreach=True), {}),
        (QHM, {"beta": 0.63, "gain": 0.37}),
        (functools.partial(QHM, variant="ma_yarats"), {"gain": 0.1, "own_share": 0.3}),
        *((functools.partial(torch.optim.SGD, **kernel), {}) for kernel in KERNELS),
        *(
            (functools.partial(torch.optim.SGD, nesterov=True, **kernel), {"own_share": 0.1})
            for kernel in KERNELS
        ),
    ],
)
def test_sgd_equals_its_twin(build, twin):
    ours, _ = rescaled_run(functools.partial(build, lr=LR, momentum=0.9, weight_decay=DECAY))
    assert_equal(ours, plain_sgd(**twin))


def test_without_momentum_the_share_does_nothing():
    assert_equal(
        rescaled_run(functools.partial(SHB, lr=LR, momentum=0, weight_decay=DECAY))[0], plain_sgd(beta=0)
    )


def test_a_closure_gives_the_same_step():
    def step(optimizer):
        (x,) = optimizer.param_groups[0]["params"]
        gradient, x.grad = x.grad, None
        assert optimizer.step(lambda: setattr(x, "grad", gradient) or "loss") == "loss"

    assert_equal(rescaled_run(functools.partial(torch.optim.AdamW, **ADAM), step=step)[0], plain_adam()[0])


def test_a_subclass_with_a_step_of_its_own_is_rescaled_once():
    class Own(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.SGD([torch.zeros(1)])  # From now on the parent's step calls the hooks too.
    ours, _ = rescaled_run(functools.partial(Own, lr=LR, weight_decay=DECAY))
    assert_equal(ours, plain_sgd(beta=0))


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD])
def test_a_loss_scaler_changes_nothing_even_where_it_skips_a_step(kind, fused, unscales):
    own = {"lr": LR, "weight_decay": DECAY, "momentum": 0.9} if kind is torch.optim.SGD else ADAM
    x, scaler = torch.nn.Parameter(noise(0).float()), torch.amp.GradScaler("cpu", 1024)
    optimizer = kind([x], **own, fused=fused)
    for number, growth in enumerate(GROWTHS):
        rescaling(optimizer).set(growth)
        for factor in (math.inf, 1) if number == 4 else (1,):
            optimizer.zero_grad()
            scaler.scale((x * noise(number + 1).float()).sum() * factor).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(
        x.detach().double(), rescaled_run(functools.partial(kind, **own))[0], rtol=0, atol=1e-5
    )


@pytest.fixture(scope="module", params=[torch.optim.AdamW, SHB])
def stepped(request):
    """An optimizer after rescaled steps, and its twin after a plain one."""
    build = functools.partial(request.param, lr=LR, weight_decay=DECAY)
    return rescaled_run(build)[1], rescaled_run(build, [1])[1]


def test_a_step_leaves_the_groups_as_they_were(stepped):
    ours, plain = stepped
    assert ours.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


def test_a_step_adds_no_state(stepped):
    ours, plain = stepped
    assert ours.state_dict()["state"][0].keys() == plain.state_dict()["state"][0].keys()


def test_a_step_leaves_the_gradient_as_it_was(stepped):
    ours, _ = stepped
    assert_equal(ours.param_groups[0]["params"][0].grad, noise(len(GROWTHS)))


def test_a_rate_that_the_forecast_missed_is_not_lifted_over_the_peak():
    optimizer = torch.optim.SGD([x := torch.nn.Parameter(torch.zeros(1))], lr=0.25)
    rescaling(optimizer).set(4, peaks={id(optimizer.param_groups[0]): 0.5})
    x.grad = torch.ones(1)
    optimizer.step()
    assert x.item() == -0.5


def test_under_the_papers_noise_model_sgd_takes_the_root():
    optimizer = torch.optim.SGD([x := torch.nn.Parameter(torch.zeros(1))], lr=0.25)
    rescaling(optimizer, "paper").set(4)
    x.grad = torch.ones(1)
    optimizer.step()
    assert x.item() == -0.5


def test_a_state_built_from_plain_gradients_is_rescaled_so_that_the_step_does_not_jump():
    _, optimizer = rescaled_run(
        functools.partial(torch.optim.AdamW, lr=LR, betas=(0.0, 0.999), weight_decay=0), [1] * 50
    )
    steps = []
    for growth in (1, 4):
        twin = copy.deepcopy(optimizer)
        (x,) = twin.param_groups[0]["params"]
        rescale_state(twin, OptimizerFamily(twin, None), growth)
        rescaling(twin).set(growth)
        x.grad, before = noise(99), x.detach().clone()
        twin.step()
        steps.append((x.detach() - before) / math.sqrt(growth))
    torch.testing.assert_close(*steps, rtol=1e-5, atol=0)


def builder(name):
    library, _, name = name.partition(" ")
    if library == "timm":
        return lambda groups: timm.optim.create_optimizer_v2(groups, name, lr=1e-4, weight_decay=0.01)

    def build(groups):
        args = TrainingArguments("unused", optim=name, learning_rate=1e-4, use_cpu=True, report_to=[])
        kind, settings = Trainer.get_optimizer_cls_and_kwargs(args, torch.nn.Linear(1, 1))
        return kind(groups, **settings)

    return build


def optimizer_names():
    names = [f"timm {name}" for name in timm.optim.list_optimizers() if not name.startswith("igo_")]
    return [*names, "timm lookahead_adamw", *(f"transformers {name.value}" for name in OptimizerNames)]


REFUSED = ("adahessian", "madgrad", "madgradw", "schedule_free")
STEPS, SHAPE = 800, (48, 6)


def second_half(build, cap, steps=STEPS, decay=0.03):
    """Under a cosine: the way of a matrix and a vector, a twin's shrinking by decay, a rare weight's way."""
    tensors = [torch.nn.Parameter(each) for each in (noise(0, *SHAPE), noise(0, *SHAPE), noise(1, SHAPE[0]))]
    gradients = noise(2, 2 * steps, *SHAPE) + 0.03 * noise(3, *SHAPE)  # Of each sample, at a batch of two.
    gradients[:, 0, 0] = torch.arange(2 * steps) == 3 * steps // 2  # A weight with a single gradient.
    torch.manual_seed(0)  # Kron draws from the global generator.
    decays = (1e-9, decay, 0)
    optimizer = build([{"params": [x], "weight_decay": own} for x, own in zip(tensors, decays, strict=True)])
    loop = LoopDescription(
        Timeline.fixed(2, 2 * steps, 2 * steps), scheduler=lambda done: math.cos(done * math.pi / 2) ** 2
    )
    driver = Driver(optimizer, IGOConfig(method="trade", max_batch_size=cap, batch_multiple=2), loop)
    for update in driver.run_schedule.timeline.updates():
        if update.start == steps:
            halfway = [x.detach().clone() for x in tensors]
        driver.begin(update)
        mean = gradients[update.start : update.end].mean(0)
        for x, gradient in zip(tensors, (mean, mean, mean[:, 1]), strict=True):
            x.grad = gradient.clone()
        optimizer.step()
    matrix, twin, vector = (x.detach() - start for x, start in zip(tensors, halfway, strict=True))
    shrunk = ((matrix - twin) * halfway[0]).flatten()[1:].sum()
    return torch.stack([matrix.flatten()[1:].norm(), vector.norm(), shrunk, matrix[0, 0].abs()])


@pytest.mark.parametrize("name", optimizer_names())
def test_every_optimizer_goes_as_far_as_in_the_baseline_run_or_is_refused(name):
    build = builder(name)
    with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
        try:
            optimizer = build([{"params": [torch.nn.Parameter(torch.zeros(2, 2))]}])
        except (ImportError, RuntimeError, ValueError, AssertionError) as error:
            pytest.skip(f"needs a GPU or another library: {error}"[:100])
        steps = SLOW_STEPS if "lion" in name or "adan" in name else STEPS
        refused = name.partition(" ")[2].startswith(REFUSED)
        if refused or steps > STEPS:
            with pytest.raises(IGOError, match=type(optimizer).__name__):
                second_half(build, None)
        if refused:
            return
        decay = 1.0 if "kron" in name else 0.03  # Its own random draws part the twins more than a weak decay.
        traded, baseline = (second_half(build, cap, steps, decay) for cap in (None, 2))
        *ratios, rare = (traded / baseline).tolist()
    # Muon's larger rate also reaches the vector, which falls back on AdamW: k^0.25 is 1.2 to 1.4 here.
    assert ratios == pytest.approx([1, 1.3 if "muon" in name else 1, 1], abs=0.15)
    assert rare < 10


def test_a_muon_that_overwrites_its_gradients_keeps_its_momentum():
    def overwrite(optimizer, *_):
        optimizer.param_groups[0]["params"][0].grad.zero_()

    def overwriting(params):
        optimizer = timm.optim.Muon(params, lr=LR)
        optimizer.register_step_post_hook(overwrite)  # Before ours, so as a part of the step.
        return optimizer

    plain, _ = rescaled_run(lambda params: timm.optim.Muon(params, lr=LR))
    assert_equal(rescaled_run(overwriting)[0], plain)
