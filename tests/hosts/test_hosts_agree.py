"""At equal `batch_multiple` and `stages`, every host gives its optimizer the same lr, momentum and batch."""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import igo_timm
from igo_timm import IGOConfig
from tests.hosts import transformers_kit as kit
from tests.hosts.timm_contract import run_script
from tests.training.toys import TRAIN, Net

pytestmark = pytest.mark.filterwarnings("ignore:The plan of .* replaces")
EPOCHS = 6


def observe(run, layer, epoch_size):
    """Each update's epoch, lr, momentum and samples. `layer` is a type that the model has once."""
    updates, seen = [], [0]

    def count(module, inputs):
        if isinstance(module, layer) and module.training and inputs[0].any():  # Trial passes are blank.
            seen[0] += len(inputs[0])

    def record(optimizer, *_):
        group, done = optimizer.param_groups[0], sum(update[3] for update in updates)
        updates.append((done // epoch_size, group["lr"], group["momentum"], seen[0] - done))

    with register_module_forward_pre_hook(count), register_optimizer_step_pre_hook(record):
        run()
    return updates


def by_epoch(updates):
    """Hosts differ in how they cut an epoch's tail, so its last two updates count only by their rates."""
    rows = []
    for epoch in range(EPOCHS):
        own = [update[1:] for update in updates if update[0] == epoch]
        ((lr, momentum),) = {update[:2] for update in own}
        (size,) = {update[2] for update in own[:-2]}
        rows.append((lr, momentum, size))
    return rows


@pytest.mark.parametrize("script", ["contract", "real"])
@pytest.mark.parametrize(
    ("rule", "settings"),
    [("shb", {"method": "momentum_batch", "stages": 6}), ("qhm", {"method": "lr_batch", "stages": 3})],
)
def test_three_hosts_apply_the_same_stages(
    request, toy_images, tmp_path, monkeypatch, rule, settings, script
):
    settings, opt = settings | {"batch_multiple": 4}, f"igo_{rule}"
    if script == "real":
        typed = " ".join(f"{name}={value}" for name, value in settings.items())
        train_script = request.getfixturevalue("train_script")
        in_timm = train_script(f"--opt {opt} --lr 0.05 --warmup-epochs 0 --opt-kwargs {typed}")
    else:
        in_timm = observe(lambda: run_script(opt=opt, lr=0.05, opt_kwargs=settings), torch.nn.Linear, 96)

    config = IGOConfig(optimizer=rule, **settings)
    trainer = kit.make_trainer(tmp_path / "trainer", igo=config, num_train_epochs=EPOCHS)
    in_trainer = observe(trainer.train, torch.nn.Tanh, len(trainer.train_dataset))

    monkeypatch.setattr("igo_timm.report._figures.plot_curves", lambda runs, path: path.touch())
    own = {"opt": opt, "lr": 0.05, "batch_size": 8, "epochs": EPOCHS, "progress": False} | settings
    in_ours = observe(
        lambda: igo_timm.train(Net(), toy_images, output=tmp_path / "ours", **own), torch.nn.Conv2d, TRAIN
    )

    expected = by_epoch(in_ours)
    assert len(set(expected)) == settings["stages"]
    assert expected[-1][2] > 2 * expected[0][2] == 16
    for updates in (in_timm, in_trainer):
        assert by_epoch(updates) == [pytest.approx(row, rel=1e-12) for row in expected]
