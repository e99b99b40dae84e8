"""The checks, made on what the workers have announced."""

from __future__ import annotations

from collections.abc import Iterable

import dualplane as dp
from benchmarks.chaos.plan import Fault
from benchmarks.training_job import Event, Job


class Ledger:
    """One run's record of commits and samples over all its launches, and of the checks that were broken."""

    def __init__(self, job: Job) -> None:
        self.broken: list[str] = []
        self.resumes = 0
        self.culprit: Fault | None = None  # the last fault that was dealt
        self._job = job
        self._committed = 0  # the last commit that has returned on any rank
        self._saved = 0  # the last of them that was a `save()`
        self._shares: dict[int, dict[int, Event]] = {}  # by step and rank, from the last time that the step was run

    def breach(self, check: str, details: str, culprit: object = None) -> None:
        self.broken.append(f'BROKEN: {culprit or self.culprit or "the first launch"} broke "{check}": {details}')
        print(self.broken[-1])

    def read(self, events: Iterable[Event]) -> None:
        for event in events:
            if event.phase == "load":
                self._committed = max(self._committed, event.step)
                if self._job.saves_at(event.step):
                    self._saved = max(self._saved, event.step)
            elif event.phase == "resume":
                self._check_resume(event)
            elif event.phase == "step":
                shares = self._shares.get(event.step, {})
                kept = {rank: share for rank, share in shares.items() if share.world_size == event.world_size}
                self._shares[event.step] = {**kept, event.rank: event}

    def check_disk(self) -> None:
        """The job is over, and its last commit must be on disk."""
        try:
            step = dp.load_checkpoint(self._job.directory / "checkpoints")["step"]
        except dp.DualplaneError as error:
            self.breach("the last commit is on disk", f"commit {self._committed} had returned, but {error}")
            return
        if step < self._committed:
            self.breach("the last commit is on disk", f"commit {self._committed} had returned, but disk has {step}")

    def check_samples(self, undisturbed: Ledger, steps: int, run: object) -> None:
        wrong = [step for step in range(steps) if self.batch(step) != undisturbed.batch(step) or not self.batch(step)]
        if wrong:
            self.breach("an undisturbed run's samples", f"{len(wrong)} steps differ, from step {wrong[0]} on", run)

    def batch(self, step: int) -> list[tuple[int, int]]:
        """The epoch and index of each of a step's samples."""
        return sorted((share.epoch, index) for share in self._shares.get(step, {}).values() for index in share.samples)

    def _check_resume(self, event: Event) -> None:
        self.resumes += event.rank == 0
        least = self._committed if self.culprit is None or self.culprit.spares_memory else self._saved
        if event.step < least:
            self.breach("no commit is lost", f"commit {least} had returned, but the run resumed from {event.step}")
        self._committed = event.step  # A loss is one fault's doing, and not the next one's too.
        self._saved = min(self._saved, event.step)
