"""The image trainer asks for newer libraries than the plugin does."""

import pytest

from igo_timm import IGOError
from igo_timm.trainer._processes import Processes


def test_too_old_libraries_are_named_in_one_error(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"accelerate": "1.11.0", "datasets": "4.0.0"}.get)
    with pytest.raises(IGOError, match=r"pip install 'accelerate>=1\.13' 'datasets>=4\.8\.5'"):
        Processes()
