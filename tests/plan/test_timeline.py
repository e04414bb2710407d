"""The timeline's arithmetic, against a walk through the run one update at a time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from igo_timm import IGOConfig, IGOError
from igo_timm.plan._run_schedule import make_run_schedule
from igo_timm.plan._timeline import BatchSchedule, Limits, Timeline


@pytest.mark.parametrize(("method", "updates"), [("constant", 2340), ("lr_batch", 1437)])
def test_cifar_update_counts(method, updates):
    run_schedule = make_run_schedule(
        IGOConfig(method=method), Timeline.fixed(256, 50_000, 600_000), Limits(), lr=0.1
    )
    assert run_schedule.timeline.total_updates == updates


@pytest.mark.parametrize(
    ("samples", "joins", "sizes"),
    [
        (24, True, [10, 14]),
        (25, True, [10, 10, 5]),
        (20, True, [10, 10]),
        (7, True, [7]),
        (24, False, [10, 10, 4]),
    ],
)
def test_an_epochs_tail(samples, joins, sizes):
    assert [update.size for update in Timeline.fixed(10, samples, samples, joins=joins).epoch(0)] == sizes


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 600), st.integers(1, 200), st.sampled_from([0, 3, 99]), st.booleans())
def test_every_look_up_agrees_with_a_plain_walk(data, total, epoch, longest_tail, resumed):
    starts = sorted({0} | data.draw(st.sets(st.integers(0, total - 1), max_size=12)))
    entries = [(start, data.draw(st.integers(1, 60))) for start in starts]
    done, position = origin = (7, data.draw(st.integers(0, total))) if resumed else (0, 0)
    timeline = Timeline(BatchSchedule.of(entries), epoch, total, longest_tail, origin)

    walk = []
    while position < total:
        batch = [size for start, size in entries if start <= position][-1]
        left = min(epoch - position % epoch, total - position)
        size = left if left - batch <= longest_tail and left < 1.5 * batch else batch
        walk.append((done + len(walk), position, size, batch))
        position += size

    assert list(timeline.updates()) == walk
    assert [update for number in range(total // epoch + 1) for update in timeline.epoch(number)] == walk
    assert [timeline.start_of(done + number) for number in range(len(walk) + 1)] == [
        *(u[1] for u in walk),
        total,
    ]
    assert (
        timeline.total_updates
        == timeline.count_before(total)
        == timeline.number_at(total)
        == done + len(walk)
    )
    assert [timeline.number_at(start + size - 1) for _, start, size, _ in walk] == [
        update[0] for update in walk
    ]
    place = data.draw(st.integers(0, total))
    assert timeline.count_before(place) == done + sum(update[1] < place for update in walk)


def test_updates_are_counted_without_walking_them():
    assert Timeline.fixed(1, 10**15, 3 * 10**15).number_at(2 * 10**15) == 2 * 10**15


def test_a_run_of_endless_epochs_is_refused():
    with pytest.raises(IGOError, match="1,000,000,000,000 times through its 8 samples"):
        Timeline.fixed(8, 8, 8 * 10**12)
