"""The example scripts for a plain loop and for Lightning."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_the_plain_loop_learns_in_fewer_updates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["plain_loop.py", "--epochs", "4"])
    runpy.run_path(str(EXAMPLES / "plain_loop.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert int(re.search(r"256 updates become (\d+)", printed)[1]) < 190
    assert float(re.search(r"epoch 3: batch 64, loss (\S+)", printed)[1]) < 0.2


def test_the_plain_loop_resumes_exactly(tmp_path):
    def interrupt(line):
        if line.startswith("epoch 1"):
            raise KeyboardInterrupt

    train = runpy.run_path(str(EXAMPLES / "plain_loop.py"))["train"]
    interrupted = runpy.run_path(str(EXAMPLES / "plain_loop.py"), {"print": interrupt})["train"]
    with pytest.raises(KeyboardInterrupt):
        interrupted(3, tmp_path / "halves.pt")
    assert_same_weights(train(3, tmp_path / "halves.pt"), train(3, tmp_path / "whole.pt"))


def test_the_lightning_module_makes_the_plain_loops_run_even_if_resumed(tmp_path):
    callbacks = pytest.importorskip("lightning.pytorch.callbacks")
    train = runpy.run_path(str(EXAMPLES / "lightning_module.py"))["train"]
    plain = runpy.run_path(str(EXAMPLES / "plain_loop.py"))["train"](3, tmp_path / "plain.pt")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saver = callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = train(3, tmp_path, callbacks=[saver], accelerator="cpu", **quiet)
    resumed = train(3, tmp_path, tmp_path / "epoch=1.ckpt", accelerator="cpu", **quiet)
    for trainer in (whole, resumed):
        assert trainer.global_step == trainer.lightning_module.loader.total_updates
        assert_same_weights(trainer.lightning_module.model, plain)
