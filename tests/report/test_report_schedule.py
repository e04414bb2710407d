import math

import pytest
import torch

from igo_timm import IGOConfig, IGOError
from igo_timm.optim._driver import Driver, LoopDescription
from igo_timm.plan._timeline import Timeline
from igo_timm.report._plan import plot_schedule, schedule_panels, schedule_text


def factor(done):
    return min(done * 20, (1 + math.cos(math.pi * done)) / 2)


def run_schedule_of(epoch_samples, epochs, **settings):
    config, baseline = IGOConfig(**settings), Timeline.fixed(32, epoch_samples, epoch_samples * epochs)
    loop = LoopDescription(baseline, scheduler=None if config.sets_rates else factor)
    return Driver(torch.optim.AdamW([torch.zeros(1)]), config, loop, preview=True).run_schedule


def test_the_table_holds_real_updates_counted_from_one():
    run_schedule = run_schedule_of(3200, 10, method="trade")
    headline, header, *lines, left_out, note = schedule_text(run_schedule).splitlines()
    assert (headline, note) == (run_schedule.headline, *run_schedule.plan.notes)
    assert header.split()[:2] == ["update", "epoch"]
    assert left_out == f"The table shows 12 of the {len(run_schedule.plan)} stages."
    rows, updates = [list(map(float, line.split())) for line in lines], list(run_schedule.timeline.updates())
    assert (rows[0][:4], rows[-1][:2]) == ([1, 1, 0, 32], [len(updates), 10])
    assert max(row[4] for row in rows) == pytest.approx(1e-3 * factor(0.05), rel=1e-3)
    for number, _, _, batch, baseline_lr, lr in rows:
        update = updates[int(number) - 1]
        assert batch == update.batch_size
        assert baseline_lr == pytest.approx(1e-3 * factor(update.start // 32 / 1000), rel=1e-3)
        assert lr == pytest.approx(baseline_lr * (batch / 32) ** 0.5, rel=1e-3)


def test_a_long_run_is_drawn_from_few_of_its_updates():
    run_schedule = run_schedule_of(320_000, 10, method="trade", batch_multiple=32)
    traded, baseline = schedule_panels(run_schedule)[0].series
    assert len(baseline.x) < 2000
    assert {traded.x[traded.y.index(stage.batch_size)] for stage in run_schedule.plan} == set(
        run_schedule.plan.starts
    )


@pytest.mark.parametrize("settings", [{}, {"batch_schedule": "0:8 1ep:..64"}])
def test_every_source_is_drawn_in_the_format_of_the_suffix(tmp_path, settings):
    run_schedule = run_schedule_of(3200, 3, **settings)
    plot_schedule(run_schedule, tmp_path / "plan.PDF")
    assert (tmp_path / "plan.PDF").read_bytes().startswith(b"%PDF")
    with pytest.raises(IGOError, match="suffix"):
        plot_schedule(run_schedule, tmp_path / "plan")
