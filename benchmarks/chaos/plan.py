"""Which faults a seed deals, in which order, and under which launcher."""

from __future__ import annotations

import abc
import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from signal import SIGALRM, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR2, SIGXCPU, Signals
from typing import TypeVar

T = TypeVar("T")

# "kill twice" also kills the rank's newest process a moment later: the spare, or the worker that is just joining.
KINDS = ("kill one", "kill all", "kill twice", "raise", "stop")
PHASES = ("step", "load", "commit", "save", "build", "sync")
SIGNALS = (SIGKILL, SIGTERM, SIGHUP, SIGINT, SIGQUIT, SIGUSR2, SIGXCPU, SIGALRM)
TARGETS = ("one worker", "the launcher", "all")
AGENTS = ("torchrun", "dualplane run", "run_elastic")
BARE = ("python", "SLURM")  # processes with no launcher above them, which are cheap to start
USUAL_RANKS = 2
SIZES = (1, 2, 3)
ENDINGS_SHARE = 0.4
_FORWARDED = (SIGTERM, SIGHUP, SIGINT, SIGQUIT)  # torchrun passes these to its workers, and dies of the others


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fault(abc.ABC):
    """Something that is done to a running job."""

    number: int = 0
    launcher: str = "run_elastic"
    ranks: int = USUAL_RANKS

    def __str__(self) -> str:
        return f"fault {self.number} ({self.describe()}; {self.launcher}, {self.ranks} rank{'s' * (self.ranks > 1)})"

    @abc.abstractmethod
    def describe(self) -> str:
        """What is done, in a few words."""

    @property
    def spares_memory(self) -> bool:
        """Whether a copy of the last commit can survive it."""
        return True


@dataclasses.dataclass(frozen=True)
class Mishap(Fault):
    """A fault of `run_elastic`'s workers, which it mends within the launch."""

    kind: str
    phase: str

    def describe(self) -> str:
        return f"{self.kind} in {self.phase}"


@dataclasses.dataclass(frozen=True)
class Ending(Fault):
    """A fault that can end the launch. With neither a signal nor a full disk, the job is asked to stop."""

    signal: Signals | None = None
    target: str = "all"
    deletes_memory: bool = False
    fills_disk: bool = False
    resizes: bool = False  # the rerun has another size

    def describe(self) -> str:
        first = "/dev/shm folder deleted, then " if self.deletes_memory else ""
        last = ", then a rerun at another size" if self.resizes else ""
        if self.signal is not None:
            return f"{first}{self.signal.name} to {self.target}{last}"
        return f"{first}{'a full disk' if self.fills_disk else 'a clean end'}{last}"

    @property
    def spares_memory(self) -> bool:
        is_abrupt = self.signal == SIGKILL or (self.signal is not None and self.leaves_orphans)
        return not (self.deletes_memory and is_abrupt)

    @property
    def leaves_orphans(self) -> bool:
        """Whether the launcher may die and leave its workers training, so that they have to be killed."""
        return self.target == "the launcher" and self.launcher != "run_elastic" and self.signal not in _FORWARDED

    @property
    def must_write(self) -> bool:
        """Whether the whole job is told of its end, and so must leave its last commit on disk."""
        if self.signal is None:
            return not self.fills_disk
        if self.target == "the launcher":
            return self.signal in _FORWARDED
        return self.target == "all" and self.signal != SIGKILL


@dataclasses.dataclass
class Stretch:
    """One training run, from a fresh start to its result, and the faults that it meets."""

    resizes: bool
    is_cramped: bool  # /dev/shm is Docker's default, and too small for the commits
    share: float  # of all endings
    faults: list[Fault] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        return f"the run {'with resizes' if self.resizes else 'at one size'}{' in a 64 MB /dev/shm' * self.is_cramped}"


def draw(faults: int, seed: int) -> list[Stretch]:
    rng = random.Random(seed)
    stretches = [
        Stretch(resizes=False, is_cramped=False, share=0.4),
        Stretch(resizes=True, is_cramped=False, share=0.35),
        Stretch(resizes=False, is_cramped=True, share=0.15),
        Stretch(resizes=True, is_cramped=True, share=0.1),
    ]
    endings = min(faults, max(1, round(faults * ENDINGS_SHARE)))
    _add_endings(stretches, endings, rng)
    _add_mishaps(stretches, faults - endings, rng)
    numbers = itertools.count(1)
    for stretch in stretches:
        stretch.faults = [dataclasses.replace(fault, number=next(numbers)) for fault in stretch.faults]
    return [stretch for stretch in stretches if stretch.faults]


def _deal(cards: Sequence[T], rng: random.Random) -> Iterator[T]:
    """Every card once before any comes again, so that a short run has some of each."""
    while True:
        yield from rng.sample(cards, len(cards))


def _endings(rng: random.Random) -> Iterator[Ending]:
    signals = [Ending(number, target) for number in SIGNALS for target in TARGETS]
    alone = _deal(signals, rng)
    after_deletion = _deal(signals, rng)
    for kind in _deal([*["signal"] * 7, "full disk", "deletion", "deletion and signal"], rng):
        if kind == "signal":
            yield next(alone)
        elif kind == "deletion and signal":
            yield dataclasses.replace(next(after_deletion), deletes_memory=True)
        else:
            yield Ending(fills_disk=kind == "full disk", deletes_memory=kind == "deletion")


def _add_endings(stretches: list[Stretch], count: int, rng: random.Random) -> None:
    endings = _endings(rng)
    agents = itertools.chain(["run_elastic"], _deal(AGENTS, rng))
    launchers = _deal([*BARE, *BARE, None], rng)  # None stands for an agent, whose cold start takes seconds.
    shares = itertools.accumulate(stretch.share for stretch in stretches)
    drawn = 0
    for stretch, share in zip(stretches, shares, strict=True):
        ranks = USUAL_RANKS
        while drawn < round(share * count):
            ending = next(endings)
            needs_agent = drawn == 0 or ending.target == "the launcher"  # The first gives the mishaps a launch.
            launcher = (None if needs_agent else next(launchers)) or next(agents)
            resizes = stretch.resizes and (not stretch.faults or rng.random() < 0.7)
            stretch.faults.append(dataclasses.replace(ending, launcher=launcher, ranks=ranks, resizes=resizes))
            if resizes:
                ranks = other_size(ranks, rng)
            drawn += 1


def _add_mishaps(stretches: list[Stretch], count: int, rng: random.Random) -> None:
    """Share them out over the launches of `run_elastic`, ahead of each one's ending."""
    kinds = _deal(KINDS, rng)
    phases = _deal(PHASES, rng)
    launches = sum(fault.launcher == "run_elastic" for stretch in stretches for fault in stretch.faults)
    counts = (len(range(launch, count, launches)) for launch in range(launches))
    for stretch in stretches:
        faults: list[Fault] = []
        for ending in stretch.faults:
            if ending.launcher == "run_elastic":
                faults += [Mishap(next(kinds), next(phases), ranks=ending.ranks) for _ in range(next(counts))]
            faults.append(ending)
        stretch.faults = faults


def other_size(ranks: int, rng: random.Random) -> int:
    return rng.choice([size for size in SIZES if size != ranks])
