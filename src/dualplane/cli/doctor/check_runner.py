"""Running the checks of `dualplane doctor --gpu` within a time limit, and judging them from every rank's outcomes."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NoReturn

import pydantic

from dualplane.cli.doctor import gpu_checks
from dualplane.cli.doctor.diagnosis import Finding, planes_of
from dualplane.context import CommContext
from dualplane.elastic.commit.saving import rescue
from dualplane.system import lifetime
from dualplane.system.environment import EnvironmentOverride

_NAMES = ("context", *gpu_checks.WORK, "abort")
_LONGEST_PROBLEM = 400  # Every rank reads every rank's.
_FIX = (
    "Run again with NCCL_DEBUG=WARN, and read those ranks' output. If it passes with DUALPLANE_DATA_BACKEND=gloo, "
    "suspect NCCL or the links that it uses. If the job is only slow, raise --timeout."
)
_log = logging.getLogger("dualplane")


class CheckOutcome(pydantic.BaseModel):
    """The outcome of one check on one rank."""

    seconds: float
    problem: str | None = None
    blamed: list[int] = []


class RankChecks(pydantic.BaseModel):
    """All that one rank has to tell the others. A check that it did not come to is left out."""

    planes: dict[str, str] | None = None
    checks: dict[str, CheckOutcome] = {}


class CheckVerdict(pydantic.BaseModel):
    """The outcome of one check in the whole job."""

    name: str
    status: Literal["passed", "failed", "incomplete", "not run"]  # incomplete: only some ranks are known to have passed
    seconds: float  # on the slowest rank
    ranks: list[int]  # those to blame


class CheckRunner:
    """One rank's run through the checks. It goes on after a wrong result, and ends at the first exception.

    Args:
        rank: This process's rank in the job.
        seconds: The time limit for all checks together.
        token: The same on every rank, and new for each run.
    """

    def __init__(self, rank: int, seconds: float, token: str) -> None:
        self.outcomes = RankChecks()
        self.deadline = time.monotonic() + seconds
        self._rank = rank
        self._seconds = seconds
        self._launch = f"{lifetime.current_launch()}-doctor-{token}"  # so that its commits are apart from any job's
        self._name = _NAMES[0]
        self._start = time.monotonic()
        self._ending = threading.RLock()  # Whoever ends the run keeps it: this thread, or the timer's.

    def run(self, give_up: Callable[[], NoReturn]) -> None:
        """Nothing frees a thread that is stuck in the driver, so at the limit another one calls `give_up`."""
        timer = threading.Timer(self._seconds, self._time_out, [give_up])
        timer.daemon = True
        timer.start()
        try:
            # torchrun would take the abort's fault, in its error file, for the cause of any later failure.
            with EnvironmentOverride(lambda: {"DUALPLANE_LAUNCH": self._launch, "TORCHELASTIC_ERROR_FILE": ""}):
                self._run_checks()
        except Exception as error:
            headline = str(error).partition("\n")[0]
            self._note(f"{type(error).__name__}: {headline}", getattr(error, "ranks", ()))
        finally:
            timer.cancel()
            self._ending.acquire()  # If the timer has it, this process is about to end.

    def free_commits(self) -> None:
        """Call it once every rank has ended its checks."""
        rescue.release(self._launch)

    def _run_checks(self) -> None:
        with self._open_context() as ctx:
            self.outcomes.planes = planes_of(ctx)
            self._note(None)
            for name in gpu_checks.WORK:
                self._begin(name)
                problem = gpu_checks.compare(name, ctx)
                ctx.barrier()  # so that a failure meets every rank in the same check
                self._note(problem)
        self._begin("abort")
        level = _log.level
        _log.setLevel(max(level, logging.ERROR))  # The abort drops a commit on purpose, which is logged.
        try:
            self._note(gpu_checks.abort(self._open_context))
        finally:
            _log.setLevel(level)

    def _open_context(self) -> CommContext:
        return CommContext(timeout=self._seconds / 2)  # Its timeout comes first, since it can say who is late.

    def _begin(self, name: str) -> None:
        self._name = name
        self._start = time.monotonic()

    def _note(self, problem: str | None, blamed: Sequence[int] = ()) -> None:
        outcome = CheckOutcome(seconds=round(time.monotonic() - self._start, 3))
        if problem is not None:
            outcome.problem = problem[:_LONGEST_PROBLEM]
            outcome.blamed = list(blamed) or [self._rank]
        with self._ending:
            self.outcomes.checks[self._name] = outcome

    def _time_out(self, give_up: Callable[[], NoReturn]) -> None:
        with self._ending:
            self._note(f"it had not finished when the {self._seconds:g} s for all checks were over.")
            give_up()


def judge(ranks: Sequence[RankChecks]) -> tuple[list[CheckVerdict], list[Finding]]:
    """Each check's verdict, and a finding for each that has failed, in the words of the lowest rank that saw it."""
    checks = []
    findings = []
    for name in _NAMES:
        outcomes = [rank.checks[name] for rank in ranks if name in rank.checks]
        blamed = sorted({rank for outcome in outcomes for rank in outcome.blamed})
        seconds = max((outcome.seconds for outcome in outcomes), default=0.0)
        check = CheckVerdict(name=name, status="passed", seconds=seconds, ranks=blamed)
        if problem := next((outcome.problem for outcome in outcomes if outcome.problem), None):
            check.status = "failed"
            findings.append(Finding("error", name, blamed, f"The check `{name}` failed: {problem}", _FIX))
        elif len(outcomes) < len(ranks):
            check.status = "incomplete" if outcomes else "not run"
        checks.append(check)
    return checks, findings


def gaps(world_size: int, planes: dict[str, str] | None) -> Iterator[str]:
    """What the checks cannot show in this job."""
    if world_size == 1:
        yield (
            "Traffic between GPUs, and an abort of pending NCCL work, since this is a world of one. For those, run "
            "`torchrun --nproc-per-node=gpu -m dualplane doctor --gpu` on two GPUs or more."
        )
    if planes is not None and planes["data"] == "gloo":
        yield "NCCL and its abort. The data backend is gloo, so GPU tensors were staged through the CPU."
