"""Under FSDP2 and ZeRO, a run with growth, clipping and uneven token counts equals that of one process."""

import importlib.util

import pytest
import torch

from tests.integrations import transformers_kit as kit
from tests.processes import run_on_two_processes

pytest.importorskip("transformers", minversion="5.24.1")  # These set-ups load a sharded model on CPUs.
sharded = importlib.import_module("tests.integrations.transformers_sharded")

pytestmark = pytest.mark.filterwarnings("ignore:The traded run has only")
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")


@pytest.mark.parametrize(("engine", "runs"), [("fsdp", 9), pytest.param("zero", 13, marks=needs_deepspeed)])
def test_two_sharded_processes_equal_one(tmp_path, engine, runs):
    kit.llama().save_pretrained(tmp_path / "model")
    run_on_two_processes("tests.integrations.transformers_sharded", tmp_path, engine, DS_ACCELERATOR="cpu")
    expected = {}
    for method in (*sharded.CONFIGS, "doubled"):
        trainer = sharded.build(tmp_path, kit.llama(), method, processes=1)
        trainer.train()
        assert trainer.plan[-1].batch_size > 4
        assert max(kit.logged(trainer, "grad_norm")) > trainer.args.max_grad_norm
        expected[method] = torch.cat([parameter.flatten() for parameter in trainer.model.parameters()])
    results = torch.load(tmp_path / "weights.pt")
    distances = {
        name: (found - expected[name.split()[0]]).abs().max().item() for name, found in results.items()
    }
    assert len(distances) == runs
    assert distances == pytest.approx(dict.fromkeys(distances, 0), abs=1e-6)
