"""timm's own train.py under the trade. These tests run when IGO_TIMM_TRAIN_SCRIPT names a copy of it."""

import csv
import itertools
import logging
import math
import subprocess
import sys
import unittest
from pathlib import Path

import pytest
import torch
from timm.scheduler import CosineLRScheduler
from timm.utils import NativeScaler
from torch.nn.functional import cross_entropy

from igo_timm import IGOError
from igo_timm.integrations.timm._preview import preview_script
from tests.integrations.timm_kit import MENDING, SCRIPT, epoch_data, load, new_model, run_real

pytestmark = [
    pytest.mark.skipif(not SCRIPT, reason="IGO_TIMM_TRAIN_SCRIPT does not name timm's train.py"),
    pytest.mark.filterwarnings("ignore:The traded run has only"),
]
RUN = "--lr 0.02 --weight-decay 0.05 --epochs 8 --warmup-epochs 2"
EMA = "--model-ema --model-ema-decay 0.95 --model-ema-warmup"


def script_in(parent):
    """Return a function that runs the script, each time into a new folder under `parent`."""
    names = map(str, itertools.count())

    def run(flags, **options):
        folder = parent / next(names)
        result = run_real(f"{RUN} {flags}", folder, **options)
        result.folder = folder
        result.resume = lambda epoch: f"--resume {folder}/checkpoint-{epoch}.pth.tar"
        return result

    return run


@pytest.fixture
def script(tmp_path):
    return script_in(tmp_path)


@pytest.fixture(scope="module")
def shared_script(tmp_path_factory):
    """Runs the script for several tests to look at. The run has our log's lines as `messages`."""
    run_script = script_in(tmp_path_factory.mktemp("shared"))

    def run(flags, **options):
        with unittest.TestCase().assertLogs("igo_timm", logging.INFO) as logs:
            result = run_script(flags, **options)
        result.messages = [record.getMessage() for record in logs.records]
        return result

    return run


def assert_same_weights(one, other, atol=0):
    torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=atol)


@pytest.mark.parametrize("on_updates", ["", "--sched-on-updates"])
@pytest.mark.parametrize(
    ("opt", "flags"),
    [
        ("adamw", f"--min-lr 1e-3 --cooldown-epochs 2 --warmup-prefix {EMA}"),
        ("sgd", "--epochs 3 --lr-cycle-limit 2 --lr-cycle-mul 2 --lr-k-decay 1.5 --grad-accum-steps 5"),
        ("lamb", "--sched tanh --lr-noise 0.3 0.9 --layer-decay 0.5 --clip-grad 0.1"),
        ("rmsproptf", "--sched step --decay-epochs 2.4 --decay-rate 0.5 --warmup-epochs 0"),
        ("lookahead_adam", "--sched multistep --decay-milestones 3 5 --grad-accum-steps 2"),
        ("shb", "--sched poly --decay-rate 2"),
        ("nadamw", "--sched wsd --decay-epochs 3"),
        ("adamw", "--sched rsqrt --decay-epochs 0.25"),
        ("momentum", "--sched constant --layer-decay 0.5"),
    ],
)
@pytest.mark.filterwarnings("ignore:SHB was given")
def test_at_the_starting_batch_a_traded_run_is_the_stock_run(script, opt, flags, on_updates):
    stock = script(f"--opt {opt} {flags} {on_updates}", samples=48)
    name = f"igo_{opt}".replace("igo_lookahead", "lookahead_igo")
    traded = script(
        f"--opt {name} {flags} {on_updates} --opt-kwargs method=trade max_batch_size={stock.sizes[0]}",
        samples=48,
    )
    assert "igo" in load(traded.folder / "last.pth.tar")["optimizer"]["param_groups"][0]
    assert (traded.sizes, traded.rates, traded.decays) == (stock.sizes, stock.rates, stock.decays)
    assert_same_weights(traded, stock)


def test_without_a_schedule_a_traded_run_is_the_stock_run(script):
    """The stock script fails on its own log line here, so that is taken out."""
    flags, edit = "--sched none --layer-decay 0.5", ("if lr_scheduler.t_in_epochs", "if True")
    stock, traded = script(f"--opt adamw {flags}", edits=[edit]), script(f"--opt igo_adamw {flags}")
    assert traded.rates == stock.rates
    assert_same_weights(traded, stock)


