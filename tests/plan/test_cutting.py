import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from igo_timm import make_plan
from igo_timm.plan._cutting import micro_batches, process_share
from igo_timm.plan._timeline import BatchSchedule, Timeline


@pytest.mark.parametrize(
    ("size", "sizes"), [(0, []), (3, [3]), (16, [8, 8]), (17, [8, 5, 4]), (19, [8, 6, 5]), (20, [8, 8, 4])]
)
def test_micro_batches_leave_no_sliver(size, sizes):
    assert [len(part) for part in micro_batches(range(size), 8)] == sizes


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    samples=st.integers(1, 900),
    batch=st.integers(1, 70),
    epochs=st.integers(1, 11),
    stages=st.none() | st.integers(1, 25),
    limit=st.integers(1, 50),
    processes=st.integers(1, 9),
)
def test_each_place_is_used_once_an_epoch(samples, batch, epochs, stages, limit, processes):
    stages = stages and min(stages, epochs * samples // min(batch, samples))
    with warnings.catch_warnings(action="ignore"):
        plan = make_plan(batch_size=batch, epochs=epochs, num_samples=samples, stages=stages)
    for epoch in range(epochs):
        places = []
        for update in Timeline(
            BatchSchedule.of(zip(plan.starts, (stage.batch_size for stage in plan), strict=True)),
            samples,
            plan.total_samples,
            samples,
        ).epoch(epoch):
            for rank in range(processes):
                for part in micro_batches(process_share(update.start, update.size, rank, processes), limit):
                    assert 0 < len(part) <= limit
                    places.extend(part)
        assert places == list(range(epoch * samples, (epoch + 1) * samples))
