import csv

import pytest

from igo_timm.cli import _report
from igo_timm.cli._support import Parser


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Gives the command's rows of summary.csv and curves.csv. `panels` holds what it would draw."""

    def run(*arguments):
        parser = Parser()
        _report.add_arguments(parser)
        _report.run(parser.parse_args(["--output", str(tmp_path / "out"), *map(str, arguments)]))
        files = (tmp_path / "out" / f"{stem}.csv" for stem in ("summary", "curves"))
        return [list(csv.DictReader(path.read_text("utf-8").splitlines())) for path in files]

    run.panels = {}
    monkeypatch.setattr(
        "igo_timm.report._figures.plot_panels",
        lambda panels, path, **_: run.panels.update({path.stem: panels}),
    )
    return run
