"""What a run adds to Trainer's checkpoints, and reading a checkpoint, ours or plain Trainer's, to resume it.

The run's place is in scheduler.pt, beside the scheduler's own state. The folder `igo` holds the generators
that each process's loader drew from. Once a run has left the baseline, Trainer's own generators move there
too, and a message takes their place that stops plain Trainer from resuming at the wrong sample.
"""

import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals
from torch.utils.data import RandomSampler, WeightedRandomSampler
from transformers import TrainerState, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_pt_utils import LengthGroupedSampler

from igo_timm._errors import IGOError
from igo_timm.integrations.transformers._data import TrainingData
from igo_timm.integrations.transformers._generators import save_snapshots
from igo_timm.integrations.transformers._source import Place
from igo_timm.optim._migration import read_trainer_state
from igo_timm.plan._plan import reading
from igo_timm.plan._resume_state import ResumeState
from igo_timm.plan._timeline import BatchSchedule, Timeline

OWN_FOLDER = "igo"
_REASON = (
    "[IGOTrainer saved this checkpoint. Its updates differ in size, so Trainer would resume at the wrong "
    "sample and rate. Resume it with igo_timm.IGOTrainer, or load its model and start a new run.]"
)
# In place of the scheduler's state. Trainer gets past it to the message in the generators' file, and if that
# file is gone, any torch scheduler fails at its first step.
GUARD: dict[str, Any] = {"lr_lambdas": [], "last_epoch": _REASON}
_OWN_KEYS = ("igo", "seconds", "layout", "steps", "place")


def place_state(place: Place, data: TrainingData, args: TrainingArguments) -> dict[str, Any]:
    """Return the dictionary by which scheduler.pt records how far the data has been read."""
    grouping = data.sampler.batch_size if isinstance(data.sampler, LengthGroupedSampler) else None
    counts = {"epoch": place.epoch, "read": place.read, "recut": place.recut}
    return counts | {"processes": args.world_size, "grouping": grouping, "stream_parts": data.stream_parts}


def save_loader_generators(folder: str, place: Place, args: TrainingArguments) -> None:
    """Save the states of the generators from which this process's loader drew, into a checkpoint."""
    snapshots = {"at_start": place.at_start, "at_fetch": place.at_fetch}
    save_snapshots(snapshots, Path(folder, OWN_FOLDER, f"loader_{args.process_index}.pt"))


def guard_against_plain_trainer(folder: str, args: TrainingArguments) -> None:
    """Make plain Trainer fail on this checkpoint, by putting a message in place of the generators' file.

    Of all that Trainer reads on resuming, only `random.setstate` quotes plain data in its error.
    """
    own = Path(folder, _generators_file(args))
    if own.is_file():
        own.replace(Path(folder, OWN_FOLDER, own.name))
        others = ("rng_state.pth", "rng_state_0.pth") if args.process_index == 0 else ()
        for name in {own.name, *others}:  # It may be resumed by one process or by several.
            torch.save({"python": (_REASON,)}, Path(folder, name))


def last_whole_checkpoint(output_dir: str) -> str:
    """Return the newest checkpoint that was saved completely, as shown by the state that is written last."""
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


def _generators_file(args: TrainingArguments) -> str:
    return f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"


class _Inert:
    """Stands in for any class in a pickle, so that loading it runs none of that class's code."""

    def __init__(self, *_: Any) -> None:
        pass


