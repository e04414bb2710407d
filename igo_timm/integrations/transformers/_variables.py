"""The IGO_TIMM_* variables, which give a config to a Trainer in a script that never imports igo_timm."""

import difflib
import functools
import os
from typing import Any

from igo_timm._errors import IGOError
from igo_timm.plan._config import SETTING_NAMES, IGOConfig

_PREFIX = "IGO_TIMM_"
_SETTINGS = {_PREFIX + name.upper(): name for name in SETTING_NAMES}
_DRY_RUN = "IGO_TIMM_DRY_RUN"
# The last two are read by the tests.
_NO_SETTINGS = (_DRY_RUN, "IGO_TIMM_AUTOLOAD", "IGO_TIMM_CIFAR100", "IGO_TIMM_TRAIN_SCRIPT")
_TRUTH = {"1": True, "true": True, "0": False, "false": False}


def config_from_variables() -> IGOConfig | None:
    """Return the config that the variables give, or None if none of them is set."""
    given = _given()
    if not given:
        return None
    try:
        return IGOConfig(**{_SETTINGS[name]: _parsed(_SETTINGS[name], text) for name, text in given.items()})
    except IGOError as error:
        raise IGOError(f"cannot follow {variables_text()}: {error}") from None


def wants_dry_run() -> bool:
    """Return whether IGO_TIMM_DRY_RUN asks for a few timed updates in place of the run."""
    text = os.environ.get(_DRY_RUN, "").strip().lower() or "0"
    if text not in _TRUTH:
        raise IGOError(f"{_DRY_RUN} must be 1 or 0, not {text!r}")
    return _TRUTH[text]


def variables_text() -> str:
    """Return the variables that are set, as a shell would take them."""
    return " ".join(
        f'{name}="{text}"' if " " in text else f"{name}={text}" for name, text in _given().items()
    )


def attach_to_every_trainer(trainer_class: Any) -> None:
    """Make each `Trainer` that is built from now on follow the variables, if any is set."""
    if not (_given() or wants_dry_run()) or hasattr(trainer_class.__init__, "follows_igo_variables"):
        return
    build = trainer_class.__init__

    @functools.wraps(build)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from igo_timm.integrations.transformers._trainer import IGOTrainer, attach

        follows = not isinstance(self, IGOTrainer) and _given().keys()
        # Alone, any other setting would put the paper's method in place of the script's scheduler.
        if follows and not follows & {"IGO_TIMM_METHOD", "IGO_TIMM_BATCH_SCHEDULE"}:
            raise IGOError(
                f"{variables_text()} needs IGO_TIMM_METHOD, such as trade, or IGO_TIMM_BATCH_SCHEDULE"
            )
        build(self, *args, **kwargs)
        if follows:
            attach(self)

    @functools.wraps(trainers_train := trainer_class.train)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if wants_dry_run() and not hasattr(self, "_igo_choices"):  # The whole run must not start instead.
            raise IGOError(f"{_DRY_RUN} needs IGO_TIMM_METHOD, such as trade, or IGO_TIMM_BATCH_SCHEDULE")
        return trainers_train(self, *args, **kwargs)

    vars(__init__)["follows_igo_variables"] = True
    trainer_class.__init__ = __init__
    if wants_dry_run():
        trainer_class.train = train


def _given() -> dict[str, str]:
    """Return the settings' variables that are not empty. One that we do not know is refused."""
    ours = {name: text.strip() for name, text in sorted(os.environ.items()) if name.startswith(_PREFIX)}
    given = {name: text for name, text in ours.items() if text and name not in _NO_SETTINGS}
    for name in given.keys() - _SETTINGS.keys():
        word = name.removeprefix(_PREFIX).lower()
        near = difflib.get_close_matches(word, (*SETTING_NAMES, "dry_run"), n=1)
        advice = (
            f"did you mean {_PREFIX}{near[0].upper()}?" if near else "the settings are those of IGOConfig"
        )
        raise IGOError(f"{name} is not a setting; {advice}")
    return given


def _parsed(setting: str, text: str) -> Any:
    """Convert truth values and whole numbers. `IGOConfig` reads all else from text."""
    if isinstance(getattr(IGOConfig, setting), bool):
        return _TRUTH.get(text.lower(), text)
    takes_text = setting in ("batch_schedule", "target_shape", "batch_shape")
    return int(text) if text.isdecimal() and not takes_text else text
