"""Whether a job gets anywhere between its restarts. Workers leave marks in the launch's folder for its supervisor."""

from pathlib import Path

from dualplane.errors import ignoring
from dualplane.system import lifetime

COMMITTED = "committed"  # Its text changes with each start that commits something new.
RESUMED = "resumed"  # Its text changes with each start that goes on from an earlier commit.

KEEP_THE_DIRECTORY = (
    "A State is found again by its checkpoint directory, or without one by its items' names, so every start must "
    "give the same: choose a name with the time in it once, outside the code that is restarted."
)


def mark(state_folder: Path, kind: str, text: str) -> None:
    if lifetime.is_supervised():
        with ignoring(OSError):
            lifetime.set_link(state_folder.parent / f"{kind}.{state_folder.name}", text)


class ProgressTracker:
    """A supervisor's view of a launch. Commits are collective, so this host's marks speak for all hosts."""

    def __init__(self, launch: str) -> None:
        self._folder = lifetime.folder_of(launch)
        self._committed = self._read(COMMITTED)
        self._resumed = self._read(RESUMED)
        self._newcomers: set[str] = set()  # The States that made their first commits in the last attempt.
        self.advice = ""  # A line to add to an error, if the last attempt made commits that did not count.

    def has_advanced(self) -> bool:
        """Whether the attempt since the last call made commits that the next one can go on from."""
        committed = self._read(COMMITTED)
        resumed = self._read(RESUMED)
        changed = {name for name, text in committed.items() if text != self._committed.get(name)}
        newcomers = changed - self._committed.keys()
        was_abandoned = self._newcomers and all(resumed.get(one) == self._resumed.get(one) for one in self._newcomers)
        counted = changed - newcomers if was_abandoned else changed
        self.advice = f"\nEach start began afresh. {KEEP_THE_DIRECTORY}" if changed and not counted else ""
        self._committed |= committed
        self._resumed |= resumed
        self._newcomers = newcomers if counted else self._newcomers | newcomers
        return bool(counted)

    def _read(self, kind: str) -> dict[str, str | None]:
        return {link.suffix: lifetime.read_link(link) for link in self._folder.glob(f"{kind}.*")}
