"""Works out the defaults that follow from other settings: a run's starting weights and its learning rate."""

import re
from collections.abc import Mapping
from typing import Any

from igo_timm._errors import IGOError
from igo_timm.plan._noise import OWN_OPTIMIZERS, check_optimizer_name, split_optimizer_name

# From random weights, for the optimizers whose timm names match. Any other needs a rate from its user.
_USUAL_RATES = {
    r"n?shb|qhm|.*(sgd|momentum|nesterov).*": 0.1,
    r"(?!.*muon).*(adam|adabelief|adan|adopt|lamb|laprop).*": 1e-3,
    r".*lion.*": 1e-4,
}
_FINE_TUNING_DIVISOR = 10
_USUAL_OPTIMIZERS = (*OWN_OPTIMIZERS, "sgd", "momentum", "adam", "adamw")  # Known without loading timm.


def names_weights(settings: Mapping[str, Any]) -> bool:
    """Tell whether the settings name trained weights, and so imply `pretrained`.

    The model may be a folder, a repository or a tag such as `resnet18.a1_in1k`, or have a file of weights.
    """
    match settings.get("model_kwargs"):
        case {"pretrained_cfg_overlay": {"file": file}} if file:
            return True
        case {"checkpoint_path": file} if file:  # timm loads this one whatever `pretrained` says.
            return False
    model = settings.get("model")
    if not isinstance(model, str) or model.startswith("module:"):
        return False
    return ":" in model or ("." in model and not model.endswith("untrained"))


def default_rate(settings: Mapping[str, Any]) -> float:
    """Return the learning rate that suits the optimizer and the starting weights.

    >>> default_rate({"opt": "igo_shb"}), default_rate({"opt": "adamw", "pretrained": True})
    (0.1, 0.0001)
    """
    usual = _usual_rate(settings["opt"])
    if usual is None:
        raise IGOError(f"{settings['opt']} has no default learning rate; give --lr")
    return usual / _FINE_TUNING_DIVISOR if _fine_tunes(settings) else usual


def has_default_rate(settings: Mapping[str, Any]) -> bool:
    """Tell whether a run's learning rate is the one that it would have got by default."""
    return _usual_rate(settings["opt"]) is not None and settings["lr"] == default_rate(settings)


def check_borrowed_rate(source: Mapping[str, Any], run: Mapping[str, Any]) -> None:
    """Refuse a learning rate that `run` inherits from `source`, if it was chosen for another kind of run.

    The source is the settings of a file, a recipe or an earlier run. Its rate does not suit another family of
    optimizers, nor trained weights if it was meant for random ones.
    """
    if "opt" not in source:
        return
    old, new = _usual_rate(source["opt"]), _usual_rate(run["opt"])
    same_rule = split_optimizer_name(str(source["opt"]))[0] == split_optimizer_name(str(run["opt"]))[0]
    now_fine_tunes = _fine_tunes(run) and not _fine_tunes({**source, "init_from": run.get("init_from")})
    if not same_rule and (old != new or new is None):
        purpose = f"{source['opt']}, not for {run['opt']}"
    elif now_fine_tunes and new and isinstance(source["lr"], int | float) and source["lr"] >= new:
        purpose = "random weights, and may wipe out trained ones"
    else:
        return
    example = f", such as {default_rate(run):g}" if new else ""
    raise IGOError(f"the learning rate {source['lr']} was chosen for {purpose}; give --lr{example}")


def check_optimizer(name: str) -> None:
    """Refuse an unknown optimizer, and suggest a near name. Only an unusual name makes this load timm."""
    if split_optimizer_name(name)[0] not in _USUAL_OPTIMIZERS:
        from timm.optim import list_optimizers

        check_optimizer_name(name, list(map(str, list_optimizers())))


def _usual_rate(optimizer: object) -> float | None:
    """Return the optimizer's usual learning rate from random weights, or None if we know of none."""
    rule, _ = split_optimizer_name(str(optimizer))
    for pattern, rate in _USUAL_RATES.items():
        if re.fullmatch(pattern, rule):
            return rate
    check_optimizer(str(optimizer))  # A mistyped name should be told as that.
    return None


def _fine_tunes(settings: Mapping[str, Any]) -> bool:
    """Tell whether the run starts from trained weights and changes them, which a frozen backbone does not."""
    keywords = settings.get("model_kwargs")
    from_file = isinstance(keywords, dict) and keywords.get("checkpoint_path")
    trained = settings.get("pretrained", names_weights(settings)) or settings.get("init_from") or from_file
    return bool(trained) and not settings.get("freeze_backbone")
