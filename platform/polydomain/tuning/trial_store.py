"""The finished trials of a search, one file each. A search resumes from these alone."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, Literal

from polydomain import storage
from polydomain.models.serialization import write_json
from polydomain.settings import Settings, stored_as
from polydomain.stored_names import WorkPath
from polydomain.training.curves import Curves
from polydomain.tuning.coordinator import TrialCoordinator


class Trial(Settings):
    model_config = stored_as(
        number="number",
        values="values",
        state="state",
        reason="reason",
        partition="partition",
        signature="signature",
        same_as="same_as",
        metrics="metrics",
        curves="curves",
        started="started",
        seconds="seconds",
    )

    number: int
    values: dict[str, Any]
    state: Literal["trained", "repeat", "stopped", "failed"] = "failed"
    """A repeat has nearly the partition of the trial `same_as`, and takes its metrics."""
    reason: str = ""
    partition: str | None = None
    signature: str | None = None
    same_as: int | None = None
    metrics: dict[str, float] = {}
    curves: Curves = {}
    started: float = 0
    seconds: float = 0

    @property
    def score(self) -> float | None:
        return self.metrics.get("score")

    def get_directory(self, work_directory: str) -> str:
        """After an interruption, the same number may get other values."""
        digest = hashlib.sha256(json.dumps(self.values, sort_keys=True).encode()).hexdigest()
        return storage.join(
            work_directory, WorkPath.TRIAL_CHECKPOINTS, f"{self.number}-{digest[:12]}"
        )


class TrialStore:
    def __init__(self, work_directory: str, trial_count: int) -> None:
        self._work_directory, self._directory = (
            work_directory,
            storage.join(work_directory, WorkPath.TRIAL_RECORDS),
        )
        names = [name for name in storage.list_files(self._directory) if name.endswith(".json")]
        records = (storage.read_bytes(storage.join(self._directory, name)) for name in names)
        self.trials = {trial.number: trial for trial in map(Trial.model_validate_json, records)}
        self.pending_numbers = [
            number for number in range(trial_count) if number not in self.trials
        ]
        self.annotate: Callable[[Trial], Trial] = lambda trial: trial
        """Adds to a trained trial's record before it is saved."""
        self.on_saved: Callable[[Trial], None] = lambda trial: None
        self._deferred: list[Trial] = []

    def create_coordinator(self) -> TrialCoordinator:
        """Return a coordinator that knows the finished trials."""
        originals = [trial for trial in self.trials.values() if trial.same_as is None]
        owners = {trial.partition: trial.number for trial in originals if trial.partition}
        signatures = {trial.number: trial.signature for trial in originals if trial.signature}
        metrics = {trial.number: trial.metrics for trial in originals}
        return TrialCoordinator(owners, metrics, signatures)

    def complete_trial(self, trial: Trial) -> list[Trial]:
        """Return the trials that this completes. A repeat is deferred until its original ends."""
        self._deferred.insert(0, self.annotate(trial) if trial.state == "trained" else trial)
        completed = []
        for deferred in list(self._deferred):
            if deferred.same_as is None or deferred.same_as in self.trials:
                self._deferred.remove(deferred)
                completed.append(self._save(deferred))
        return completed

    def get_best_trial(self) -> Trial | None:
        """Ties go to fewer branches, and then to the lower trial number."""
        return min(
            (trial for trial in self.trials.values() if trial.state == "trained"),
            key=lambda trial: (-trial.metrics["score"], trial.metrics["branches"], trial.number),
            default=None,
        )

    def get_pareto_front(self) -> list[int]:
        """Return the non-dominated trials in score and branch count, by ascending branch count."""
        trained = [trial for trial in self.trials.values() if trial.state == "trained"]
        front: list[Trial] = []
        for trial in sorted(
            trained, key=lambda t: (t.metrics["branches"], -t.metrics["score"], t.number)
        ):
            if not front or trial.metrics["score"] > front[-1].metrics["score"]:
                front.append(trial)
        return [trial.number for trial in front]

    def _save(self, trial: Trial) -> Trial:
        if trial.same_as is not None:
            inherited = self.trials[trial.same_as].metrics
            trial = trial.model_copy(update={"metrics": inherited | trial.metrics})
        write_json(storage.join(self._directory, f"{trial.number:05}.json"), trial.model_dump())
        previous_best = self.get_best_trial()
        self.trials[trial.number] = trial
        # Only the best trial's weights are published, and each trial's may be large.
        for finished in (previous_best, trial):
            if finished is not None and finished is not self.get_best_trial():
                storage.remove_tree(finished.get_directory(self._work_directory))
        self.on_saved(trial)
        return trial
