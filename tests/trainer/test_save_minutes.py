import itertools
import os
import signal

import pytest

from igo_timm._errors import Interrupted
from igo_timm.trainer._folder import read_metrics
from tests.trainer.test_resume import assert_same_run
from tests.trainer.toys import train_net

RUN = {"stateful": True, "epochs": 4, "method": "constant", "batch_size": 52}  # Two passes an epoch.
RARELY = RUN | {"save_minutes": 60, "resume": "auto"}


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def every_epoch(toy_images, tmp_path_factory):
    """A run that saves each epoch, and whose best epoch is not its last."""
    run = train_net(toy_images, tmp_path_factory.mktemp("plain"), **RUN)
    assert max(run.metrics, key=lambda row: row["eval_top1"])["epoch"] < 2
    return run.output


@pytest.fixture(scope="module")
def saved_rarely(toy_images, tmp_path_factory):
    return train_net(toy_images, tmp_path_factory.mktemp("rarely"), **RARELY).output


def test_only_the_end_is_saved(saved_rarely):
    assert [path.stem for path in (saved_rarely / "checkpoints").glob("*.json")] == ["000000008"]


def test_the_best_epoch_is_kept_without_its_save(saved_rarely, every_epoch):
    assert_same_run(saved_rarely, every_epoch)
    assert (saved_rarely / "best/README.md").read_text() == (every_epoch / "best/README.md").read_text()


def test_an_epoch_is_saved_once_the_time_has_passed(toy_images, tmp_path, monkeypatch):
    now, saved = [0.0], []

    def pass_a_minute(row, model):
        now[0] += 60
        saved.append(len(read_metrics(tmp_path)))

    monkeypatch.setattr("igo_timm.trainer._loop.time.monotonic", lambda: now[0])
    train_net(toy_images, tmp_path, on_epoch=pass_a_minute, **RUN | {"epochs": 6, "save_minutes": 2})
    assert saved == [0, 0, 3, 3, 5, 6]


@pytest.mark.parametrize("call", [6, 7], ids=["at an epoch's end", "within an epoch"])
def test_a_signal_saves_the_epochs_that_were_held(toy_images, tmp_path, every_epoch, call):
    run = tmp_path / "run"
    with pytest.raises(Interrupted):
        train_net(toy_images, run, signal=(call, signal.SIGTERM), **RARELY)
    train_net(toy_images, tmp_path / "three", **RUN | {"epochs": 3})
    assert_same_run(run, tmp_path / "three")
    train_net(toy_images, run, **RARELY)
    assert_same_run(run, every_epoch)


def test_a_kill_at_any_write_loses_nothing(toy_images, tmp_path, every_epoch, monkeypatch):
    replace = os.replace
    for fatal in itertools.count():
        run, writes = tmp_path / str(fatal), itertools.count()

        def dying_replace(source, target, fatal=fatal, writes=writes):
            if target.name not in ("README.md", "preprocessing.json") and next(writes) == fatal:
                raise Killed
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", dying_replace)
            try:
                train_net(toy_images, run, checkpoint_updates=7, **RARELY)
                break
            except Killed:
                pass
        train_net(toy_images, run, **RARELY)
        assert_same_run(run, every_epoch)
    assert fatal > 10
