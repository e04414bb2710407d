"""Which runs the study makes. trade.py states these rules in words."""

from collections.abc import Sequence
from typing import NamedTuple

from igo_timm import IGOError
from trade_study.ledger import Ledger, Result, Trial
from trade_study.variants import digest_of_rules
from trade_study.workloads import HELD_OUT, TEST, Workload

MARGIN = 0.003
TUNING_SEED = 100
DIAGNOSIS_SEEDS = (100, 101)
FINAL_SEEDS = (10, 11, 12, 13, 14)
TOO_LARGE = 4
_MOST_STEPS = 12


class Tuned(NamedTuple):
    trial: Trial
    result: Result


class Protocol:
    """Each choice follows from the ledger's rows, so asking again makes no run twice."""

    def __init__(self, workload: Workload, setting: str, ledger: Ledger) -> None:
        self.workload, self._ledger = workload, ledger
        guess = (workload.batch_size, workload.lr)
        self._guess = Trial(workload.name, "cosine", "stock", *guess, HELD_OUT, TUNING_SEED, setting)

    def with_tuned_rate(self, guess: Trial) -> Tuned:
        for _ in range(_MOST_STEPS):
            half, double = (guess._replace(lr=guess.lr * factor) for factor in (0.5, 2))
            here, below = self._ledger.results([guess, half])
            if below.loss < here.loss or here.loss == float("inf"):
                guess = half
            elif self._ledger.results([double])[0].loss < here.loss:
                guess = double
            else:
                return Tuned(guess, here)
        raise IGOError(f"{_MOST_STEPS} steps from its first guess found no best rate for {guess.name}")

    def batches(self) -> tuple[Tuned, list[Tuned]]:
        """The stock run under the cosine, and each batch that was tried."""
        tried = {self._guess.batch_size: self.with_tuned_rate(self._guess)}
        for _ in range(_MOST_STEPS):
            least = min(each.result.loss for each in tried.values())
            size = max(size for size, each in tried.items() if each.result.loss <= least * (1 + MARGIN))
            sizes = [size // 2, 2 * size] if size > self.workload.batch_multiple else [2 * size]
            if (untried := next((other for other in sizes if other not in tried), None)) is None:
                return tried[size], [tried[size] for size in sorted(tried)]
            tried[untried] = self.with_tuned_rate(tried[size].trial._replace(batch_size=untried))
        raise IGOError(f"{_MOST_STEPS} steps from its first guess found no batch for {self.workload.name}")

    def stock(self, schedule: str = "cosine") -> Tuned:
        return self.with_tuned_rate(self.batches()[0].trial._replace(schedule=schedule))

    def control(self, schedule: str) -> Tuned:
        stock, multiple = self.stock(schedule), self.workload.batch_multiple
        (trade,) = self._ledger.results([_traded(stock.trial)])
        if not trade.updates:
            raise IGOError(f"the trade of {stock.trial.name} diverged, so there is no control to match it")
        size = round(stock.trial.batch_size * stock.result.updates / trade.updates / multiple) * multiple
        lr = self.workload.control_lr or stock.trial.lr
        return self.with_tuned_rate(stock.trial._replace(arm="control", batch_size=size, lr=lr))

    def diagnosis(self) -> dict[str, list[Result]]:
        stock, arms = self.stock().trial, ("trade", *self.workload.variants)
        return self._over_seeds([stock, *(_traded(stock, arm) for arm in arms)], DIAGNOSIS_SEEDS)

    def too_large(self) -> tuple[Trial, dict[str, list[Result]]]:
        stock = self.stock().trial
        large = self.with_tuned_rate(stock._replace(batch_size=TOO_LARGE * stock.batch_size)).trial
        return large, self._over_seeds([large, _traded(large)], DIAGNOSIS_SEEDS)

    def final(self, schedule: str) -> dict[str, list[Result]]:
        stock, control = self.stock(schedule).trial, self.control(schedule).trial
        arms = [trial._replace(split=TEST) for trial in (stock, _traded(stock), control)]
        return self._over_seeds(arms, FINAL_SEEDS)

    def _over_seeds(self, arms: Sequence[Trial], seeds: Sequence[int]) -> dict[str, list[Result]]:
        results = self._ledger.results([trial._replace(seed=seed) for seed in seeds for trial in arms])
        return {trial.arm: results[index :: len(arms)] for index, trial in enumerate(arms)}


def _traded(stock: Trial, arm: str = "trade") -> Trial:
    return stock._replace(arm=arm, setting=f"{stock.setting}-{digest_of_rules()}")
