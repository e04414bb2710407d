import pytest


@pytest.fixture(autouse=True)
def _curves_left_undrawn(request, monkeypatch):
    """A figure takes longer than a toy run. Tests that look at it ask for `draws_curves`."""
    if "draws_curves" not in request.fixturenames:
        monkeypatch.setattr("igo_timm.report._figures.plot_curves", lambda runs, path: path.touch())


@pytest.fixture
def draws_curves():
    return True
