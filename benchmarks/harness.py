"""Timing several ways to do one job, turn about in the same processes, with results checked; and the table of it."""

from __future__ import annotations

import ctypes
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import dualplane as dp

OURS = "dualplane"
TURN_SECONDS = 0.03  # a quick call is repeated for about this long in each turn
FEWEST_TURNS = 3


class Entry(NamedTuple):
    """One contender. `reset` runs before each turn and `check` after it, both off the clock."""

    run: Callable[[], Any]
    check: Callable[[Any], bool]
    reset: Callable[[], Any] | None = None
    repeatable: bool = True  # false if each run needs its own reset


@dataclass
class Result:
    """What one row of a table measured, and what it should reach."""

    name: str
    seconds: dict[str, list[float]]  # a call's time in each turn, on the slowest rank
    targets: Mapping[str, float] = field(default_factory=dict)  # the least for each peer's time over ours
    peaks: Mapping[str, float] = field(default_factory=dict)  # in MB
    peak_within: str | None = None  # the peer whose peak ours should not exceed

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def ratios(self, peer: str) -> list[float]:
        """The quartiles of the peer's time over ours. They are taken turn by turn, since a machine's speed drifts."""
        ratios = [theirs / ours for theirs, ours in zip(self.seconds[peer], self.seconds[OURS], strict=True)]
        return statistics.quantiles(ratios, n=4, method="inclusive") if len(ratios) > 1 else ratios * 3

    def verdicts(self) -> dict[str, bool]:
        """Each target in words, and whether it is met."""
        met = {f"{least:.3g}x {peer}": self.ratios(peer)[1] >= least for peer, least in self.targets.items()}
        if self.peak_within:
            met[f"{self.peak_within}'s peak"] = self.peaks[OURS] <= self.peaks[self.peak_within]
        return met


def contest(
    ctx: dp.CommContext,
    entries: Mapping[str, Entry],
    turns: int,
    budget: float = math.inf,
    settle: Callable[[], None] = lambda: None,
) -> dict[str, list[float]]:
    """Seconds a call in each of `turns` turns, or in fewer once `budget` seconds are spent. `settle` awaits a GPU."""

    def take_turn(name: str, repeats: int) -> float:
        run, check, reset, _ = entries[name]
        if reset:
            reset()
        settle()
        ctx.barrier()
        start = time.perf_counter()
        for _ in itertools.repeat(None, repeats):  # with the call of `run`, this costs some tens of nanoseconds
            result = run()
        settle()
        seconds = ctx.all_reduce(time.perf_counter() - start, op="max")
        if reset and repeats > 1:  # a sum in place has fed on its own results
            reset()
            result = run()
        if not check(result):
            raise RuntimeError(f"{name} gave a wrong result on rank {ctx.rank}")
        return seconds / repeats

    def warm_up(name: str) -> int:
        """How many calls fill a turn. A lone call is cold, so the count grows in steps."""
        repeats = 1
        seconds = take_turn(name, repeats)
        if seconds < 10 * TURN_SECONDS:
            seconds = take_turn(name, repeats)
        while entries[name].repeatable and seconds * repeats < TURN_SECONDS / 2:
            repeats = min(math.ceil(TURN_SECONDS / seconds), 30 * repeats)
            seconds = take_turn(name, repeats)
        return repeats

    repeats = {name: warm_up(name) for name in entries}
    samples: dict[str, list[float]] = {name: [] for name in entries}
    deadline = time.monotonic() + budget
    for turn in range(turns):
        if turn >= FEWEST_TURNS and ctx.broadcast(time.monotonic() > deadline):
            break
        for name in reversed(list(entries)) if turn % 2 else entries:
            samples[name].append(take_turn(name, repeats[name]))
    return samples


def release_memory() -> None:
    """Hand freed memory back to the system, so that the next call has to fault its pages in."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def peak_megabytes(ctx: dp.CommContext, entry: Entry) -> float:
    """The most that a rank's resident memory rises during a call, with its result."""

    def read(name: str) -> int:
        status = Path("/proc/self/status").read_text()
        return int(status.split(f"{name}:")[1].split()[0]) * 1024

    release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read("VmRSS")
    result = entry.run()
    peak = read("VmHWM")
    del result  # only now, since the kernel's record of a past peak is coarse
    return ctx.all_reduce(max(peak - before, 0) / 1e6, op="max")


def format_seconds(seconds: float) -> str:
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def table_head(peers: Sequence[str]) -> str:
    return f"| work | {OURS} | {' | '.join(peers)} | target |\n|---|{'--:|' * (1 + len(peers))}---|"


def table_row(result: Result, peers: Sequence[str], quartiles: bool = True) -> str:
    """A line of Markdown. A peer's cell has its time, and that over ours."""

    def cell(name: str) -> str:
        if name not in result.seconds:
            return ""
        text = format_seconds(result.median(name))
        if name != OURS:
            low, ratio, high = result.ratios(name)
            text += f", {ratio:,.{0 if ratio >= 20 else 2}f}x"
            text += f" ({low:.2f}-{high:.2f})" if quartiles else ""
        return text + (f", peak {result.peaks[name]:.0f} MB" if name in result.peaks else "")

    targets = ", ".join(target if met else f"**{target}: MISSED**" for target, met in result.verdicts().items())
    return f"| {' | '.join([result.name, *map(cell, (OURS, *peers)), targets])} |"
