"""The adapter for timm's train.py, against a loop that calls the factories in the script's order."""

import logging
import pickle
from types import SimpleNamespace

import pytest
import timm.optim
import timm.scheduler
import torch
from timm.utils import ModelEmaV3

from igo_timm import IGOError, make_plan
from igo_timm.theory import Plan
from tests.integrations.timm_contract import load, run_script, script_args

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:The plan of .* replaces", "ignore:The traded run has only"
)
SHAPE = {"epochs": 6, "stages": 6, "batch_size": 8, "batch_multiple": 4, "num_samples": 96}


def assert_follows(run, plan, micro_batch=4, epochs=6):
    assert {update.epoch for update in run.updates} == set(range(epochs))
    for update in run.updates:
        stage = plan[update.epoch * len(plan) // epochs]
        assert (update.lr, update.steps * micro_batch) == (pytest.approx(stage.lr), stage.batch_size)
        assert update.momentum in (None, stage.momentum)


def factories(args, **options):
    optimizer = timm.optim.create_optimizer_v2(torch.nn.Linear(2, 2), args.opt, lr=0.1)
    options = timm.scheduler.scheduler_kwargs(args) | options
    return optimizer, timm.scheduler.create_scheduler_v2(optimizer, **options)[0]


@pytest.mark.parametrize("on_updates", [False, True])
@pytest.mark.parametrize(
    ("opt", "sched", "settings"),
    [
        ("igo_shb", "cosine", {}),
        ("igo_shb", "igo", {"method": "momentum_batch"}),
        ("lookahead_igo_shb", "cosine", {"method": "momentum_batch"}),
        ("igo_qhm", "cosine", {"method": "lr_momentum", "nu": 0.5}),
        ("igo_nshb", "igo_nshb", {"stages": 3}),
        ("igo_shb", "cosine", {"noise_model": "temperature", "method": "batch"}),
        ("igo_shb", "cosine", {"target_shape": "cosine", "batch_shape": (1, 2, 4)}),
        ("igo_shb", "cosine", {"batch_multiple": 8, "max_batch_size": 20}),
        ("momentum", "igo", {"method": "momentum_batch"}),
        ("adamw", "igo", {"power": 0.5}),
    ],
)
def test_every_update_follows_the_plan(opt, sched, settings, on_updates):
    run = run_script(opt=opt, sched=sched, opt_kwargs=settings, sched_on_updates=on_updates)
    assert_follows(run, make_plan(optimizer=opt, **SHAPE | settings))


def test_the_batch_moves_in_micro_batches_of_all_processes():
    run = run_script(world_size=3)
    plan = make_plan(**SHAPE | {"batch_size": 24, "batch_multiple": 12, "num_samples": 288})
    assert_follows(run, plan, micro_batch=12)
    assert run.updates[-1].steps == 8
    assert run.args.grad_accum_steps == 2  # Handed back, for a second run on the same args.


def test_the_batch_stops_at_the_loaders_length():
    assert run_script(micro_batches=7, grad_accum_steps=3).updates[-1].steps == 7


def test_the_plan_each_stage_and_the_warm_up_are_logged(caplog):
    with caplog.at_level(logging.INFO), pytest.warns(UserWarning, match="replaces timm's default cosine"):
        run_script(warmup_epochs=5)
    plan, *stages = caplog.messages
    assert plan.startswith("72 updates become 48; the batch grows from 8 to 32")
    assert "Warm-up scales the plan's lr for 5 epochs" in plan
    assert stages[-1] == "From epoch 5 the batch is 32 (8 x 4); epochs count from 0."


def test_only_the_first_process_logs(caplog):
    with caplog.at_level(logging.INFO):
        run_script(rank=1, world_size=2)
    assert not caplog.messages


@pytest.mark.parametrize("on_updates", [False, True])
def test_warm_up_is_linear_in_samples(on_updates):
    run = run_script(warmup_epochs=5, warmup_lr=0.01, sched_on_updates=on_updates)
    plan = make_plan(**SHAPE)
    for epoch in range(6):
        for index, update in enumerate(update for update in run.updates if update.epoch == epoch):
            done = epoch + on_updates * min(index * update.steps, 23) / 24
            assert update.lr == pytest.approx(plan[epoch].lr * min(1, 0.1 + 0.9 * done / 5))


def test_the_scripts_extra_update_stays_in_its_stage():
    run = run_script(micro_batches=23, sched_on_updates=True)
    assert sum(update.epoch == 5 for update in run.updates) == 5  # 23 micro-batches, 7 at a time.
    assert len({update.lr for update in run.updates if update.epoch == 5}) == 1


@pytest.mark.parametrize("warm", [False, True])
def test_ema_keeps_its_horizon_in_samples(warm):
    stock = ModelEmaV3(torch.nn.Linear(1, 1), decay=0.99, use_warmup=warm)
    run = run_script(model_ema=True, model_ema_warmup=warm, opt_kwargs={"batch_shape": (1, 2, 4)})
    starting_batches = 0
    for update in run.updates:
        starting_batches += update.steps // 2
        assert update.ema_decay == pytest.approx(stock.get_decay(starting_batches) ** (update.steps / 2))
    assert starting_batches == 72


def test_an_ema_that_cannot_be_found_is_refused():
    with pytest.raises(IGOError, match=r"ModelEmaV3 was not found.*supports timm"):
        factories(script_args(model_ema=True), updates_per_epoch=12)


@pytest.mark.parametrize("on_updates", [False, True])
@pytest.mark.parametrize("opt", ["igo_shb", "lookahead_igo_shb"])
def test_resuming_from_any_epoch_continues_the_run(opt, on_updates):
    flags = {"opt": opt, "sched_on_updates": on_updates, "warmup_epochs": 3}
    flags |= {"opt_kwargs": {"method": "momentum_batch"}, "model_ema": True, "model_ema_warmup": True}
    whole = run_script(**flags)
    for epoch, checkpoint in enumerate(whole.checkpoints[:-1]):
        resumed = run_script(resume=checkpoint, **flags)
        assert resumed.updates == [update for update in whole.updates if update.epoch > epoch]
        assert torch.equal(resumed.model.weight, whole.model.weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"opt_kwargs": {"method": "lr"}}, "method was lr_batch, now lr"),
        ({"opt_kwargs": {"nu": 0.2}}, "nu is 0.2, but the optimizer's is 0.7"),
        ({"epochs": 12}, "epochs was 6, now 12. To go on, give --epochs 6. To"),
        ({"lr": 0.2}, "give --lr 0.1"),
        ({"opt": "igo_shb"}, "give --opt igo_qhm"),
    ],
)
def test_resuming_under_another_plan_is_refused(change, message):
    checkpoint = run_script(opt="igo_qhm").checkpoints[2]
    flags = {"opt": "igo_qhm", "resume": checkpoint} | change
    with pytest.raises(IGOError, match=message):
        run_script(**flags)
    assert run_script(no_resume_opt=True, **flags).updates[0].epoch == 3


