"""Reading a run's settings and starting point from its optimizer."""

from typing import Any

from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm.optim._link import optimizer_fields, plan_request, watch_steps
from igo_timm.optim._rates import JOINED_LATE
from igo_timm.plan._config import IGOConfig, with_settings
from igo_timm.plan._make_plan import MOVES_MOMENTUM
from igo_timm.plan._plan import primitives


def config_of(optimizer: Optimizer, config: IGOConfig | None = None, **settings: Any) -> IGOConfig:
    """Return a run's config: `settings`, laid over `config` or over the optimizer's own plan settings."""
    request = plan_request(optimizer)
    if request is None:
        return with_settings(config, **settings)
    if config is not None and request.settings:
        raise IGOError("plan settings were given to both the optimizer and the scheduler; choose one")
    for name, first in request.settings.items():
        if first is not None and primitives(settings.get(name, first)) != primitives(first):
            raise IGOError(
                f"the optimizer was given {name}={first}, and the scheduler {name}={settings[name]}"
            )
    return request.config(**settings) if config is None else with_settings(config, **settings)


def starting_point(optimizer: Optimizer, config: IGOConfig) -> tuple[IGOConfig, float]:
    """Read a run's starting learning rate and momentum from its optimizer, and mark that as being driven.

    Returns:
        The config with the optimizer's name and momentum, and the starting rate of its fastest group.
    """
    groups = [group for group in optimizer.param_groups if not group.get(JOINED_LATE)]
    if any(group.get("lr") is None for group in groups):
        raise IGOError(
            f"a plan needs a starting lr, and this {type(optimizer).__name__} chooses its own; give it one"
        )
    momenta = {_starting_momentum(group) for group in groups}
    if len(momenta) > 1 and config.method in MOVES_MOMENTUM:
        raise IGOError(f"method {config.method} needs one momentum in all groups, not {sorted(momenta)}")

    decided = optimizer_fields(optimizer) | {"momentum": max(momenta)}
    for name, default in (("momentum", None), ("nu", None), ("variant", "paper")):
        asked = getattr(config, name)
        if name in decided and asked not in (default, decided[name]):
            raise IGOError(f"the plan's {name} is {asked}, but the optimizer's is {decided[name]}")
    config = with_settings(config, **decided)
    if (request := plan_request(optimizer)) is not None:
        request.settled = True
    watch_steps(optimizer, None)  # The caller takes over from any earlier IGOScheduler.
    return config, max(float(group.get("initial_lr", group["lr"])) for group in groups)


def _starting_momentum(group: dict[str, Any]) -> float:
    """Return a group's momentum before any plan moved it. For Adam that is β₁, which no plan moves."""
    first_beta = group["betas"][0] if group.get("betas") else 0
    momentum = group.get("initial_momentum", group.get("momentum", first_beta))
    return float(momentum) if momentum is not None and 0 <= momentum < 1 else 0.0
