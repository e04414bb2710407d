import pytest

from igo_timm.report import _figures
from igo_timm.report._figures import plot_curves


@pytest.fixture(scope="module", autouse=True)
def _curves_left_undrawn():
    """A figure takes longer than a toy run. Tests that look at it ask for `draws_curves`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_figures, "plot_curves", lambda runs, path: path.touch())
        yield


@pytest.fixture
def draws_curves(monkeypatch):
    monkeypatch.setattr(_figures, "plot_curves", plot_curves)