def test_a_split_window_at_the_starting_batch_is_split_as_in_the_stock_run(script, caplog):
    flags = f"--grad-accum-steps 7 {EMA}"
    capped = f"{flags} --opt igo_adamw --opt-kwargs max_batch_size=28"
    with caplog.at_level(logging.INFO):
        stock, traded = script(f"{flags} --opt adamw", samples=48), script(capped, samples=48)
    assert "there, 24 updates become 24" in caplog.text
    assert (traded.sizes, traded.rates, traded.decays) == ([28, 12, 8] * 8, stock.rates, stock.decays)
    assert_same_weights(traded, stock)

    # The oracle's one exception: the extra update moves the stock schedule a step ahead for two updates.
    stock = script(f"{flags} --opt adamw --sched-on-updates", samples=48)
    traded = script(f"{capped} --sched-on-updates", samples=48)
    assert traded.rates[1::3] == traded.rates[2::3] == stock.rates[1::3]
    assert traded.rates[3::3] == stock.rates[2:-1:3]


def plain_loop(opt, samples, first, batches, on_updates):
    """The trade's rules by hand, with each update's samples in one forward pass."""
    model, per_epoch = new_model(), math.ceil(samples / first)
    params = list(model.parameters())
    unit = per_epoch if on_updates else 1
    cosine = CosineLRScheduler(
        torch.optim.SGD(params, lr=0.02), 8 * unit, warmup_t=2 * unit, warmup_lr_init=1e-5
    )
    means, squares = ([torch.zeros_like(param) for param in params] for _ in range(2))
    average, steps = [param.detach().clone() for param in params], 0
    for epoch, batch in enumerate(batches):
        images, labels = epoch_data(epoch, samples)
        for start in range(0, samples, batch):
            end = min(start + batch, samples)
            stock_updates = per_epoch if end == samples else end / first
            growth = min(batch / first, stock_updates - start / first)
            lr = cosine._get_lr(epoch * per_epoch + start // first if on_updates else epoch)[0]
            loss = cross_entropy(model(images[start:end]), labels[start:end])
            steps, fresh = steps + 1, max(0, 1 - 1 / growth)
            done = epoch * per_epoch + math.ceil(stock_updates) - 1
            decay = min(0.95, 1 - (1 + done) ** (-2 / 3)) ** growth
            rows = zip(params, torch.autograd.grad(loss, params), means, squares, average, strict=True)
            for param, grad, mean, square, averaged in rows:
                weights, weight_decay = param.data, 0.05 * (param.ndim > 1)
                if opt == "momentum":
                    grad = grad + weight_decay * weights
                    weights -= lr * growth * 10 * mean.lerp_(grad, 0.1).lerp(grad, 0.15 * fresh)
                else:
                    grad = grad * growth**0.5
                    mean.lerp_(grad, 0.1), square.lerp_(grad**2, 0.01)
                    step = (mean / (1 - 0.9**steps)).lerp(grad, 0.5 * fresh)
                    step /= (square / (1 - 0.99**steps)).sqrt() + 1e-8
                    weights -= lr * growth * weight_decay * weights + lr * growth**0.5 * step
                averaged.lerp_(weights, 1 - decay)
    return params, average


@pytest.mark.parametrize("edits", [[], MENDING], ids=["1.0.29", "mended"])
@pytest.mark.parametrize(
    ("opt", "steps", "on_updates", "batches"),
    [
        ("adamw", 1, False, [4, 4, 4, 4, 4, 8, 16, 16]),
        ("adamw", 2, True, [8, 8, 8, 8, 12, 20, 28, 28]),
        ("momentum", 2, False, [8, 8, 8, 8, 12, 20, 28, 28]),
    ],
)
def test_a_growing_run_is_the_plain_loops(script, opt, steps, on_updates, batches, edits):
    if edits and steps == 2:  # The older script would split an update of 24 or 32, so it stays under them.
        batches = [*batches[:-3], 24 if on_updates else 20, 32, 32]
    flags = f"--opt igo_{opt} --opt-betas 0.9 0.99 --grad-accum-steps {steps} {EMA}"
    run = script(f"{flags} {'--sched-on-updates' * on_updates}", samples=92, edits=edits)
    assert run.sizes == [min(batch, 92 - start) for batch in batches for start in range(0, 92, batch)]
    params, average = plain_loop(opt, 92, 4 * steps, batches, on_updates)
    torch.testing.assert_close(list(run.weights.values()), params, rtol=0, atol=1e-12)
    saved = load(run.folder / "last.pth.tar")["state_dict_ema"]
    torch.testing.assert_close(list(saved.values()), average, rtol=0, atol=1e-12)


@pytest.fixture(scope="module")
def capped_run(shared_script):
    return shared_script("--opt igo_sgd --opt-kwargs max_batch_size=32", samples=92)


def test_the_log_opens_with_the_headline(capped_run):
    first = capped_run.messages[0]
    assert first.startswith(f"184 updates become {len(capped_run.updates)}; the batch grows from 4 to 28\n")
    assert "The batch stays under 32" in first


def test_the_log_tells_when_the_batch_grows(capped_run):
    assert capped_run.messages[-1] == "From epoch 7 the batch is 28 (7 x 4); epochs count from 0."


def test_the_summary_holds_a_whole_batchs_rate(capped_run):
    with (capped_run.folder / "summary.csv").open() as file:
        assert (
            float(list(csv.DictReader(file))[-1]["lr"]) == capped_run.rates[-2][0] > capped_run.rates[-1][0]
        )


@pytest.mark.parametrize("mode", ["norm", "value", "agc"])
def test_the_clipping_threshold_falls_with_the_root_of_the_growth(script, monkeypatch, mode):
    thresholds = []
    monkeypatch.setattr("timm.utils.dispatch_clip_grad", lambda _, value, mode: thresholds.append(value))
    flags = f"--opt igo_adamw --epochs 2 --clip-grad 0.5 --clip-mode {mode} --recovery-interval 1"
    run = script(f"{flags} --opt-kwargs batch_schedule=0:4,1ep:16 rescale=True", samples=40)
    assert thresholds == pytest.approx([0.5] * 10 + [0.25, 0.25, 0.5 / 2**0.5])
    assert {load(path)["args"].clip_grad for path in run.folder.glob("*.pth.tar")} == {0.5}


def test_a_cosine_takes_at_most_70_percent_of_the_updates(script):
    run = script("--opt igo_adamw --epochs 30 --warmup-epochs 0 --val-interval 30", samples=96)
    assert len(run.updates) <= 0.7 * 30 * 24


def test_a_step_that_the_loss_scaler_skips_leaves_the_rest_in_place(script):
    class Overflowing(NativeScaler):
        calls = 0

        def __call__(self, loss, *args, need_update, **kwargs):
            self.calls += need_update
            skips = need_update and self.calls % 7 == 1
            super().__call__(loss * (math.inf if skips else 1), *args, need_update=need_update, **kwargs)

    flags = f"--opt igo_adamw --sched-on-updates {EMA}"
    whole = script(flags)
    edit = ("    loss_scaler = None\n", "    loss_scaler = NativeScaler(device='cpu')\n")
    skipping = script(flags, edits=[edit], NativeScaler=Overflowing)
    assert skipping.rates == [rates for index, rates in enumerate(whole.rates) if index % 7]
    assert skipping.decays == whole.decays


@pytest.mark.parametrize(
    "flags",
    ["--opt igo_adamw --sched-on-updates --layer-decay 0.5", "--opt lookahead_igo_rmsproptf --lr 1e-3"],
)
def test_resuming_is_exact(script, flags):
    whole = script(f"{flags} {EMA}", samples=92)
    for epoch in (1, 5, 6):
        resumed = script(f"-c {whole.folder}/args.yaml {flags} {whole.resume(epoch)}", samples=92)
        count = len(resumed.updates)
        assert sum(resumed.sizes) == (7 - epoch) * 92
        assert (resumed.rates, resumed.decays) == (whole.rates[-count:], whole.decays[-count:])
        assert_same_weights(resumed, whole)


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    return script_in(tmp_path_factory.mktemp("stock"))("--opt adamw")


@pytest.fixture(scope="module")
def traded_run(shared_script):
    return shared_script("--opt igo_adamw")


@pytest.fixture(scope="module")
def switched_run(shared_script, stock_run):
    return shared_script(f"--opt igo_adamw {stock_run.resume(5)}")


def test_a_stock_checkpoint_from_before_the_batch_grows_resumes_into_the_traded_run(
    script, stock_run, traded_run
):
    assert_same_weights(script(f"--opt igo_adamw {stock_run.resume(3)}"), traded_run)


def test_a_later_stock_checkpoint_joins_the_trade(traded_run, switched_run):
    left = len(switched_run.updates)
    assert f"192 updates become {6 * 24 + left};" in "\n".join(switched_run.messages)
    assert switched_run.rates == traded_run.rates[-left:]


def test_a_run_that_joined_the_trade_resumes_again(script, switched_run):
    assert_same_weights(script(f"--opt igo_adamw {switched_run.resume(6)}"), switched_run)


def test_a_run_may_be_lengthened_or_branched(script):
    flags = "--opt igo_adamw --sched wsd --decay-epochs 3"
    first = script(flags)
    for epochs in (7, 10):
        changed = f"{flags} --epochs {epochs}"
        assert_same_weights(script(f"{changed} {first.resume(3)}"), script(changed))


@pytest.mark.parametrize(
    ("change", "sizes", "said"),
    [
        ("--epochs 9", [16] * 12, "total_samples was 768, now 864"),
        ("--grad-accum-steps 2", [32] * 3, "batch_size was 4, now 8"),
        ("-b 2", [8] * 12, "batch_size was 4, now 2"),
        ("--opt-kwargs max_batch_size=8", [8] * 12, "max_batch_size was None, now 8"),
        ("--opt-kwargs batch_schedule=0:48", [48] * 2, "The batch goes from 16 to 48"),
    ],
)
def test_what_lies_ahead_follows_todays_settings(script, caplog, change, sizes, said):
    first = script("--opt igo_adamw")
    resumed = script(f"--opt igo_adamw {first.resume(6)} {change}")
    assert resumed.sizes == sizes
    assert said in caplog.text
    epochs = load(resumed.folder / "last.pth.tar")["optimizer"]["param_groups"][0]["igo"]["epochs"]
    assert sum(row["updates"] for row in epochs[7:]) == len(resumed.sizes)
    assert sum(row["updates"] for row in epochs[:7]) == len(first.sizes) - 6


def test_a_resumed_micro_batch_may_exceed_an_earlier_batch(script):
    resumed = script(f"--opt igo_adamw {script('--opt igo_adamw').resume(6)} -b 8")
    assert resumed.sizes == [32] * 3


def test_a_plain_checkpoints_own_batch_is_what_a_resumed_run_starts_from(script, caplog):
    stock = script("--opt adamw")
    with caplog.at_level(logging.INFO):
        resumed = script(f"--opt igo_adamw {stock.resume(1)} -b 8")
    assert "The batch goes from 4 to 8" in caplog.text
    assert f"updates become {2 * 24 + len(resumed.updates)};" in caplog.text


def test_a_mended_script_runs_the_sizes_that_the_older_one_splits(script, caplog):
    with caplog.at_level(logging.INFO):
        flags = "--opt igo_adamw --epochs 3 --grad-accum-steps 7 --opt-kwargs batch_schedule=0:28,1ep:56"
        run = script(flags, edits=MENDING)
    assert run.sizes == [28, 28, 28, 12, 56, 40, 56, 40]
    assert "12 updates become 8;" in caplog.text
    assert "splits" not in caplog.text


def test_a_written_schedule_equals_a_plain_loop_whether_whole_or_resumed(script, caplog):
    flags = "--opt igo_shb --lr 0.1 --weight-decay 0 --grad-accum-steps 2 --sched-on-updates --epochs 4"
    flags += " --warmup-epochs 0 --opt-kwargs batch_schedule=0:4,0.5ep:24,75%:16"
    with caplog.at_level(logging.INFO):
        whole = script(flags)
    assert "'0.5ep:24' moves to 1ep" in caplog.text
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for epoch, batch in enumerate([4, 24, 24, 16]):
        images, labels = epoch_data(epoch, 96)
        for start in range(0, 96, batch):
            optimizer.param_groups[0]["lr"] = (
                0.1 * math.cos(math.pi / 2 * (12 * epoch + start // 8) / 48) ** 2
            )
            optimizer.zero_grad()
            cross_entropy(model(images[start : start + batch]), labels[start : start + batch]).backward()
            optimizer.step()
    for run in (whole, script(f"{flags} {whole.resume(1)}")):
        torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_a_written_schedule_follows_a_plateau(script):
    flags = "--sched plateau --patience-epochs 0 --warmup-epochs 0 --lr 30"
    plain, ours = script(f"--opt sgd {flags}"), script(f"--opt sgd {flags} --opt-kwargs batch_schedule=0:4")
    assert ours.rates == plain.rates
    assert ours.rates[-1][0] < 30


def test_a_change_that_the_checkpoint_would_override_is_refused_with_what_to_type(script):
    resume = f"--opt igo_adamw {script('--opt igo_adamw').resume(6)}"
    for change, message in (
        ("--epochs 5", "has trained on 672 samples, and this run has only 480"),
        ("--lr 0.01", "lr was 0.02, now 0.01. To go on, give --lr 0.02"),
        ("--weight-decay 0.1", "give --weight-decay 0.05"),
        ("--opt-kwargs method=lr --sched igo", "give --opt-kwargs method=trade"),
    ):
        with pytest.raises(IGOError, match=message):
            script(f"{resume} {change}")
    assert script(f"{resume} --epochs 12 --no-resume-opt").updates
    with pytest.raises(IGOError, match="method was lr_batch, now trade"):
        script(f"--opt igo_adamw {script('--opt adamw --sched igo').resume(6)}")


def test_a_traded_checkpoint_holds_an_ordinary_optimizer(script):
    traded, stock = script("--opt igo_adamw"), script("--opt adamw")
    with pytest.warns(UserWarning, match="goes on without it"):
        left = script(f"--opt adamw {traded.resume(6)}")
    assert (left.sizes, left.rates) == (stock.sizes[-24:], stock.rates[-24:])
    for group, own in zip(left.updates[0].groups, stock.updates[0].groups, strict=True):
        assert (group["weight_decay"], group["betas"]) == (own["weight_decay"], own["betas"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sched plateau", "its rates depend on how the run goes"),
        ("--sched igo", "follows one of timm's schedules"),
        (
            "--opt-kwargs batch_schedule=0:4,1ep:10",
            "'1ep:10' has a size that this loop cannot make.*Use 8 or 12",
        ),
        ("--opt-kwargs batch_schedule=0:4,1ep:56", "ends an epoch in one update. Use 48 or"),
        ("--opt-kwargs batch_multiple=6", "a multiple of 4"),
        ("--opt igo_shb --sched step --lr 0.1 --weight-decay 0", "add --opt-kwargs method=trade"),
    ],
)
@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_what_the_trade_cannot_follow_is_refused(script, flags, message):
    with pytest.raises(IGOError, match=message):
        script(f"--opt igo_adamw {flags}")


def test_two_processes_make_the_run_of_one(script, tmp_path):
    flags = f"--opt igo_adamw --sched-on-updates --grad-accum-steps 2 {EMA} -j 0"
    done = subprocess.run(
        [sys.executable, "-m", "tests.integrations.timm_kit", tmp_path, f"{RUN} {flags} -b 2"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    alone = script(flags)
    assert done.stderr.count(f"96 updates become {len(alone.updates)};") == 1
    settings = {"opt": "igo_adamw", "batch_size": 2, "grad_accum_steps": 2, "sched_on_updates": True}
    preview = preview_script(settings | {"epochs": 8, "warmup_epochs": 2, "lr": 0.02}, 191, world_size=2)
    for rank in range(2):
        sizes, rates, decays, weights = torch.load(tmp_path / f"repeatable-{rank}.pt")
        assert ([2 * size for size in sizes], rates, decays) == (alone.sizes, alone.rates, alone.decays)
        torch.testing.assert_close(weights, alone.weights, rtol=0, atol=1e-12)
        sizes, *_ = torch.load(tmp_path / f"own-{rank}.pt")
        assert [2 * size for size in sizes] == [update.size for update in preview.timeline.updates()]
