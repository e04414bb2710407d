import pickle
from dataclasses import asdict

import pytest
import yaml
from transformers import HfArgumentParser

from igo_timm import IGOConfig, IGOError, IGOScheduler, make_plan
from igo_timm.plan._run_schedule import make_run_schedule
from igo_timm.plan._timeline import Limits, Timeline

EPOCH, TOTAL = 10**9, 10**10


def run_schedule(schedule, baseline=Timeline.fixed(64, EPOCH, TOTAL), limits=Limits(), **settings):  # noqa: B008
    return make_run_schedule(IGOConfig(batch_schedule=schedule, **settings), baseline, limits, lr=0.1)


@pytest.mark.parametrize(
    "schedule",
    [
        *(
            f"0:64 {place}:128"
            for place in ("1e9", "1E+9", "1_000_000_000", "1b", "1B", "1000M", "1e6k", ".001T")
        ),
        *(f"0:64 {place}:128" for place in ("10%", "10 %", "10.0%", "1ep", "1 ep", "1EP", "1epoch")),
        *("0:64,1B:128", "0:64, 1B:128,", " 0 : 64\n1B: 128\n", "0ep:64\t1ep:128", "0%:64 1B:128 2B:128"),
        *({0: 64, 1e9: 128}, {"0": "64", "10%": 128}, [(0, 64), (10**9, 128)], ["0:64", "1B:128"]),
        *map(
            yaml.safe_load,
            ("0:64 1B:128", "{0:64, 1B:128}", "{0: 64, 1e9: 128}", "[0:64, 1ep: 128]", "0: 64\n10%: 128"),
        ),
    ],
)
def test_every_spelling_gives_the_same_batches(schedule):
    assert run_schedule(schedule).timeline.batches.entries == [(0, 64), (EPOCH, 128)]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("10:64", "'10:64' comes first"),
        ({0: 8, 0.5: 32}, "'0.5:32' is at no whole sample"),
        ("0:..64", "'0:..64' comes first"),
        ("0:64 2ep:128 1ep:256", "'1ep:256' must come later than '2ep:128'"),
        ("0:64 5%:128 1K:256", "'1K:256' at sample 1,000, must come later than '5%:128', at 500,000,000"),
        ("0:64 0%:128", "'0%:128' must come later"),
        ("0:64 3steps:128", "'3steps:128' has the unknown unit 'steps'"),
        ("0:64 1,000:128", "'1' is not position:size"),
        ("0:1,024", "'024' is not position:size"),
        *(
            (f"0:64 {entry}", f"'{entry}' is not position:size")
            for entry in ("5:0", "5:1.5", "-5:8", "5:1K", "5=8", "1e999:8")
        ),
        ("", "is empty"),
        (yaml.safe_load("[0:32, 100:48]"), "6048 is none. In YAML, put the schedule in quotes"),
        (yaml.safe_load("{0:32, 100:48}"), "6048 is none"),
    ],
)
def test_a_fault_names_its_entry(schedule, message):
    with pytest.raises(IGOError) as error:
        run_schedule(schedule)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"batch_schedule": "0:64", "method": "lr_batch"},
            "method=lr_batch cannot go with batch_schedule='0:64'",
        ),
        ({"batch_schedule": "0:64", "max_batch_size": 99}, "max_batch_size=99 cannot go with"),
        ({"batch_schedule": "0:64", "power": 0.5}, "power is a setting of the paper's methods"),
        ({"batch_schedule": "0:64", "rescale": "false"}, "True or False"),
        ({"rescale": True}, "needs a batch_schedule"),
    ],
)
def test_settings_of_two_sources_are_refused(settings, message):
    with pytest.raises(IGOError, match=message):
        IGOConfig(**settings)


def test_tokens_count_plain_positions_only():
    batches = run_schedule("0:768 250B:1536 5%:3072", tokens_per_sample=4096).timeline.batches
    assert batches.sizes == (768, 1536, 3072)
    assert batches.starts[1:] == pytest.approx((250e9 / 4096, TOTAL / 20), abs=1536)


