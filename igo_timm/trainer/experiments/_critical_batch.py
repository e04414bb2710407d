"""Makes the summary that finds the critical batch size, and from it the gradient's variance and norm."""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

from igo_timm._errors import IGOError
from igo_timm.plan._noise import DEFAULT_NU, UNCOVERED, formula_of, paper_constants
from igo_timm.report._panels import Panel, Series, is_number
from igo_timm.report._tables import Rows, for_reading
from igo_timm.theory._bounds import variance_from_critical_batch
from igo_timm.trainer._settings import RunSettings
from igo_timm.trainer.experiments._accuracy import (
    added_by_callbacks,
    against_batch,
    final_results,
    run_columns,
    summarised,
)
from igo_timm.trainer.experiments._outcomes import RunOutcome, at_real_batch_sizes, grouped
from igo_timm.trainer.experiments._summary import Summary

_NOTES = (
    "steps is the number of updates until the running mean of the mini-batch gradient's norm is at most ε, "
    "and sfo is steps × batch size: the mean ± the standard deviation over seeds. A batch size has them "
    "only if every seed reached ε. too_early counts the seeds whose steps do not measure training: they were "
    "under ε as soon as it was tested, or before their loss had fallen to half of their first epoch's. "
    "Where some seeds were too early or never reached ε, the figure marks only those.",
    "critical_batch has the least mean sfo among the batch sizes with no such seed, variance is the C² that "
    "proposition 3.1 gives for it, and grad_norm is K, the largest norm of any mini-batch gradient in the "
    "runs that did not diverge.",
)


def check_critical_run(run: RunSettings) -> None:
    """Refuse a run's settings if the critical batch size cannot be found from them."""
    train = run.train
    if formula_of(train.opt, train.momentum, run.igo.variant or "paper") == UNCOVERED:
        raise IGOError(f"proposition 3.1 covers SGD, SHB and the paper's QHM, not {train.opt} as it is here")
    if train.follows_timm_schedule or run.igo.method != "constant":
        raise IGOError("proposition 3.1 is for a constant lr, momentum and batch; give no plan or --sched")
    if train.epochs <= train.stop_after_epochs:
        raise IGOError(
            f"ε is first tested after {train.stop_after_epochs} epochs, so {train.epochs} cannot reach it; "
            f"raise --epochs or lower --stop-after-epochs"
        )


def summarise_critical_batch(outcomes: Sequence[RunOutcome]) -> Summary:
    """Summarise the steps that each batch size took to reach the gradient norm ε, and find the cheapest."""
    outcomes, notes = at_real_batch_sizes(outcomes)
    runs = [_run_row(outcome) for outcome in outcomes]
    added = added_by_callbacks(outcomes)
    rows = [_over_seeds(seeds, added) for seeds in grouped(runs, itemgetter("group", "batch_size")).values()]
    model = "wrn28_10" if outcomes[0].run.settings["model"] == "wrn28_10" else "resnet18"
    constants = [
        _constants(members, [row for row in rows if row["group"] == group], model)
        for group, members in grouped(outcomes, attrgetter("run.group")).items()
    ]
    trained = [row | {"steps": None, "sfo": None} if row["too_early"] else row for row in rows]
    panels = [
        Panel(
            "Batch size",
            y_label,
            [*against_batch(trained, key), *_uncounted(runs, key)],
            log_x=True,
            log_y=True,
            key="× never reached ε, ▽ too early",
        )
        for key, y_label in (("steps", "Steps to ε"), ("sfo", "SFO complexity (steps × batch)"))
    ]
    epsilon = outcomes[0].run.settings["stop_grad_norm"]
    return Summary(
        {"Critical batch size": for_reading(constants), "Steps": for_reading(rows)},
        {"constants": constants, "summary": rows, "runs": runs},
        {"critical_batch": panels},
        [*_NOTES, f"Here ε is {epsilon:g}. The paper's values are for {model}, at ε = 0.5.", *notes],
    )


def _run_row(outcome: RunOutcome) -> dict[str, Any]:
    size, metrics = outcome.run.batch_size, outcome.metrics
    steps = metrics[-1].get("updates_to_threshold") if metrics else None
    state = "not reached" if steps is None else "reached"
    if outcome.diverged is not None:
        state = "diverged"
    return {
        **run_columns(outcome),
        "batch_size": size,
        "state": state,
        "steps": steps,
        "sfo": None if steps is None else steps * size,
        "too_early": steps is not None and _is_too_early(outcome, steps),
        **final_results(metrics),
    }


