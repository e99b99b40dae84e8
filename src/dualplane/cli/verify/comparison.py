"""Compare the commits of a run with those of an undisturbed one, and say where they part."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dualplane.cli.verify.local_job import CommitFingerprints, ValueLocation
from dualplane.elastic.items.names import GLOBAL_GENERATORS
from dualplane.formatting import name_ranks

_MOST_ITEMS = 8
_MOST_REPEATS = 100  # in a row, beyond which a run is getting nowhere
_GENERATORS = {"python": "Python's", "numpy": "numpy's", "torch": "torch's", "cuda": "CUDA's"}


class Divergence(NamedTuple):
    """The first point at which a run departs from the undisturbed one."""

    text: str
    is_fresh_start: bool = False  # A resume has not found the State's commits.
    items: tuple[str, ...] = ()


class RunComparison:
    """A run's progress along the `reference` commits. `has_ended` says that the script ended after those.

    A commit that only repeats the one before it need not be in both runs: after a resume, a script may rightly save
    again what it had just saved, or skip that.
    """

    def __init__(self, reference: Sequence[CommitFingerprints], has_ended: bool) -> None:
        self.has_advanced = False  # Whether the last commit that was taken is a new one of the reference's.
        self._has_ended = has_ended
        self._expected: dict[object, list[CommitFingerprints]] = {}  # By State, with no repeats.
        self._ahead: defaultdict[object, dict[int, int]] = defaultdict(dict)  # Its positions at the numbers to come.
        for commit in reference:
            earlier = self._expected.setdefault(commit.state, [])
            if not earlier or earlier[-1].values != commit.values:
                earlier.append(commit)
            self._ahead[commit.state][commit.number] = len(earlier)
        self._idle = {state: _idle_generators(commits) for state, commits in self._expected.items()}
        self._matched = dict.fromkeys(self._expected, 0)  # How many of each State's commits the run has made.
        self._positions: dict[tuple[object, int], int] = {}  # The same, as of each State's commit of each number.
        self._repeats = 0
        self._first_repeat: Divergence | None = None  # of those that the reference lacks

    @property
    def remaining(self) -> int:
        missing = {state: len(commits) - self._matched[state] for state, commits in self._expected.items()}
        return sum(max(count, len(self._ahead[state])) for state, count in missing.items())

    @property
    def is_complete(self) -> bool:
        """Whether the run has nothing more to show. One that should end must do so."""
        return not (self.remaining or self._has_ended)

    def take(self, commit: CommitFingerprints) -> Divergence | None:
        """Note the run's next commit."""
        self.has_advanced = False
        self._repeats += 1
        state = commit.state
        if state not in self._expected:
            return Divergence(f"{_title(commit)} began anew, where the undisturbed run had no such State.", True)
        expected = self._expected[state]
        position = self._positions.get((state, commit.number - 1), 0)  # A commit that a kill cut short comes again.
        due = expected[position] if position < len(expected) else None
        is_repeat = position > 0 and not self._differing(expected[position - 1], commit)
        if due is not None and not self._differing(due, commit):
            position += 1
        elif self._repeats > _MOST_REPEATS or not (is_repeat or (due is None and not self._has_ended)):
            # If the script turns out to start over at each resume, that is also what its first repeat was.
            has_gone_back = any(not self._differing(earlier, commit) for earlier in expected[:position])
            return (self._first_repeat if has_gone_back else None) or self._describe(due, commit)
        elif due is not None and due.number == commit.number:
            self._first_repeat = self._first_repeat or self._describe(due, commit)
        self._positions[state, commit.number] = position
        is_in_step = self._ahead[state].get(commit.number) == position
        self._ahead[state] = {number: at for number, at in self._ahead[state].items() if number > commit.number}
        if is_in_step or position > self._matched[state]:
            self._matched[state] = max(position, self._matched[state])
            self.has_advanced = True
            self._repeats = 0
        return None

    def end(self) -> Divergence | None:
        """Note that the script has ended."""
        for state, commits in self._expected.items():
            if missing := commits[self._matched[state] :]:
                return Divergence(f"The script ended before {self._name(missing[0])}, which the undisturbed run made.")
        return None

    def _differing(self, due: CommitFingerprints, commit: CommitFingerprints) -> list[ValueLocation]:
        idle = self._idle[due.state]
        places = due.values | commit.values
        return [place for place in places if due.values.get(place) != commit.values.get(place) and place not in idle]

    def _describe(self, due: CommitFingerprints | None, commit: CommitFingerprints) -> Divergence:
        if due is None:
            return Divergence(f"The script went on to {self._name(commit)}, where the undisturbed run had ended.")
        by_item: defaultdict[str, list[ValueLocation]] = defaultdict(list)
        for place in self._differing(due, commit):
            by_item[place.item].append(place)
        items = sorted(by_item, key=lambda item: item == GLOBAL_GENERATORS)
        lines = [f"The first difference is in {self._name(due)}:"]
        lines += [_describe_item(by_item[item], due, commit) for item in items[:_MOST_ITEMS]]
        lines += [f"and {len(items) - _MOST_ITEMS} more items"] * (len(items) > _MOST_ITEMS)
        return Divergence("\n  ".join(lines), items=tuple(items))

    def _name(self, commit: CommitFingerprints) -> str:
        name = f"commit {commit.number}"
        if len(self._expected) == 1:
            return name
        return f"{name} of {_title(commit)}, State {list(self._expected).index(commit.state) + 1} of the script"


def _idle_generators(commits: Sequence[CommitFingerprints]) -> set[ValueLocation]:
    """The global generators that nothing draws from. Each process seeds them anew, which then does no harm."""
    first = commits[0].values
    generators = (place for place in first if place.item == GLOBAL_GENERATORS)
    return {place for place in generators if all(commit.values.get(place) == first[place] for commit in commits)}


def _describe_item(places: Sequence[ValueLocation], due: CommitFingerprints, commit: CommitFingerprints) -> str:
    first = places[0]
    keys = list(dict.fromkeys(place.key for place in places))
    ranks = name_ranks([place.rank for place in places if place.key == first.key])
    if first.item == GLOBAL_GENERATORS:
        return f"{' and '.join(_GENERATORS.get(key, key) for key in keys)} global random generator, on {ranks}"
    was, now = (one.values.get(first, "nothing") for one in (due, commit))
    key = f", key {first.key}" if first.key else ""
    more = f" ({len(keys)} of its keys differ)" if len(keys) > 1 else ""
    return f"item {first.item!r}{key}, on {ranks}: {now} instead of {was}{more}"


def _title(commit: CommitFingerprints) -> str:
    names = {place.item for place in commit.values if place.item.isidentifier()} - {GLOBAL_GENERATORS}
    return f"State({', '.join(sorted(names))})"
