import os

import datasets
import pytest
import torch

from tests.trainer.toys import write_images


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # The other tests compare runs to the last bits of a CPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if hasattr(config, "workerinput"):  # Each of pytest's workers has one core.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and pytest -m gpu"))


@pytest.fixture(scope="session", autouse=True)
def _private_datasets_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("datasets-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(cache))
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
        yield


@pytest.fixture(scope="session")
def toy_images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data") / "images")


@pytest.fixture(scope="session")
def real_cifar100():
    return os.environ.get("IGO_TIMM_CIFAR100") or pytest.skip("IGO_TIMM_CIFAR100 names no folder")
