"""Reading a checkpoint before it is resumed, ours or plain Trainer's; and keeping plain Trainer off ours."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals
from torch.utils.data import RandomSampler, SequentialSampler
from transformers import TrainerState, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from igo_timm._errors import IGOError
from igo_timm.optim._migration import planned_past, traded_past
from igo_timm.plan._plan import reading
from igo_timm.plan._resume_state import ResumeState
from igo_timm.plan._timeline import Timeline

_REASON = (
    "[IGOTrainer saved this checkpoint. Its updates differ in size, so Trainer would resume at the wrong "
    "sample and rate. Resume it with igo_timm.IGOTrainer, or load its model and start a new run.]"
)
# In the scheduler's state. Trainer gets past it to the message in the generators' file, and if that file
# is gone, any torch scheduler fails at its first step.
GUARD: dict[str, Any] = {"lr_lambdas": [], "last_epoch": _REASON}


def save_guard(folder: str, args: TrainingArguments) -> None:
    """Take the place of the generators' states, which a run seeded by counters does not need.

    Of all that Trainer reads on resuming, only `random.setstate` quotes plain data in its error.
    """
    if args.should_save:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in ("rng_state.pth", "rng_state_0.pth"):  # For one process, and for several.
            torch.save({"python": (_REASON,)}, Path(folder, name))


def last_whole_checkpoint(output_dir: str) -> str:
    """Trainer writes its state last, so a folder without all of that was cut off."""
    folders = [
        path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)
    ]
    for folder in sorted(folders, key=lambda path: -int(path.name.rpartition("-")[2])):
        try:
            json.loads((folder / TRAINER_STATE_NAME).read_bytes())
        except (OSError, ValueError):
            continue
        return str(folder)
    raise IGOError(f"No valid checkpoint found in output directory ({output_dir})")


class _Inert:
    def __init__(self, *_: Any) -> None:
        pass


class Checkpoint:
    """`scheduler` is the stored scheduler's state: ours has the key `igo`."""

    def __init__(self, folder: str) -> None:
        path = Path(folder, SCHEDULER_NAME)
        if not path.is_file():
            raise IGOError(
                f"{folder} holds no plan and no scheduler, as happens with save_only_model; "
                f"load its model and start a new run"
            )
        self.folder = folder
        self.scheduler: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        self.state = TrainerState.load_from_json(str(Path(folder, TRAINER_STATE_NAME)))

    def steps(self) -> dict[str, Any] | None:
        """What the steps in its arguments were, if it followed a schedule of the user's under IGOTrainer."""
        past = self._ours()
        if past is None or past.followed_a_plan:
            return None
        sizes = {name: past.settings[name] for name in ("batch_size", "total_samples")}
        with reading():
            return sizes | (
                {"step_size": sizes["batch_size"], "warmup_steps": None}
                if past.migrated
                else self.scheduler["steps"]
            )

    def past(
        self, args: TrainingArguments, steps: Timeline, num_samples: int | None, sets_rates: bool
    ) -> ResumeState:
        """`steps` are those that Trainer makes of today's arguments, which must be a plain checkpoint's."""
        if (past := self._ours()) is not None:
            return past
        if sets_rates:
            raise IGOError(
                f"{self.folder} holds no plan, as another trainer saved it; resume it with "
                f'IGOConfig(method="trade") or a batch_schedule, or load its model and start a new run'
            )
        first = self._arguments() or args
        round_size = (self.state.train_batch_size or args.train_batch_size) * first.world_size
        done, batch = self.state.global_step, round_size * first.gradient_accumulation_steps
        if batch != steps.first_batch:
            raise IGOError(
                f"{self.folder} was saved by Trainer at {batch} samples a step. Make "
                f"per_device_train_batch_size x gradient_accumulation_steps x processes that again. To go "
                f'on at {steps.first_batch}, then add IGOConfig(batch_schedule="0:{steps.first_batch}")'
            )
        epochs, rest = divmod(done, -(-num_samples // batch)) if num_samples else (0, done)
        position = epochs * (num_samples or 0) + rest * batch
        # Trainer counts an epoch in micro-batches, of which the last may be short.
        rounds = -(-(num_samples or 0) // round_size)
        if rounds and not math.isclose(self.state.epoch, epochs + rest * batch / round_size / rounds):
            raise IGOError(
                f"{self.folder} was saved by Trainer with about {done * batch / self.state.epoch:,.0f} "
                f"samples an epoch, not {num_samples:,}. Give it the train_dataset, the processes and the "
                f"gradient_accumulation_steps that it had"
            )
        seeds = {"seed": first.seed, "data_seed": first.seed if first.data_seed is None else first.data_seed}
        rates = [float(lr) for lr in self.scheduler.get("_last_lr", ())]
        stored = {"step": done, "lr": rates, "first_lr": None, "identity": None, "watched": self.scheduler}
        return ResumeState.of_baseline(steps, position, settings=seeds, rates=stored if rates else None)

    def check_order(self, args: Any, sampler: Any) -> None:
        """Plain Trainer draws most orders from generators whose state at the epoch's start is lost."""
        seeded = type(sampler) is RandomSampler and args.accelerator_config.use_seedable_sampler
        known = seeded or isinstance(sampler, SequentialSampler | range) or "igo" in self.scheduler
        if self.state.epoch % 1 and not known and not args.ignore_data_skip:
            raise IGOError(
                f"{self.folder} was saved by Trainer within an epoch, whose order under this "
                f"{type(sampler).__name__} cannot be drawn again. Resume from an epoch's end, or set "
                f"ignore_data_skip=True to let the rest of that epoch repeat some samples and miss others"
            )

    def _arguments(self) -> Any:
        """Trainer's pickled arguments, with every class in them replaced, so that none of its code runs."""
        if not (path := Path(self.folder, TRAINING_ARGS_NAME)).is_file():  # As beside sharded weights.
            return None
        with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(path)]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
        stored.world_size = getattr(stored.distributed_state, "num_processes", 1)
        return stored

    def _ours(self) -> ResumeState | None:
        saved = self.scheduler
        with reading():
            if "igo" not in saved or "format_version" in saved["igo"]:
                return saved.get("igo") and ResumeState.from_dict(saved["igo"])
            if "trade" in saved:
                return traded_past(saved["trade"], saved["igo"], saved["groups"])
            return planned_past(saved["igo"], saved.get("plan"))