def test_resuming_with_the_checkpoints_grown_accumulation_is_refused():
    checkpoint = run_script().checkpoints[4]
    with pytest.raises(IGOError, match=r"was 8, now 20.* --grad-accum-steps x processes 8"):
        run_script(resume=checkpoint, grad_accum_steps=load(checkpoint)["args"].grad_accum_steps)


def test_resuming_may_split_the_starting_batch_differently():
    resumed = run_script(resume=run_script().checkpoints[4], batch_size=2, world_size=2)
    assert resumed.updates[0].steps == 8


@pytest.fixture(scope="module")
def checkpoint():
    return run_script().checkpoints[2]


def test_a_checkpoint_holds_its_plan(checkpoint):
    stored = load(checkpoint)["optimizer"]["param_groups"][0]["igo"]["plan"]
    assert Plan.from_dict(stored) == make_plan(**SHAPE)


def test_a_resume_that_rounds_otherwise_is_pointed_out(checkpoint):
    with pytest.warns(UserWarning, match="batch_size in stage 1 was 8, now 10"):
        run_script(resume=checkpoint, micro_batches=48, batch_size=2, grad_accum_steps=4)


def test_a_hold_as_long_as_all_stages_but_one_still_falls():
    run = run_script(epochs=10, opt_kwargs={"method": "lr", "target_shape": "hold", "hold": 0.9})
    rates = {update.epoch: update.lr for update in run.updates}
    assert list(rates.values()) == pytest.approx([0.1] * 9 + [0.1 * 0.5**0.9])