class Checkpoint:
    """Reads a checkpoint, ours or plain Trainer's, and tells where in the run and the data it was saved.

    Attributes:
        scheduler: What scheduler.pt holds. Ours has the key `igo`.
        state: Trainer's state.
    """

    def __init__(self, folder: str, ignores_data: bool) -> None:
        """Read `folder`. A run that `ignores_data`, as under `ignore_data_skip`, may bring new data."""
        if not Path(folder).is_dir():
            others = sorted(path.name for path in Path(folder).parent.glob("checkpoint-*"))
            beside = f"; beside it are {', '.join(others)}" if others else ""
            raise IGOError(f"there is no checkpoint folder {folder}{beside}")
        self._ignores_data = ignores_data
        self.folder, path = folder, Path(folder, SCHEDULER_NAME)
        self.scheduler: dict[str, Any] = {}
        if path.is_file():
            self.scheduler = torch.load(path, map_location="cpu", weights_only=True)
        elif not any(Path(folder).glob("global_step*")):  # DeepSpeed stores a scheduler of its own there.
            raise IGOError(
                f"{folder} holds no plan and no scheduler, as happens with save_only_model; "
                f"load its model and start a new run"
            )
        self.state = TrainerState.load_from_json(str(Path(folder, TRAINER_STATE_NAME)))
        with reading():
            may_be_inherited = "place" in self.scheduler and self.scheduler.get("last_epoch") != _REASON
            if may_be_inherited and self.scheduler["igo"]["updates"] != self.state.global_step:
                # Plain Trainer went on from one of ours, and its scheduler has carried our keys along.
                self.scheduler = {key: value for key, value in self.scheduler.items() if key not in _OWN_KEYS}
        self._own_state = read_trainer_state(self.scheduler)  # None if plain Trainer saved it.

    def hides_generators(self, args: TrainingArguments) -> bool:
        """Return whether the message for plain Trainer stands in place of this process's generators."""
        path = Path(self.folder, _generators_file(args))
        if "igo" not in self.scheduler or not path.is_file() or get_unsafe_globals_in_checkpoint(path):
            return False  # Real states hold NumPy's arrays.
        return torch.load(path, map_location="cpu", weights_only=True).keys() == {"python"}

    def is_finished(self, steps: Timeline) -> bool:
        """Return whether the checkpoint is of a finished run, which today's `steps` do not lengthen."""
        resume_state = self._own_state
        if resume_state is None:
            return self.state.global_step >= steps.total_updates
        if resume_state.followed_a_plan:
            return self.state.global_step >= self.state.max_steps
        return resume_state.position >= steps.total_samples and not self._ignores_data

    def steps(self) -> dict[str, Any] | None:
        """Return the batch size, length and warm-up of the baseline that was saved.

        It is None for a checkpoint of plain Trainer, or of one of the paper's methods.
        """
        resume_state = self._own_state
        if resume_state is None or resume_state.followed_a_plan:
            return None
        sizes = {name: resume_state.settings[name] for name in ("batch_size", "total_samples")}
        with reading():
            if "steps" in self.scheduler:
                return sizes | self.scheduler["steps"]
        return sizes | {"step_size": sizes["batch_size"], "warmup_steps": None}

    def resume_state(
        self,
        args: TrainingArguments,
        data: TrainingData,
        steps: Timeline,
        settings: dict[str, Any],
    ) -> ResumeState:
        """Return the part of the run that is done.

        Args:
            args: Today's arguments.
            data: Today's data.
            steps: The steps that Trainer makes of those.
            settings: Today's seeds and data, as a run stores them.
        """
        resume_state = self._own_state or self._plain_resume_state(args, data, steps)
        if not self._ignores_data:
            return resume_state
        before = resume_state.settings.get("epoch_samples", steps.epoch_samples)
        if not resume_state.followed_a_plan and before != steps.epoch_samples:
            resume_state = _on_other_epochs(
                resume_state,
                Timeline.fixed(steps.first_batch, before, resume_state.settings["total_samples"]),
                steps,
            )
        return dataclasses.replace(resume_state, settings={**resume_state.settings, **settings})

    def place(self, args: TrainingArguments, data: TrainingData, position: int, epoch_samples: int) -> Place:
        """Return how far the data had been read at sample `position`, and prepare the sampler to go on."""
        epoch, read = divmod(position, epoch_samples)
        if self._ignores_data:
            return Place(epoch)
        if "igo" not in self.scheduler:
            self._check_order(data.sampler, within_epoch=read > 0)
            if data.rounds is None:
                epoch, read = self._plain_place_in_stream(data)
            return Place(epoch, read, at_start={})
        if "place" not in self.scheduler:  # Earlier releases always cut their own micro-batches.
            return Place(0, position, recut=True) if data.is_stream else Place(epoch, read, recut=True)
        with reading():
            stored = self.scheduler["place"]
            if stored["grouping"] and isinstance(data.sampler, LengthGroupedSampler):
                data.sampler.batch_size = stored["grouping"]  # Its order depends on that.
            same_split = stored["processes"] == args.world_size and not stored["recut"]
            path = Path(self.folder, OWN_FOLDER, f"loader_{args.process_index if same_split else 0}.pt")
            if path.is_file():
                snapshots = torch.load(path, map_location="cpu", weights_only=True)
            else:
                self._check_order(data.sampler, within_epoch=read > 0 and not stored["recut"])
                snapshots = {"at_start": None if stored["recut"] else {}}
            place = Place(stored["epoch"], stored["read"], stored["recut"], **snapshots)
            if place.read and not place.recut:
                self._check_stream_parts(stored, data)
            return place

    def _plain_place_in_stream(self, data: TrainingData) -> tuple[int, int]:
        """Return the pass through a stream without a length, and the samples that Trainer had read in it.

        The count of steps cannot tell, as a pass may end in a short one. But the fraction in `state.epoch`
        is this pass's share of the samples of `max_steps` steps.
        """
        epoch = max(0, math.ceil(self.state.epoch) - 1)
        return epoch, round((self.state.epoch - epoch) * self.state.max_steps * data.batch_size)

    def _check_stream_parts(self, stored: dict[str, Any], data: TrainingData) -> None:
        """Refuse to go on within a stream whose order would be another on today's processes."""
        if stored["stream_parts"] != data.stream_parts:
            raise IGOError(
                f"{self.folder} was saved by {stored['processes']} process(es), and under "
                f"dispatch_batches=False this stream's order depends on their number. Resume with as many "
                f"and the same dispatch_batches, or set ignore_data_skip=True to start the stream again"
            )

    def _check_order(self, sampler: Any, within_epoch: bool) -> None:
        """Refuse a sampler that draws from generators whose state at the epoch's start is lost."""
        if within_epoch and type(sampler) in (RandomSampler, WeightedRandomSampler, LengthGroupedSampler):
            raise IGOError(
                f"{self.folder} was saved within an epoch, whose order under this {type(sampler).__name__} "
                f"cannot be drawn again. Resume from an epoch's end, or set ignore_data_skip=True to let "
                f"that epoch repeat some samples and miss others"
            )

    def _plain_resume_state(
        self, args: TrainingArguments, data: TrainingData, steps: Timeline
    ) -> ResumeState:
        """Build the resume state for a checkpoint that was saved without igo_timm."""
        first = self._arguments() or args
        loaded = (self.state.train_batch_size or args.train_batch_size) * first.world_size
        round_size = loaded * data.round_size // (args.train_batch_size * args.world_size)
        done, batch = self.state.global_step, round_size * first.gradient_accumulation_steps
        if batch != steps.first_batch:
            raise IGOError(
                f"{self.folder} was saved by Trainer at {batch} samples a step. Make "
                f"per_device_train_batch_size x gradient_accumulation_steps x processes that again. To go "
                f'on at {steps.first_batch}, then add IGOConfig(batch_schedule="0:{steps.first_batch}")'
            )
        length = steps.epoch_samples
        epochs, rest = divmod(done, -(-length // batch)) if data.length else (0, done)
        # Trainer counts an epoch in micro-batches, of which the last may be short.
        expected = epochs + rest * batch / round_size / -(-length // round_size)
        is_regular = data.length and (data.sampler is not None or data.is_stream)
        if is_regular and not self._ignores_data and not math.isclose(self.state.epoch, expected):
            raise IGOError(
                f"{self.folder} was saved by Trainer with about {done * batch / self.state.epoch:,.0f} "
                f"samples an epoch, not {length:,}. Give it the train_dataset, the processes and the "
                f"gradient_accumulation_steps that it had, or set ignore_data_skip=True"
            )
        seeds = {"seed": first.seed, "data_seed": first.seed if first.data_seed is None else first.data_seed}
        rates = [float(lr) for lr in self.scheduler.get("_last_lr", ())]
        # A scheduler is not stepped after an update that overflowed. One that watches a metric counts those.
        stepped = done if "best" in self.scheduler else self.scheduler.get("last_epoch", done)
        stored = {"step": stepped, "skipped": max(0, done - stepped), "lr": rates, "watched": self.scheduler}
        stored |= {"first_lr": None, "identity": None}
        position = epochs * length + rest * batch
        return ResumeState.of_baseline(steps, position, settings=seeds, rates=stored if rates else None)

    def _arguments(self) -> Any:
        """Load Trainer's pickled arguments with every class replaced, so that none of its code runs."""
        if not (path := Path(self.folder, TRAINING_ARGS_NAME)).is_file():  # As beside sharded weights.
            return None
        with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(path)]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
        stored.world_size = getattr(stored.distributed_state, "num_processes", 1)
        return stored


def _on_other_epochs(resume_state: ResumeState, before: Timeline, now: Timeline) -> ResumeState:
    """Move a run to data of another length. As in Trainer, it has done as many of the baseline's steps."""

    def moved(position: int) -> int:
        number = before.number_at(position)
        return min(now.start_of(number) + position - before.start_of(number), now.start_of(number + 1))

    batches = BatchSchedule.of((moved(start), size) for start, size in resume_state.batches.entries)
    return dataclasses.replace(resume_state, position=moved(resume_state.position), batches=batches)
