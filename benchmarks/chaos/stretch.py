"""Take one training run through its faults, and compare its end with an undisturbed run's."""

from __future__ import annotations

import contextlib
import functools
import random
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from benchmarks.chaos import endings, host, launchers, plan
from benchmarks.chaos.ledger import Ledger
from benchmarks.chaos.mishaps import MishapDealer
from benchmarks.chaos.plan import Ending, Fault, Mishap, Stretch
from benchmarks.training_job import Job
from benchmarks.watched_job import JobError, WatchedJob, follow

_DOCKER_SHM_MB = 64
_BALLAST_MB = 40  # Two commits of it do not fit.
_FRUITLESS_LAUNCHES = 3  # in a row, after which the run is given up


class Run:
    """A stretch that is being played: its launches, one after the other, on one checkpoint directory."""

    def __init__(self, stretch: Stretch, seed: int, workers: int) -> None:
        self.dealt: list[Fault] = []
        self.landed: list[tuple[str, str]] = []  # each mishap's kind, and the phase in which it found the worker
        self._stretch = stretch
        self._waiting = deque(stretch.faults)
        self._rng = random.Random(f"{seed} {stretch}")
        self._directory = tempfile.TemporaryDirectory()
        self._job = Job(Path(self._directory.name), workers=workers, ballast=_BALLAST_MB * stretch.is_cramped)
        self._events_read = 0  # of the present launch
        self.ledger = Ledger(self._job)

    def play(self) -> None:
        print(f"\n{len(self._waiting)} faults for {self._stretch}:")
        with (
            self._directory,
            host.tmpfs(host.SHM, _DOCKER_SHM_MB if self._stretch.is_cramped else 1024),
            host.tmpfs(self._job.directory / "checkpoints", 32 + 10 * self._job.ballast),
        ):
            fruitless = 0
            while self._waiting and fruitless < _FRUITLESS_LAUNCHES:
                before = len(self.dealt)
                with self._expecting_progress():
                    self._disturb_launch()
                fruitless = fruitless + 1 if len(self.dealt) == before else 0
            with self._expecting_progress():
                self._compare(self._finish())

    def _disturb_launch(self) -> None:
        """Start the job, and deal it the next mishaps and the next ending."""
        with self._launch(self._waiting[0].launcher, self._waiting[0].ranks) as job:
            dealer = MishapDealer(job, self._rng)
            while isinstance(fault := self._waiting[0], Mishap):
                victim = dealer.aim(fault)
                self._begin(job)
                self.landed.append((fault.kind, dealer.strike(fault, victim)))
            assert isinstance(fault, Ending)
            endings.aim(job, self._rng)
            self._begin(job)
            for check, details in endings.strike(job, fault, self._rng):
                self.ledger.breach(check, details)
            has_restarted = fault.signal is not None and job.processes.poll() is None
            if has_restarted:
                job.finish()
        if fault.must_write or has_restarted:
            self.ledger.check_disk()

    def _begin(self, job: WatchedJob) -> None:
        """The next fault is about to be dealt: what goes wrong from here on is its doing."""
        self._read(job)
        self.ledger.culprit = self._waiting.popleft()
        self.dealt.append(self.ledger.culprit)
        print(time.strftime("%H:%M:%S"), self.ledger.culprit)

    def _finish(self) -> dict[str, object]:
        last = self._stretch.faults[-1]
        resizes = isinstance(last, Ending) and last.resizes
        with self._launch("python", plan.other_size(last.ranks, self._rng) if resizes else last.ranks) as job:
            endings.await_commits(job, 3)
            return job.finish()

    def _compare(self, result: dict[str, object]) -> None:
        steps = result["steps"]
        assert isinstance(steps, int)
        with tempfile.TemporaryDirectory() as directory, host.tmpfs(host.SHM, 1024):
            calm = self._job._replace(directory=Path(directory), steps=steps, workers=0, save_every=steps + 1)
            start = functools.partial(launchers.start, "python", plan.USUAL_RANKS, calm)
            with follow(calm.directory, start) as job:
                for step in range(0, steps, 100):  # A long run takes more than one wait's patience.
                    job.until(lambda step=step: bool(job.events) and job.events[-1].step >= step, "go on")
                expected = job.result()
        undisturbed = Ledger(calm)
        undisturbed.read(job.events)
        self.ledger.check_samples(undisturbed, steps, self._stretch)
        if not self._stretch.resizes and result != expected:
            self.ledger.breach("an undisturbed run's bits", f"{result}, not {expected}", self._stretch)
        print(f"Compared {steps} steps' samples{'' if self._stretch.resizes else ', and the final bits'}.")

    @contextlib.contextmanager
    def _launch(self, launcher: str, ranks: int) -> Iterator[WatchedJob]:
        self._events_read = 0
        start = functools.partial(launchers.start, launcher, ranks, self._job)
        with contextlib.ExitStack() as afterwards, follow(self._job.directory, start) as job:
            afterwards.callback(self._read, job)
            job.next_event(lambda event: event.phase == "resume", since=0)
            yield job

    def _read(self, job: WatchedJob) -> None:
        news = job.events[self._events_read :]
        self._events_read += len(news)
        self.ledger.read(news)

    @contextlib.contextmanager
    def _expecting_progress(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            self.ledger.breach("the job goes on or ends as it should", str(error))
