"""Choosing the device, and knowing when its memory has run out. The accelerators are pretended."""

from types import SimpleNamespace

import pytest
import torch

import igo_timm
from igo_timm import IGOError
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._trial import is_out_of_memory
from tests.trainer.toys import Net, train_net


@pytest.fixture
def machine(monkeypatch):
    """Returns what the process has told Accelerate and torch."""

    def machine(kind, processes=1):
        told = {}

        def accelerator(cpu, **_):
            told["cpu"] = cpu
            device = torch.device("cpu" if cpu else kind)
            return SimpleNamespace(device=device, num_processes=processes, process_index=0, log_with=[])

        monkeypatch.setenv("WORLD_SIZE", str(processes))
        monkeypatch.setattr("igo_timm.trainer._processes.Accelerator", accelerator)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: told.update(index=index))
        return told

    return machine


def test_one_process_takes_any_device_that_is_there(machine):
    told = machine("cuda")
    chosen = [str(Processes(device=name).device) for name in (None, "cuda", "cpu", "cuda:1")]
    assert chosen == ["cuda", "cuda", "cpu", "cuda:1"]
    assert told == {"cpu": False, "index": 1}
    with pytest.raises(IGOError, match="one of cpu, cuda, cuda:0, cuda:1, not 'cuda:2'"):
        Processes(device="cuda:2")


def test_several_processes_take_a_kind_of_device(machine):
    told = machine("cuda", processes=2)
    assert (Processes(device="cpu").device.type, told["cpu"]) == ("cpu", True)
    assert Processes(device="cuda").device.type == "cuda"
    with pytest.raises(IGOError, match="is for one process"):
        Processes(device="cuda:1")


def test_mps_is_not_taken_in_silence(machine, recwarn):
    machine("mps")
    Processes(device="mps")
    assert not recwarn.list
    with pytest.warns(UserWarning, match="untested on Apple's MPS"):
        Processes()


def test_a_run_names_its_device(toy_images, tmp_path, caplog):
    caplog.set_level("INFO", "igo_timm")
    train_net(toy_images, tmp_path, device="cpu", on_update=lambda *_: True)
    assert "on 1 × cpu" in caplog.text


def test_a_run_may_resume_with_another_device_setting(toy_images, tmp_path):
    train_net(toy_images, tmp_path, epochs=2, device="cpu", on_epoch=lambda *_: True)
    assert train_net(toy_images, tmp_path, epochs=2, resume="auto").finished


def test_evaluate_refuses_an_unknown_device(toy_images, tmp_path):
    train_net(toy_images, tmp_path, epochs=1)
    with pytest.raises(IGOError, match="device, on this machine"):
        igo_timm.evaluate(tmp_path, model=Net(), device="gpu")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError(), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM"), False),
    ],
)
def test_out_of_memory_is_known_by_each_librarys_words(error, expected):
    assert is_out_of_memory(error) is expected
