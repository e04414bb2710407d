"""On CUDA, a trainer that we are attached to against plain Trainer."""

import gc

import pytest
import torch
from torch import nn
from transformers import TrainerCallback

from igo_timm import IGOConfig, attach
from tests.integrations import transformers_kit as kit

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The traded run has only")]
ON_GPU = {"use_cpu": False, "dataloader_pin_memory": True}
PRECISIONS = {"fp32": {}, "bf16": {"bf16": True}, "fp16": {"fp16": True}}
POINTS = [row | {"x": row["x"].float()} for row in kit.points(96)]


def trained(folder, config, model, data=POINTS, checkpoint=None, **changes):
    trainer = kit.make_stock(folder, model, data, **ON_GPU | changes)
    (attach(trainer, config) if config else trainer).train(checkpoint and str(checkpoint))
    return trainer


@pytest.fixture(autouse=True)
def _own_precision(monkeypatch):
    """Some versions of Transformers pass the precision on in this variable, and leave it there."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")


class Steep(kit.Classifier):
    """Its first gradients overflow in fp16, until the loss scale has come down."""

    def forward(self, x, labels):
        return {"loss": 100 * super().forward(x, labels)["loss"]}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_at_the_baselines_batch_the_run_is_trainers(tmp_path, precision):
    run = {"optim": "adamw_torch_fused", "max_grad_norm": 1.0} | PRECISIONS[precision]
    plain = trained(tmp_path, None, Steep(0.3).float(), **run)
    ours = trained(tmp_path, IGOConfig(batch_schedule="0:1x"), Steep(0.3).float(), **run)
    assert kit.distance(ours.model, plain.model) == 0
    for key in ("loss", "learning_rate"):
        assert kit.logged(ours, key) == kit.logged(plain, key)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_twice_the_batch_is_trainers_run_at_twice_the_accumulation(tmp_path, precision):
    run = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0.5} | PRECISIONS[precision]
    plain = trained(tmp_path, None, kit.Classifier().float(), gradient_accumulation_steps=4, **run)
    ours = trained(tmp_path, IGOConfig(batch_schedule="0:2x"), kit.Classifier().float(), **run)
    assert kit.distance(ours.model, plain.model) < (1e-3 if precision == "fp16" else 1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_traded_run_resumes_bit_for_bit(tmp_path, precision):
    run = {"optim": "adamw_torch_fused", "max_grad_norm": 1.0} | PRECISIONS[precision]
    trade = IGOConfig(method="trade")
    whole = trained(tmp_path, trade, Steep(0.3).float(), save_strategy="steps", save_steps=17, **run)
    first = min(tmp_path.glob("checkpoint-*"), key=lambda path: int(path.name.removeprefix("checkpoint-")))
    again = trained(tmp_path / "again", trade, Steep(0.3).float(), checkpoint=first, **run)
    assert whole.state.global_step < 24
    assert kit.distance(again.model, whole.model) == 0


def test_a_grown_micro_batch_gives_the_same_language_model(tmp_path):
    run = {"data": kit.sentences(96), "given": {"data_collator": kit.pad}, "optim": "sgd"}
    configs = (IGOConfig(method="trade", max_per_device_train_batch_size=limit) for limit in (None, 16))
    fixed, grown = (trained(tmp_path, config, kit.llama(), **run) for config in configs)
    assert kit.distance(grown.model, fixed.model) < 1e-5
    assert kit.logged(grown, "train_loss") == pytest.approx(kit.logged(fixed, "train_loss"), rel=1e-4)


def test_the_peak_of_memory_is_reached_in_the_first_updates(tmp_path):
    class Wide(nn.Module):
        """Its activations take more memory than its gradients, and those some 60 MB."""

        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))

        def forward(self, x, labels):
            return {"loss": self.layers(x.repeat(1024, 256)).square().mean()}

    class Peaks(TrainerCallback):
        def on_step_end(self, *_, **__):
            peaks.append(torch.cuda.max_memory_allocated())

    peaks = []
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    run = {
        "gradient_accumulation_steps": 1,
        "max_steps": 12,
        "optim": "adamw_torch_fused",
        "learning_rate": 1e-4,
    }
    trained(tmp_path, IGOConfig(batch_schedule="0:1x 16:4x"), Wide(), given={"callbacks": [Peaks]}, **run)
    gradients = 16 * 1024 * 1024 * 4
    assert peaks[-1] - peaks[1] < gradients / 4
