"""The examples for Transformers' Trainer run, on tiny models and a made-up text."""

import runpy
from pathlib import Path

import pytest

from tests.integrations import transformers_kit as kit

pytestmark = pytest.mark.filterwarnings("ignore:The traded run has only")


def run(name, *arguments):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))["main"](
        list(map(str, arguments))
    )


@pytest.fixture
def text(tmp_path):
    paragraphs = (" ".join(map(str, row["input_ids"])) for row in kit.sentences(90))
    (tmp_path / "text.txt").write_text("\n\n".join(paragraphs))
    return tmp_path / "text.txt"


def test_the_traded_fine_tune_takes_fewer_updates_than_its_baseline(tmp_path, text, monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    for part in (kit.llama(), kit.tokenizer()):
        part.save_pretrained(tmp_path / "model")
    flags = ("--model", tmp_path / "model", "--text", text, "--output", tmp_path / "out")
    traded, baseline = run("trl_sft_trade.py", *flags), run("trl_sft_trade.py", *flags, "--baseline")
    assert traded.state.global_step < baseline.state.global_step
    assert kit.logged(traded, "eval_loss") == pytest.approx(kit.logged(baseline, "eval_loss"), rel=0.01)


def test_pre_training_ramps_up_to_its_full_batch(tmp_path, text):
    trainer = run("pretrain_batch_ramp.py", "--text", text, "--output", tmp_path / "out", "--steps", 10)
    assert (trainer.plan[0].batch_size, trainer.plan[-1].batch_size) == (4, 16)
    assert kit.logged(trainer, "loss")[-1] < kit.logged(trainer, "loss")[0]
