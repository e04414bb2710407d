"""What Trainer's loop holds in place of its loader and its scheduler, so that it does not advance either."""

from collections.abc import Callable
from typing import Any

from igo_timm._errors import IGOError


class EpochLoader:
    """Wraps the trainer's loader. Once `rounds` is set it reads nothing, and only marks each epoch's start.

    Attributes:
        inner: The trainer's loader.
        rounds: The length that Trainer is to see, which no epoch reaches.
    """

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.rounds: int | None = None

    def __getattr__(self, name: str) -> Any:
        # Trainer's count of epochs starts again at 0 in a resumed run.
        if name == "inner" or (self.rounds is not None and name in ("set_epoch", "batch_sampler")):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __len__(self) -> int:
        return len(self.inner) if self.rounds is None else self.rounds

    def __iter__(self) -> Any:
        return iter(self.inner) if self.rounds is None else EpochStart()


class EpochStart:
    """Stands for the loader's iterator during one of Trainer's epochs, to show when a new one begins."""

    def __init__(self) -> None:
        self._seen = False

    def is_new(self) -> bool:
        """Return True the first time that it is asked."""
        new, self._seen = not self._seen, True
        return new

    def __next__(self) -> Any:
        raise RuntimeError("under igo_timm, a trainer's loop must read its batches by get_batch_samples")


class DrivenScheduler:
    """Wraps a scheduler so that Trainer's calls to step or restore it do nothing, as the driver does both.

    Attributes:
        inner: The scheduler.
        state_dict: What Trainer calls for the contents of scheduler.pt.
    """

    def __init__(
        self, inner: Any, state_dict: Callable[[], dict[str, Any]], takes_metric: bool = False
    ) -> None:
        """Wrap `inner`. One that `takes_metric` is still stepped by Trainer, after each evaluation."""
        vars(self).update(inner=inner, state_dict=state_dict, _takes_metric=takes_metric, _steps_asked=0)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The wrapped scheduler's class, by which Trainer tells when to step it and where to save it."""
        return type(self.inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner, name, value)

    def step(self, *args: Any, **kwargs: Any) -> None:
        if self._takes_metric:
            self.inner.step(*args, **kwargs)
        else:
            vars(self)["_steps_asked"] += 1

    def check_steps(self) -> None:
        """Refuse to go on if anyone but Trainer has stepped the scheduler in the update that has ended."""
        if self._steps_asked > 1:
            raise IGOError(
                "the scheduler is stepped for you, as the batch requires; take your own step() out"
            )
        vars(self)["_steps_asked"] = 0

    def load_state_dict(self, state: Any) -> None:
        pass
