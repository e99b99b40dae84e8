"""ResumableLoader: what a trainer iterates in place of its own loader."""

import copy
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from dualplane import _torch
from dualplane.elastic.items.references.containers import has_state_dict
from dualplane.errors import UsageError
from dualplane.integrations.replay.indexed import IndexedPasses
from dualplane.integrations.replay.passes import LOOK_AHEAD
from dualplane.integrations.replay.streamed import StreamedPasses
from dualplane.integrations.replay.variables import LoaderVariables


class ResumableLoader:
    """A stand-in for a loader, which gives the same batches and makes the same random draws, and can be resumed.

    Args:
        loader: A DataLoader, or anything else that can be iterated once an epoch.
        again: How many of a pass's first batches a resume gives once more, for a trainer that pads with them.
    """

    def __init__(self, loader: Any, *, again: int = 0) -> None:
        if isinstance(loader, Iterator):
            raise UsageError(
                f"the training data is a {type(loader).__name__}, which can be read only once, so a restart could not "
                "find its place in it. Give a DataLoader, or an object whose __iter__ begins an epoch."
            )
        if not getattr(loader, "in_order", True):
            raise UsageError("a DataLoader with in_order=False has no order for a restart to go on in. Set it to True.")
        self.loader = loader
        self._resumed: Iterator[Any] | None = None
        is_map_style = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        self._passes: IndexedPasses | StreamedPasses | _StatefulPasses
        if is_map_style and _torch.iterates_as_torch_does(loader) and not again:
            self._passes = IndexedPasses(loader)
        elif has_state_dict(loader) and not is_map_style and not again:  # torchdata's forgets a map-style one's order.
            self._passes = _StatefulPasses(loader)
        else:
            self._passes = StreamedPasses(loader, again)
        weakref.finalize(self, self._passes.close).atexit = False  # Workers must not wait for the cycle collector.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Trainers ask whether they have a DataLoader."""
        return type(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        """Begin a pass, or go on with the one that was resumed."""
        ready = self._resumed
        self._resumed = None
        if ready is None:
            self._passes.begin()
        return itertools.chain(ready or (), map(lambda _: self._passes.fetch(), itertools.repeat(None)))  # noqa: C417

    def end_pass(self) -> None:
        """The trainer will take no more batches of this pass."""
        self._resumed = None
        self._passes.end()

    def position(self) -> Any:
        """What a commit is to hold, for this rank."""
        return self._passes.position()

    def resume(self, position: Any, used: int, *, is_exact: bool = True) -> None:
        """Return to a position. It leaves the global generators as they are, and must come before all else that draws.

        Args:
            position: None is the start of a pass. In mid-pass, the loader must have been told its epoch.
            used: How many of the pass's batches the trainer has trained on. It may have fetched `LOOK_AHEAD` more.
            is_exact: False if the batches are now cut otherwise. The pass keeps its order, and `used` counts new ones.
        """
        ready = self._passes.resume(position, used, is_exact=is_exact)
        self._resumed = None if ready is None else iter(ready)


class _StatefulPasses:
    """The recorder for a loader with a state dict of its own."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._iterator: Iterator[Any] | None = None
        self._fetched = 0
        self._before: dict[int, Any] = {}  # Its state before each of the last batches.

    def begin(self) -> None:
        self.end()
        self._iterator = iter(self._loader)

    def fetch(self) -> Any:
        assert self._iterator is not None
        self._before.pop(self._fetched - LOOK_AHEAD, None)
        self._before[self._fetched] = copy.deepcopy(self._loader.state_dict())
        batch = next(self._iterator)
        self._fetched += 1
        return batch

    def end(self) -> None:
        self._iterator = None
        self._fetched = 0
        self._before = {}

    close = end

    def position(self) -> dict[str, Any]:
        states = {self._fetched: self._loader.state_dict()} | self._before
        return {"states": states, "is_open": self._iterator is not None}

    def resume(self, position: dict[str, Any] | None, used: int, *, is_exact: bool) -> list[Any] | None:
        """If the batches are cut otherwise, that is the loader's own business, and `used` is the old number."""
        self.end()
        if position is None:
            return None
        self._loader.load_state_dict(position["states"][used if position["is_open"] else 0])
        if not position["is_open"]:
            return None
        with LoaderVariables({}).preserved():
            self.begin()
        self._fetched = used
        return []
