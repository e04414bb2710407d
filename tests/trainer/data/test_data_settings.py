import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import igo_timm.trainer.data
from igo_timm._errors import IGOError
from igo_timm.trainer.data._settings import DataSettings


@pytest.mark.parametrize(
    "given",
    [
        {"dataset_config": ""},
        {"dataset_revision": 2},
        {"input_key": ""},
        {"target_key": 3},
        {"holdout": 0},
        {"holdout": 1},
        {"holdout": float("nan")},
        {"holdout": "0.1"},
        {"holdout": 0.1, "val_split": "test"},
        {"train_num_samples": 0},
        {"val_num_samples": 2.5},
        {"img_size": True},
        {"img_size": 10**6},
        {"augment": "flip"},
        {"augment": "imagenet", "data_path": "memory"},
        {"data_path": None},
        {"workers": -1},
        {"workers": None},
    ],
    ids=str,
)
def test_a_bad_setting_is_named_in_one_line(given):
    with pytest.raises(IGOError, match="--" + next(iter(given)).replace("_", "-")) as caught:
        DataSettings(**given)
    assert "\n" not in str(caught.value)


def test_numpy_numbers_become_json():
    settings = DataSettings(img_size=np.int64(32), holdout=np.float32(0.25))
    assert DataSettings(**json.loads(json.dumps(dataclasses.asdict(settings)))) == settings


def test_settings_need_no_installed_package():
    code = "from igo_timm.trainer.data._settings import DataSettings; print(DataSettings().workers)"
    root = Path(igo_timm.trainer.data.__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=root, text=True) == "2\n"
