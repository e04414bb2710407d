"""Reads the trainer_state.json of Transformers' Trainer or of IGOTrainer.

Trainer's `train_batch_size` leaves out accumulation and processes, so it cannot give samples.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from igo_timm._errors import IGOError
from igo_timm.report._history import History
from igo_timm.report._panels import is_number

STATE_FILE = "trainer_state.json"
_NAMES = {
    "loss": "train_loss",
    "learning_rate": "lr",
    "igo/momentum": "momentum",
    "igo/batch_size": "batch_size",
    "igo/delta": "delta",
    "igo/samples": "samples_done",
    "igo/seconds": "seconds_done",
}
State = Mapping[str, Any]


def state_files(folder: Path) -> list[Path]:
    """Return the trainer_state.json files in a folder and in its checkpoints."""
    return [*folder.glob(STATE_FILE), *sorted(folder.glob(f"checkpoint-*/{STATE_FILE}"))]


def trainer_history(files: Sequence[Path]) -> History:
    """Build the `History` of a Trainer run from the most advanced of its trainer_state.json files."""
    state = _latest(files)
    last = [entry for entry in state["log_history"] if entry["step"] == state["global_step"]]
    end: State = next((entry for entry in reversed(last) if is_number(entry.get("train_runtime"))), {})
    history = History([], "finished" if end or state["global_step"] >= state["max_steps"] else "unfinished")
    _read_rows(history, state)
    if state["global_step"]:
        if not any("samples_done" in row for row in history.rows):
            history.notes.append("Samples are unknown, as its log does not count them.")
        _read_time(history, state, end)
    return history


def _latest(files: Sequence[Path]) -> State:
    """Return the state with the most steps among these files, and refuse files of different runs."""
    states = {path: _read_state(path) for path in files}
    source = max(files, key=lambda path: states[path]["global_step"])
    for path, state in states.items():
        # An earlier state of the same run has logged the same losses, as far as it goes.
        pairs = zip(_loss_entries(states[source]), _loss_entries(state), strict=False)
        if any(one != other for one, other in pairs):
            raise IGOError(f"{source} and {path} are of different runs; give the one that you mean")
    return states[source]


def _loss_entries(state: State) -> list[State]:
    return [entry for entry in state["log_history"] if "loss" in entry]


def _read_state(path: Path) -> State:
    """Read one trainer_state.json, and refuse it if it is damaged."""
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise IGOError(f"cannot read {path}: {error}") from None
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise IGOError(f"{path} is not a {STATE_FILE}: it has no log_history")
    if state.get("global_step") == 0:
        state["epoch"] = 0
    for name in ("global_step", "max_steps", "epoch"):
        if not is_number(state.get(name)) or (name == "epoch" and state["global_step"] and state[name] <= 0):
            raise IGOError(f"{path} is damaged: its {name} is {state.get(name)!r}")
    for place, entry in enumerate(state["log_history"], start=1):
        if not isinstance(entry, dict) or "step" not in entry or (entry["step"] and "epoch" not in entry):
            raise IGOError(f"{path} is damaged: entry {place} of log_history lacks its step or epoch")
        for name in entry.keys() & {"step", "epoch", "eval_loss", *_NAMES}:
            may_diverge = name.endswith("loss") and isinstance(entry[name], float | None)
            if not is_number(entry[name]) and not may_diverge:
                raise IGOError(f"{path} is damaged: entry {place} of log_history has {name} {entry[name]!r}")
    return state


def _read_rows(history: History, state: State) -> None:
    """Fill `history` from Trainer's log, with a row for each step that logged anything and for the last."""
    log, last = state["log_history"], state["global_step"]
    found = (re.fullmatch(r"(eval(?:_.+)?)_runtime", key) for entry in log for key in entry)
    sets = list(dict.fromkeys(match[1] for match in found if match))
    scored = "eval" if "eval" in sets or not sets else sets[0]
    if len(sets) > 1:
        history.notes.append(f"Of its {len(sets)} evaluation sets, the scores are those of {scored}.")
    names = _NAMES | {f"{scored}_loss": "eval_loss", f"{scored}_accuracy": "eval_top1"}
    may_reload_best = state.get("best_model_checkpoint") and state.get("best_global_step") != last
    rows: dict[int, dict[str, Any]] = {}
    for entry in [*log, {"step": last, "epoch": state["epoch"]}]:
        step = entry["step"]
        row = rows.setdefault(step, {"epochs_done": entry.get("epoch", 0), "updates_done": step})
        for key, name in names.items():
            # Of a step's entries the first counts, but for the time the last, which includes the evaluation.
            if isinstance(entry.get(key), int | float) and (name not in row or name == "seconds_done"):
                row[name] = entry[key]
        if "train_runtime" in entry and step == last and may_reload_best:
            break  # An evaluation after training may have scored the best checkpoint, and not the last.
    history.rows = [rows[step] for step in sorted(rows)]
    accurate = [row for row in history.rows if "eval_top1" in row]
    if not any(row["eval_top1"] > 1 for row in accurate):  # Fractions, and not percentages.
        for row in accurate:
            row["eval_top1"] *= 100
    evaluated = [row["updates_done"] for row in history.rows if row.keys() & {"eval_loss", "eval_top1"}]
    if evaluated and evaluated[-1] < last:
        history.notes.append(f"It was last evaluated after update {evaluated[-1]:,} of {last:,}.")


