"""Four loops, the same settings, and every update's size, lr and momentum against a table made by hand.

An epoch is 92 samples, which no batch here divides. The hosts differ only as `expected` says.
"""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

import igo_timm
from igo_timm import SHB, IGOConfig, IGOLoader, make_plan
from tests.integrations import transformers_kit as kit
from tests.integrations.timm_kit import rates_used
from tests.trainer.toys import Net, write_images

pytestmark = pytest.mark.filterwarnings("ignore:The plan of .* replaces", "ignore:The traded run has only")
SAMPLES, EPOCHS, MICRO, FIRST, LR = 92, 6, 4, 8, 0.05
WARMUP_EPOCHS, DECAY = 2, 0.6
PLANS = {
    "momentum_batch": {"method": "momentum_batch", "batch_shape": "1,1.5,2,2.5,3.5,4.5", "stages": 6},
    "lr_batch": {"method": "lr_batch", "batch_shape": "1,3.5,5", "stages": 3},
    "trade": {"method": "trade"},  # Of a rate that falls by DECAY each epoch.
    "boosted": {"method": "trade", "batch_boost": 2},
    "written": {"batch_schedule": "0:4,1ep:20,50%:12,460:28"},  # Beside the same rate.
    "rescaled": {"batch_schedule": "0:4,1ep:20,50%:12,460:28", "rescale": True},
}


def keeps_schedule(settings):
    return settings.get("method", "trade") == "trade"


def cut(batch):
    return [batch] * (SAMPLES // batch) + [SAMPLES % batch]


def expected(host, settings):
    rows = []
    if "batch_schedule" in settings:
        batches = (4, 20, 20, 12, 12, 28)
    elif "batch_boost" in settings:
        batches = (16, 20, 28, 28, 28, 28) if host == "timm" else (16, 24, 32, 32, 32, 32)
    else:  # timm's script would make two updates of an epoch's last at 32, so the trade takes less.
        batches = (8, 12, 20, 28, 28, 28) if host == "timm" else (8, 12, 20, 32, 32, 32)
    if settings.keys() & {"batch_schedule", "rescale"} == {"batch_schedule"}:
        return [
            (size, LR * DECAY**at, 0.9) for at, batch in enumerate(batches) for size in cut(batch) if size
        ]
    if keeps_schedule(settings):
        for epoch, batch in enumerate(batches):
            *full, tail = cut(batch)
            replaced = (tail - MICRO) / FIRST + 1  # The stock run ends its epoch with a short update too.
            rows += [(batch, LR * DECAY**epoch * batch / FIRST, 0.9)] * len(full)
            rows += [(tail, LR * DECAY**epoch * min(replaced, batch / FIRST), 0.9)] * (tail > 0)
        return rows
    if host == "timm":  # Its script would split an update of 36, so the plan takes 40.
        settings = settings | {"batch_shape": settings["batch_shape"].replace("4.5", "5")}
    plan = make_plan(lr=LR, epochs=EPOCHS, batch_size=FIRST, num_samples=SAMPLES, **settings)
    for epoch in range(EPOCHS):
        stage = plan[epoch * len(plan) // EPOCHS]
        sizes = cut(stage.batch_size)
        if host != "timm" and 2 * sizes[-1] < stage.batch_size:  # timm's script cannot join a short tail.
            sizes[-2:] = [sum(sizes[-2:])]
        for size in sizes:
            warmup = min(1, sum(row[0] for row in rows) / (WARMUP_EPOCHS * SAMPLES))
            rows.append((size, stage.lr * warmup, stage.momentum))
    return rows


def observe(run, layer):
    """Each update's samples, lr and momentum. `layer` is a type that the model has once."""
    updates, sizes = [], []

    def count(module, inputs):
        if isinstance(module, layer) and module.training and inputs[0].any():  # Trial passes are blank.
            sizes.append(len(inputs[0]))

    def record(optimizer, *_):
        updates.append((sum(sizes), rates_used(optimizer)[0], optimizer.param_groups[0]["momentum"]))
        sizes.clear()

    with register_module_forward_pre_hook(count), register_optimizer_step_pre_hook(record):
        run()
    return updates


def in_timm(settings, request, folder):
    flags = f"--sched-on-updates --warmup-epochs {WARMUP_EPOCHS} --warmup-lr 0"
    if keeps_schedule(settings):
        flags = f"--sched step --decay-epochs 1 --decay-rate {DECAY} --warmup-epochs 0"
    typed = " ".join(f"{name}={value}" for name, value in settings.items())
    updates = request.getfixturevalue("train_script")(f"--opt igo_shb --lr {LR} {flags} --opt-kwargs {typed}")
    return [(size, lr, momentum) for _, lr, momentum, size in updates]


def in_ours(settings, request, folder):
    request.getfixturevalue("monkeypatch").setattr(
        "igo_timm.report._figures.plot_curves", lambda runs, path: path.touch()
    )
    own = {"warmup_epochs": WARMUP_EPOCHS}
    if keeps_schedule(settings):
        own = {"sched": "step", "sched_kwargs": {"decay_epochs": 1, "decay_rate": DECAY}}
    own |= {"lr": LR, "batch_size": FIRST, "micro_batch_size": MICRO, "epochs": EPOCHS, "progress": False}
    images = write_images(folder / "images", SAMPLES)
    return observe(
        lambda: igo_timm.train(Net(), images, output=folder / "run", **own, **settings), torch.nn.Conv2d
    )


def in_trainer(settings, request, folder):
    model = kit.Classifier()
    optimizer = SHB(model.parameters(), LR)
    schedule, own = None, {"warmup_steps": WARMUP_EPOCHS * SAMPLES // FIRST}
    if keeps_schedule(settings):
        schedule, own = LambdaLR(optimizer, lambda update: DECAY ** (update // len(cut(FIRST)))), {}
    own |= {"igo": IGOConfig(**settings), "given": {"optimizers": (optimizer, schedule)}}
    trainer = kit.make_trainer(folder, model, kit.points(SAMPLES), num_train_epochs=EPOCHS, **own)
    return observe(trainer.train, torch.nn.Tanh)


def in_own_loop(settings, request, folder):
    model = kit.Classifier()
    optimizer = SHB(model.parameters(), LR)
    own = {"warmup_epochs": WARMUP_EPOCHS}
    if keeps_schedule(settings):
        own = {"schedule": StepLR(optimizer, 1, DECAY), "schedule_steps": "epoch"}
    data = DataLoader(kit.points(SAMPLES), MICRO)
    loader = IGOLoader(data, optimizer, epochs=EPOCHS, batch_size=FIRST, **own, **settings)

    def train():
        for _ in range(EPOCHS):
            for update in loader:
                for batch, weight in update:
                    (model(**batch)["loss"] * weight).backward()
                optimizer.step()
                optimizer.zero_grad()

    return observe(train, torch.nn.Tanh)


HOSTS = {"timm": in_timm, "ours": in_ours, "trainer": in_trainer, "own loop": in_own_loop}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("plan", PLANS)
def test_every_host_makes_the_same_updates(host, plan, request, tmp_path):
    settings = PLANS[plan] | {"batch_multiple": MICRO}
    rows = expected(host, settings)
    assert sum(size for size, _, _ in rows) == EPOCHS * SAMPLES
    assert HOSTS[host](settings, request, tmp_path) == [pytest.approx(row, rel=1e-12) for row in rows]