def test_a_resume_flag_that_restored_no_optimizer_does_not_warn():
    optimizer, _ = factories(script_args(resume="weights.pth"), updates_per_epoch=12)
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_resuming_into_or_out_of_a_plan_warns():
    with pytest.warns(UserWarning, match="not made under a plan"):
        run_script(resume=run_script(opt="shb").checkpoints[2])
    with pytest.warns(UserWarning, match="goes on without it"):
        run_script(resume=run_script().checkpoints[2], opt="shb")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sched": "step"}, "--sched step"),
        ({"min_lr": 1e-6}, "--min-lr"),
        ({"warmup_prefix": True}, "--warmup-prefix"),
        ({"cooldown_epochs": 10}, "--cooldown-epochs"),
        ({"lr_noise": [0.4, 0.9]}, "--lr-noise"),
        ({"lr_cycle_mul": 2.0}, "--lr-cycle-mul"),
        ({"lr_cycle_decay": 0.8}, "--lr-cycle-decay"),
        ({"lr_cycle_limit": 2}, "--lr-cycle-limit"),
        ({"lr_k_decay": 2.0}, "--lr-k-decay"),
        ({"min_lr": 1e-6, "cooldown_epochs": 10}, "--min-lr.*--cooldown-epochs"),
        ({"naflex_loader": True}, "--naflex-loader"),
        ({"train_img_sizes": [16, 32]}, "--train-img-sizes"),
        ({"opt_kwargs": {"stages": 12}}, "stages must divide --epochs 6"),
        ({"opt_kwargs": {"stages": 4}}, "stages must divide --epochs 6"),
        ({"opt_kwargs": {"batch_multiple": 6}}, "a multiple of 4"),
        ({"opt_kwargs": {"batch_size": 16}}, "the script decides batch_size"),
        ({"opt_kwargs": {"variance": "auto"}}, "variance=auto"),
        ({"opt": "adamw", "opt_kwargs": {"method": "lr"}}, "need --sched igo"),
    ],
)
def test_what_a_plan_cannot_honour_is_refused_by_name(flags, message):
    with pytest.raises(IGOError, match=message):
        run_script(**flags)


def test_a_scheduler_that_the_script_never_steps_stops_the_run():
    optimizer, _ = factories(script_args(), updates_per_epoch=12)
    with pytest.raises(IGOError, match="not following the plan"):
        [optimizer.step() for _ in range(24)]


def test_a_script_that_escapes_the_adapter_stops_at_its_first_update():
    args = script_args()
    cosine = timm.optim.create_optimizer_v2(torch.nn.Linear(2, 2), args.opt, lr=0.1)
    timm.scheduler.CosineLRScheduler(cosine, t_initial=6)
    del args.grad_accum_steps  # As if a newer script had renamed it.
    fixed_batch, _ = factories(args, updates_per_epoch=12)
    with pytest.warns(UserWarning, match="without its plan"), pytest.raises(IGOError, match="supports timm"):
        cosine.step()
    with pytest.raises(IGOError, match=r"could not attach.*supports timm"):
        fixed_batch.step()


def test_a_script_that_reads_the_accumulation_only_once_is_stopped():
    def train(updates):
        for _ in range(updates):
            optimizer.step()

    optimizer, scheduler = factories(script_args(), updates_per_epoch=12)
    train(12)
    scheduler.step(5)
    with pytest.raises(IGOError, match="not following the plan"):
        train(12)