def _read_time(history: History, state: State, end: State) -> None:
    """Give the rows their times if those count from the run's start, or else add a note that says why not.

    `end` is the entry that Trainer logs after training, or empty if the state was saved before that.
    """
    if any("seconds_done" in row for row in history.rows):
        if "seconds_done" not in next(row for row in history.rows if row["updates_done"]):
            for row in history.rows:
                row.pop("seconds_done", None)
            history.notes.append("Time is unknown, as the first part of the run logged none.")
    elif not end:
        history.notes.append("Time is unknown; call trainer.save_state() after training.")
    elif not _speed_covers_run(end):
        history.notes.append("Time is unknown, as it was resumed or stopped early.")
    elif not _loss_covers_run(state, end):
        history.notes.append("Time is unknown, as it was resumed, or logged too few losses to rule that out.")
    else:
        history.rows[-1]["seconds_done"] = end["train_runtime"]


def _speed_covers_run(end: State) -> bool:
    """Tell whether the final steps per second, times the runtime, give all of the run's steps.

    After a resume, `train_runtime` is that of the last part. Recent versions of Transformers then count only
    that part's steps, which shows here. Versions such as 4.57 and 5.6 count `max_steps` all the same.
    """
    speed, runtime = end.get("train_steps_per_second", 0), end["train_runtime"]
    if not is_number(speed):
        return False
    rounding = 5e-4 * runtime + 5e-5 * speed + 1e-6  # The speed has three decimal places, and the time four.
    return abs(speed * runtime - end["step"]) <= rounding


def _loss_covers_run(state: State, end: State) -> bool:
    """Tell whether the final `train_loss` includes the losses of the run's first steps.

    The versions whose speed hides a resume divide the last part's sum of losses by all steps, so their
    `train_loss` falls short of the logged losses. The answer is no if the log is too coarse to show that.
    """
    logged = _loss_entries(state)
    numbers = [end.get("train_loss"), state.get("save_steps"), *(entry["loss"] for entry in logged)]
    if not logged or not end["step"] or not all(map(is_number, numbers)):
        return False
    steps = end["step"]
    unlogged_steps, last_loss = steps - logged[-1]["step"], logged[-1]["loss"]
    shortfall = _summed_loss(logged, steps) + unlogged_steps * last_loss - end["train_loss"] * steps
    # Unlogged steps may differ from the last logged loss by half, and losses may be rounded to four places.
    tolerance = unlogged_steps * abs(last_loss) / 2 + 5e-5 * steps

    # Trainer saves after `save_steps` or an epoch. A callback may save sooner, even at 5% of the run.
    first_checkpoint = min(state["save_steps"], steps / state["epoch"], steps / 20)
    resume_would_show = abs(_summed_loss(logged, max(first_checkpoint, 1))) > 2 * tolerance
    return resume_would_show and abs(shortfall) <= tolerance


def _summed_loss(logged: Sequence[State], steps: float) -> float:
    """Add up the losses of the first `steps` steps. Each entry logs the mean since the entry before it."""
    total, start = 0.0, 0.0
    for entry in logged:
        stop = min(entry["step"], steps)
        total += (stop - start) * entry["loss"]
        start = stop
    return total