def test_a_ramp_follows_a_straight_line_up_and_down():
    batches = run_schedule("0:64 1ep:..256 2ep:..128", limits=Limits(16)).timeline.batches
    for tenths, size in ((0, 64), (3, 112), (5, 160), (9, 224), (10, 256), (15, 192), (19, 144), (20, 128)):
        assert batches.at(tenths * EPOCH // 10 + 1000) == size


def test_an_entry_past_the_end_is_named():
    warning = "ends at sample 10,000,000,000, before batch_schedule's '20B:..192'"
    with pytest.warns(UserWarning, match=warning):
        run_schedule("0:64 20B:..192", limits=Limits(16))


@pytest.mark.filterwarnings("ignore:The run ends at sample")
def test_a_ramp_past_the_end_is_cut_short():
    assert run_schedule("0:64 20B:..192", limits=Limits(16)).plan[-1].batch_size == 112


def test_a_config_is_read_from_flags():
    parser = HfArgumentParser(IGOConfig)
    (parsed,) = parser.parse_args_into_dataclasses(["--batch_schedule", "0:64,5%:128", "--rescale"])
    assert parsed == IGOConfig(batch_schedule={0: 64, "5%": 128}, rescale=True)
    assert "--batch_schedule" in parser.format_help()


@pytest.mark.parametrize(
    "settings", [{"batch_schedule": "0:64,5%:128", "rescale": True}, {}, {"method": "trade"}]
)
def test_a_config_survives_being_stored(settings):
    config = IGOConfig(**settings)
    pickled = pickle.loads(pickle.dumps(config))
    from_yaml = IGOConfig(**yaml.safe_load(yaml.safe_dump(asdict(config))))
    for copy in (pickled, from_yaml):
        assert copy == config
        traded = asdict(copy) | {"batch_schedule": None, "rescale": False, "method": "trade"}
        assert IGOConfig(**traded).noise_model is None


@pytest.mark.parametrize("settings", [{"method": "trade"}, {"batch_schedule": "0:8"}])
def test_what_knows_only_the_papers_methods_points_to_the_loader(settings):
    import torch

    for build in (
        make_plan,
        lambda **given: IGOScheduler(torch.optim.SGD([torch.zeros(1)]), epochs=3, **given),
    ):
        with pytest.raises(IGOError, match="give that to IGOLoader"):
            build(**settings)


@pytest.mark.parametrize(
    ("relative", "absolute"),
    [
        ("0:1x 10%:1.5x 2ep:4X", "0:64 10%:96 2ep:256"),
        ("0:.5x 50%:..2x", "0:32 50%:..128"),
        ({0: "1x", "50%": 100}, "0:64 50%:100"),
        ("0:0.001x 50%:1.01x", "0:1 50%:65"),
    ],
)
def test_relative_sizes_count_the_baselines_batches(relative, absolute):
    assert run_schedule(relative).timeline == run_schedule(absolute).timeline


@pytest.mark.parametrize("joins", [False, True])
def test_one_x_is_the_baseline(joins):
    baseline = Timeline.fixed(12, 100, 250, joins=joins)
    assert run_schedule("0:1x", baseline, batch_multiple=5).timeline == baseline


@pytest.mark.parametrize("size", ["0x", "x", "-2x", "2xx", "1e3x", "2 x", "0x10"])
def test_a_wrong_relative_size_is_refused(size):
    with pytest.raises(IGOError, match="is not position:size"):
        IGOConfig(batch_schedule=f"0:{size}")
    with pytest.raises(IGOError, match="max_batch_size must be a whole number"):
        IGOConfig(max_batch_size=size)


@pytest.mark.parametrize("shape", [None, "ramp"])
def test_a_plans_cap_may_be_relative(shape):
    plans = [make_plan(batch_size=32, max_batch_size=cap, batch_shape=shape) for cap in ("2.5x", "80", 80)]
    assert plans[0] == plans[1] == plans[2]


def test_flags_read_a_relative_cap():
    (parsed,) = HfArgumentParser(IGOConfig).parse_args_into_dataclasses(["--max_batch_size", "8x"])
    assert parsed.batch_cap(16) == 128


def test_a_plan_refuses_trainers_micro_batch_limit():
    with pytest.raises(IGOError, match="a setting of Transformers' Trainer only"):
        make_plan(max_per_device_train_batch_size=8)


@pytest.mark.parametrize(
    ("schedule", "sizes"),
    [
        ("0:8 100%:..1", (8, 7, 6, 5, 4, 3, 2)),
        ("0:24 100%:..5", (24, 16, 8, 7, 6)),
        ("0:8 100%:..12", (8, 9, 10, 11)),
        ("0:8 50%:..16", (8, 16)),
    ],
)
def test_a_ramp_takes_finer_steps_where_whole_micro_batches_would_leave_it_standing(schedule, sizes):
    assert run_schedule(schedule, limits=Limits(8)).timeline.batches.sizes == sizes


@pytest.mark.parametrize("arguments", [{"batch_multiple": 8}, {"limits": Limits(8, whole_epochs=True)}])
def test_a_ramp_that_cannot_move_is_named(arguments):
    with pytest.warns(UserWarning, match="'100%:..1' never moves"):
        run_schedule("0:8 100%:..1", **arguments)