def test_args_that_do_not_set_the_batch_are_left_alone():
    args = SimpleNamespace(opt="igo_shb", sched="igo", epochs=6, warmup_epochs=0, batch_size=32)
    before = vars(args).copy()
    optimizer, scheduler = factories(args, updates_per_epoch=12)
    scheduler.step(5)
    with pytest.warns(UserWarning, match="nothing reads"):
        optimizer.step()
    assert vars(args) == before


def test_scheduler_kwargs_stay_plain_data():
    assert type(timm.scheduler.scheduler_kwargs(script_args(opt="sgd"))["sched"]) is str
    assert type(pickle.loads(pickle.dumps(timm.scheduler.scheduler_kwargs(script_args())))["sched"]) is str


def test_adam_sized_settings_warn_with_advice_that_works():
    with pytest.warns(UserWarning, match=r"lr 0.0005 .*weight decay 0.05 .*--opt adamw --sched igo"):
        run_script(lr=5e-4, weight_decay=0.05)
    run_script(lr=5e-4, weight_decay=0.05, opt="adamw", sched="igo")


@pytest.mark.parametrize("opt", ["igo_shb", "shb"])
def test_method_trade_keeps_the_noise_of_the_scripts_schedule(opt):
    flags = {"sched": "step", "decay_epochs": 2, "decay_rate": 0.5, "min_lr": 1e-4}
    run = run_script(opt=opt, opt_kwargs={"method": "trade"}, **flags)
    assert [(update.lr, update.steps) for update in run.updates] == [
        (0.1, steps) for steps in (2, 4, 8) for _ in range(2 * 24 // steps)
    ]
    assert run.args.grad_accum_steps == 2


def test_a_fork_that_cannot_follow_the_trade_is_stopped():
    with pytest.raises(IGOError, match="loader_train, which was not found"):
        factories(script_args(opt="igo_adamw"), updates_per_epoch=12)
    optimizer, _ = factories(script_args(opt="igo_adamw"))
    with pytest.raises(IGOError, match="could not attach"):
        optimizer.step()
    optimizer, scheduler = factories(script_args(opt="igo_adamw", grad_accum_steps=1), updates_per_epoch=24)
    scheduler.step(5)
    with pytest.raises(IGOError, match="not following the plan"):
        [(optimizer.step(), scheduler.step_update(done + 1, 1.0)) for done in range(24)]
    scheduler.step(0)
    optimizer.step()
    with pytest.raises(IGOError, match=r"must call scheduler\.step_update"):
        optimizer.step()


@pytest.mark.parametrize(
    "flag",
    [{"decay_milestones": [30, 60]}, {"decay_epochs": 30}, {"decay_rate": 0.5}, {"patience_epochs": 3}],
)
def test_a_flag_of_the_replaced_schedule_is_pointed_out(flag):
    with pytest.warns(UserWarning, match=f"--{next(iter(flag)).replace('_', '-')} will have no effect"):
        run_script(**flag)


@pytest.mark.parametrize("opt", ["igo_shb", "igo_adamw"])
@pytest.mark.parametrize(
    ("backend", "mode"), [("inductor", "reduce-overhead"), ("inductor", "max-autotune"), ("cudagraphs", None)]
)
def test_cuda_graphs_are_refused_where_accumulation_would_start_in_mid_run(opt, backend, mode):
    flags = {"opt": opt, "torchcompile": backend, "torchcompile_mode": mode, "grad_accum_steps": 1}
    with pytest.raises(IGOError, match=f"{mode or backend} replays CUDA graphs"):
        run_script(device="cuda", **flags)
    with pytest.warns(UserWarning, match="On a GPU this run would be refused"):
        run_script(device="cpu", **flags)
    run_script(device="cuda", opt_kwargs={"max_batch_size": 4}, **flags)
    run_script(
        device="cuda",
        **flags | {"torchcompile": "inductor", "torchcompile_mode": "max-autotune-no-cudagraphs"},
    )
