"""`igo-timm plan`, against the runs that it previews."""

import json
import re

import pytest
from PIL import Image

from igo_timm.cli._main import main
from igo_timm.cli._yaml import read_yaml
from igo_timm.integrations.timm._preview import SCRIPT_FLAGS, preview_script
from tests.integrations.timm_kit import SCRIPT, run_real, script_names

pytestmark = pytest.mark.filterwarnings("ignore:The traded run has only", "ignore:The plan of .* replaces")
needs_script = pytest.mark.skipif(not SCRIPT, reason="IGO_TIMM_TRAIN_SCRIPT does not name timm's train.py")
RECIPE = "opt: adamw\nlr: 1e-3\nepochs: 20\nbatch_size: 64\nmin_lr: 1.0e-5\nmodel: résnet\n"


@pytest.fixture
def plan(tmp_path, capsys):
    def run(flags, text=RECIPE, encoding="utf-8"):
        (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
        code = main(["plan", *flags.replace("FILE", str(tmp_path / "my.yaml")).split()])
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return run


@needs_script
def test_the_defaults_are_the_scripts():
    script = vars(script_names()["parser"].parse_args([]))
    for name, (_, default) in SCRIPT_FLAGS.items():
        assert script.get(name) == default, name


@needs_script
@pytest.mark.parametrize(
    "flags",
    [
        "--opt igo_adamw --sched-on-updates --cooldown-epochs 1 --warmup-epochs 1 --grad-accum-steps 2",
        "--opt igo_sgd --sched multistep --decay-milestones 2 4 --decay-rate 0.3 --warmup-epochs 0",
        "--opt igo_shb --opt-kwargs method=trade --lr-base 1 --warmup-prefix --warmup-epochs 2",
        "--opt igo_shb --lr 0.1 --warmup-epochs 0 --grad-accum-steps 2",
        "--opt igo_qhm --lr 0.1 --warmup-epochs 0 --opt-kwargs method=momentum_batch nu=0.5 stages=4",
        "--opt sgd --sched igo --warmup-epochs 0 --grad-accum-steps 2 --opt-kwargs nesterov=False",
    ],
)
def test_the_preview_of_a_runs_args_yaml_is_that_run(plan, tmp_path, flags):
    run = run_real(f"--epochs 8 {flags}", tmp_path / "run", samples=94)
    command = f"-c {tmp_path / 'run/args.yaml'} --num-samples 94"
    assert re.findall(r"updates become (\d+)", plan(command))[-1] == str(len(run.updates))
    starts = {}
    for index, size in enumerate(run.sizes):
        starts[sum(run.sizes[:index])] = (size, pytest.approx(max(run.rates[index])))
    rows = json.loads(plan(f"{command} --json"))
    assert len(rows) > 2
    for row in rows:
        assert (row["batch_size"], row["lr"]) == starts[row["start"]]


def test_a_tuned_yaml_opens_with_the_headline(plan):
    assert plan("-c FILE --opt igo_adamw --num-samples 6400").startswith("2,000 updates become 1,")


def test_flags_override_the_yaml(plan, tmp_path):
    command = "-c FILE --opt igo_adamw --num-samples 6400"
    text = plan(f"{command} --world-size 2 --epochs 30 --max-batch-size 256 --plot {tmp_path / 'plan.png'}")
    assert text.startswith("1,500 updates become 1,150; the batch grows from 128 to 256\n")
    assert Image.open(tmp_path / "plan.png").format == "PNG"


def test_a_yaml_as_windows_saves_it_gives_the_same_preview(plan):
    command = "-c FILE --opt igo_adamw --num-samples 6400"
    saved = RECIPE.replace("\n", "\r\n").replace("20", "'20'")
    assert plan(command, saved, "utf-8-sig") == plan(command, saved, "utf-16") == plan(command)


def test_a_key_that_the_script_ignores_is_pointed_out(tmp_path):
    (tmp_path / "my.yaml").write_text("opt: igo_shb\nbatch-size: 8\n")
    with pytest.warns(UserWarning, match="ignores the key 'batch-size'"):
        run_schedule = preview_script(read_yaml(tmp_path / "my.yaml"), 50_000)
    assert run_schedule.baseline.first_batch == 128


def test_a_later_scripts_yaml_is_previewed_without_the_split():
    settings = {"opt": "igo_adamw", "batch_size": 4, "epochs": 1, "opt_kwargs": {"batch_schedule": "0:28"}}
    run_schedule = preview_script(settings | {"stop_epoch": None, "save_epochs": []}, 48)
    assert [update.size for update in run_schedule.timeline.updates()] == [28, 20]


def test_the_papers_plan_avoids_the_sizes_at_which_the_script_splits_an_update():
    run_schedule = preview_script({"opt": "igo_shb", "lr": 0.1, "batch_size": 256, "epochs": 200}, 50_000)
    for stage in run_schedule.plan:
        steps = stage.batch_size // 256
        last = 195 % steps  # In that update, the script steps at every multiple of its length.
        assert not any(done % last == 0 for done in range(195 - last + 2, 195))
    assert run_schedule.plan[-1].batch_size > 12_000


def test_repeated_augmentation_shortens_the_epoch_as_timms_sampler_does():
    settings = {"opt": "igo_shb", "batch_size": 8, "aug_repeats": 3, "epochs": 6}
    assert preview_script(settings, 1000, world_size=2).timeline.epoch_samples == 768


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("--opt admaw", "", "did you mean adamw?"),
        ("--min-lr 0.1", "", "only with -c FILE"),
        ("--opt adamw --sched cosine", "", "add --method trade"),
        ("-c FILE --opt igo_adamw", RECIPE, "give --num-samples"),
        ("-c FILE --num-samples 999", RECIPE, "add --opt igo_adamw"),
        ("-c FILE --num-samples 999 --opt igo_admaw", RECIPE, "did you mean igo_adamw?"),
        ("-c FILE --num-samples 999 --opt igo_shb", RECIPE, "cannot honour min_lr"),
        ("-c FILE --num-samples 999 --opt igo_shb", "sched: step", "cannot follow --sched step"),
        ("-c FILE --num-samples 999 --opt igo_sgd", "sched: cosin", "Unknown scheduler 'cosin'"),
        ("-c FILE --num-samples 999 --opt igo_sgd", "aug_repeats: 3", "--world-size"),
        ("-c FILE --num-samples 99 --opt igo_sgd", "lr: 0.1", "do not fill one batch of 128"),
        ("-c FILE --num-samples 999 --opt igo_sgd", "batch_schedule: '0:256'", "move it under opt_kwargs"),
        ("-c FILE --num-samples 999", "lr: 0,1", "lr must be a number, not '0,1'"),
        ("-c FILE --num-samples 999", "warmup_prefix: 'false'", "must be true or false"),
        ("-c FILE --num-samples 999", "- lr", "one `name: value` a line"),
        ("-c FILE --num-samples 999", "lr: [", "cannot read"),
        ("-c FILE.absent --num-samples 999", "", "cannot read"),
    ],
)
def test_a_mistake_is_named(plan, flags, text, message):
    error = plan(flags, text).splitlines()[-1]
    assert error.startswith("error:")
    assert message in error


def test_without_a_yaml_the_trade_is_our_trainers(plan):
    flags = "--opt igo_adamw --sched step --sched-kwargs decay_epochs=2 decay_rate=0.4 --epochs 4"
    text = plan(f"{flags} --batch-size 10 --num-samples 1004")
    assert text.startswith("400 updates become 280; the batch grows from 10 to 25\n")


def test_a_written_schedule_is_previewed_from_its_flag(plan):
    text = plan("--opt adamw --sched cosine --epochs 4 --batch-size 10 --batch-schedule 0:100,1ep:500")
    assert text.startswith("20,000 updates become 800; the batch grows from 100 to 500\n")


def test_a_long_table_is_shortened(plan):
    lines = plan("--epochs 10000").splitlines()
    assert (lines[22].split()[0], lines[23]) == ("9999", "The table shows 21 of the 10,000 stages.")


def test_json_keeps_a_long_table_whole(plan):
    assert len(json.loads(plan("--epochs 10000 --json"))) == 10_000
