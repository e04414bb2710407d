import copy

import pytest
import torch
from torch import nn

from igo_timm import QHM, SHB, IGOError

RULES = [
    (SHB, {}),
    (QHM, {"nu": 0.7}),
    (QHM, {"nu": 1.0}),
    (QHM, {"nu": 0.0}),
    (QHM, {"nu": 0.7, "variant": "ma_yarats"}),
    (QHM, {"nu": 1.0, "variant": "ma_yarats"}),
]
# Down to momentum 0 and back, with the rate changing too.
SCHEDULE = [(0.1, 0.9), (0.1, 0.9), (0.05, 0.5), (0.05, 0.0), (0.02, 0.0), (0.02, 0.8), (0.01, 0.9)]


def plain_step(cls, options, x, buffer, g, lr, beta):
    if cls is SHB:
        buffer = g + beta * buffer
        return x - lr * buffer, buffer
    nu = options["nu"]
    if "variant" in options:
        buffer = (1 - beta) * g + beta * buffer
        return x - lr * ((1 - nu) * g + nu * buffer), buffer
    buffer = (1 - nu * beta) * g + nu * beta * buffer
    return x - lr * buffer, buffer


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(s, generator=generator, dtype=torch.float64) for s in [(5, 3, 3, 2), (37,), (), (4, 6)]
    ]


@pytest.mark.parametrize(("cls", "options"), RULES)
@pytest.mark.parametrize("foreach", [None, True, False])
@pytest.mark.parametrize("weight_decay", [0, 0.03])
def test_each_kernel_equals_the_papers_loop(cls, options, foreach, weight_decay):
    plain = [(x, torch.zeros_like(x)) for x in tensors(0)]
    params = [nn.Parameter(x) for x in tensors(0)]
    optimizer = cls(params, weight_decay=weight_decay, foreach=foreach, **options)
    for step, (lr, beta) in enumerate(SCHEDULE, start=1):
        optimizer.param_groups[0].update(lr=lr, momentum=beta)
        for index, grad in enumerate(tensors(step)):
            absent = index == 1 and step in (1, 4)
            params[index].grad = None if absent else grad.clone()
            if not absent:
                x, buffer = plain[index]
                plain[index] = plain_step(cls, options, x, buffer, grad + weight_decay * x, lr, beta)
        optimizer.step()
        torch.testing.assert_close([p.detach() for p in params], [x for x, _ in plain], rtol=0, atol=1e-14)
        assert torch.equal(params[0].grad, tensors(step)[0])


def test_the_default_path_is_the_fused_kernel():
    params = [nn.Parameter(x) for x in tensors(0)]
    for param, grad in zip(params, tensors(1), strict=True):
        param.grad = grad
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        SHB(params).step()
    assert [event.name for event in profile.events()].count("aten::_fused_sgd_") == 1


@pytest.mark.parametrize("odd_one", ["param", "grad", "buffer"])
def test_mixed_layouts_give_the_same_numbers(odd_one):
    def layout(name, tensor):
        return tensor.contiguous(memory_format=torch.channels_last) if name == odd_one else tensor.clone()

    x, grad, buffer = (tensors(seed)[0] for seed in range(3))
    param = nn.Parameter(layout("param", x))
    param.grad = layout("grad", grad)
    optimizer = SHB([param], lr=0.1, momentum=0.9)
    optimizer.state[param]["momentum_buffer"] = layout("buffer", buffer)
    optimizer.step()
    torch.testing.assert_close(param.detach(), x - 0.1 * (grad + 0.9 * buffer), rtol=0, atol=1e-14)


def fit(model, optimizer, steps, scaler=None):
    x = torch.linspace(-1, 1, 12).view(4, 3)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters())


def twins():
    model = nn.Linear(3, 2)
    return model, copy.deepcopy(model)


def test_shb_equals_torch_sgd_with_groups():
    def groups(model):
        return [
            {"params": [model.weight], "weight_decay": 0.1},
            {"params": [model.bias], "lr": 0.01, "momentum": 0.5},
        ]

    ours, theirs = twins()
    torch.testing.assert_close(
        fit(ours, SHB(groups(ours), lr=0.1, momentum=0.9), 5),
        fit(theirs, torch.optim.SGD(groups(theirs), lr=0.1, momentum=0.9), 5),
    )


@pytest.mark.parametrize(("cls", "options"), RULES)
def test_stored_state_continues_exactly(cls, options, tmp_path):
    whole, halves = twins()
    first = cls(halves.parameters(), lr=0.05, **options)
    fit(halves, first, 3)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second = cls(halves.parameters())
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    expected = fit(whole, cls(whole.parameters(), lr=0.05, **options), 6)
    torch.testing.assert_close(fit(halves, second, 3), expected, rtol=0, atol=0)


@pytest.mark.parametrize("cls", [SHB, QHM])
def test_a_run_under_a_grad_scaler_is_the_plain_one_without_its_overflows(cls):
    scaled, plain = twins()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = cls(scaled.parameters())
    hook = scaled.weight.register_hook(lambda grad: grad * torch.inf)
    fit(scaled, optimizer, 8, scaler)
    assert not optimizer.state
    hook.remove()
    torch.testing.assert_close(fit(scaled, optimizer, 4, scaler), fit(plain, cls(plain.parameters()), 4))


def test_a_closure_runs_with_gradients_on():
    x = nn.Parameter(torch.tensor(2.0))

    def closure():
        loss = x * x
        loss.backward()
        return loss

    assert SHB([x], lr=0.25).step(closure) == 4
    assert x == 1


def test_sparse_gradients_equal_dense_ones():
    results = []
    for sparse in (True, False):
        table = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=sparse)
        optimizer = SHB(table.parameters(), weight_decay=0.1)
        for rows in ([0, 1], [1, 1, 3]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).sum().backward()
            optimizer.step()
        results.append(table.weight)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"momentum": 1}, {"weight_decay": float("nan")}, {"nu": 2}, {"variant": "x"}]
)
def test_bad_settings_are_refused_in_groups_too(bad):
    with pytest.raises(IGOError, match=next(iter(bad))):
        QHM(nn.Linear(1, 1).parameters(), **bad)
    with pytest.raises(IGOError, match=next(iter(bad))):
        QHM([{"params": nn.Linear(1, 1).parameters(), **bad}])