def _is_too_early(outcome: RunOutcome, steps: int) -> bool:
    """Tell whether a run reached the gradient norm ε before it had learnt, so that its steps mean nothing.

    That is so if it passed its first test, or if its loss had not halved. A large batch could otherwise win.
    """
    metrics = outcome.metrics
    untested = sum(row["updates"] for row in metrics[: outcome.run.settings["stop_after_epochs"]])
    return steps <= untested + 1 or metrics[-1]["train_loss"] > metrics[0]["train_loss"] / 2


def _over_seeds(seeds: Rows, added: Sequence[str]) -> dict[str, Any]:
    """Combine the rows of one batch size's seeds into one row of means and counts."""
    states = [run["state"] for run in seeds]
    return {
        "group": seeds[0]["group"],
        "batch_size": seeds[0]["batch_size"],
        "seeds": len(seeds),
        # A mean of the seeds that did reach ε would leave out the slowest.
        **summarised(seeds if set(states) == {"reached"} else [], "steps", "sfo"),
        **summarised([run for run in seeds if run["state"] != "diverged"], "train_loss", *added),
        "not_reached": states.count("not reached"),
        "diverged": states.count("diverged"),
        "too_early": sum(run["too_early"] for run in seeds),
    }


def _uncounted(runs: Rows, key: str) -> list[Series]:
    """Return plot markers for the runs that reached ε too early or never, each group's shifted a little."""
    groups = list(dict.fromkeys(run["group"] for run in runs))
    return [
        Series(
            run["group"],
            [run["batch_size"] * 1.06 ** (groups.index(run["group"]) - (len(groups) - 1) / 2)],
            [(run["steps"] or run["updates"]) * (run["batch_size"] if key == "sfo" else 1)],
            style="triangles" if run["too_early"] else "crosses",
        )
        for run in runs
        if run["state"] == "not reached" or run["too_early"]
    ]


def _constants(outcomes: Sequence[RunOutcome], rows: Rows, paper_model: str) -> dict[str, Any]:
    """Return one optimizer's critical batch size, variance C² and gradient norm K, beside the paper's."""
    candidates = [row for row in rows if row["sfo"] is not None and not row["too_early"]]
    best = min(candidates, key=lambda row: row["sfo"], default=None)
    by_size = {outcome.run.batch_size: outcome.run.settings for outcome in outcomes}
    settings = by_size[(best or rows[0])["batch_size"]]  # A grid may scale lr with the batch.
    formula = formula_of(settings["opt"], settings["momentum"])
    variance = None
    if best is not None:
        variance = variance_from_critical_batch(
            formula,
            critical_batch=best["batch_size"],
            epsilon=settings["stop_grad_norm"],
            lr=settings["lr"],
            momentum=settings["momentum"],
            nu=settings.get("opt_kwargs", {}).get("nu", settings.get("nu", DEFAULT_NU)),
        )
    epochs = [row for outcome in outcomes if outcome.diverged is None for row in outcome.metrics]
    norms = [row["batch_grad_norm_max"] for row in epochs if is_number(row.get("batch_grad_norm_max"))]
    paper = paper_constants(paper_model, formula)
    return {
        "optimizer": outcomes[0].run.group,
        "critical_batch": None if best is None else best["batch_size"],
        "paper_critical_batch": paper.critical_batch,
        "variance": variance,
        "paper_variance": paper.variance,
        "grad_norm": max(norms, default=None),
        "paper_grad_norm": paper.grad_norm,
        "caveat": _caveat(best, rows),
    }


def _caveat(best: Any, rows: Rows) -> str | None:
    """Return the reasons to doubt that the row `best` has the critical batch size, or None."""
    early = [str(row["batch_size"]) for row in rows if row["too_early"]]
    sizes = [row["batch_size"] for row in rows if not row["too_early"]]
    caveats = [f"without batch {', '.join(early)}, under ε too early"] if early else []
    if best is None and sizes:
        caveats.append(f"ε was not reached at any {'other ' if early else ''}batch size")
    if best is not None and best["batch_size"] in (min(sizes), max(sizes)):
        caveats.append("at the grid's edge, so the minimum may lie beyond")
    return "; ".join(caveats) or None
