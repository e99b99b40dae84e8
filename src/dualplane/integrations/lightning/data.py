"""The loaders of the training loop and of the validation loop."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import msgpack
from torch.utils.data import DataLoader

from dualplane.integrations.lightning import private
from dualplane.integrations.lightning.private import Method
from dualplane.integrations.replay import ResumableLoader
from dualplane.integrations.replay.variables import LoaderVariables


class CountedLoader:
    """A ResumableLoader, and the number of batches that its pass has given."""

    def __init__(self, loader: Any) -> None:
        self.resumable = ResumableLoader(loader)
        self.given = 0
        self.has_run_out = False
        self._is_resumed = False

    def __len__(self) -> int:
        return len(self.resumable)

    def __iter__(self) -> Iterator[Any]:
        self.given = self.given if self._is_resumed else 0
        self._is_resumed = False
        return map(self._take, itertools.repeat(iter(self.resumable)))

    def resume(self, position: Any, used: int, *, is_exact: bool) -> None:
        self.resumable.resume(position, used, is_exact=is_exact)
        self.given = used
        self._is_resumed = used > 0

    def _take(self, batches: Iterator[Any]) -> Any:
        self.has_run_out = True
        batch = next(batches)
        self.has_run_out = False
        self.given += 1
        return batch


class LoopLoaders:
    """A loop's loaders, made resumable. Only its iterators get the stand-ins, so a hook may iterate the real ones."""

    def __init__(self, trainer: Any, loop: Any, patches: contextlib.ExitStack) -> None:
        self.is_synced = False
        self.as_given: Any = None  # What the program last gave, before Lightning put in its samplers.
        self.substitute: Any = None  # A loader for the rest of this pass, in place of the only one.
        self._trainer = trainer
        self._loop = loop
        self._counted: dict[tuple[int, int], CountedLoader] = {}  # By the loader's place and id.
        self._origin = b""  # What the loaders were made from, unless a restart makes them alike by itself.
        patches.enter_context(private.wrapped(private.source_of(loop), "dataloader", self._request))
        patches.callback(self._counted.clear)

    def counted(self) -> dict[int, CountedLoader]:
        """By their places. A validation loader of another kind than torch's is left as it is."""
        combined = private.combined_of(self._loop)
        loaders = [self.substitute] if self.substitute is not None else getattr(combined, "flattened", [])
        found = {}
        for place, loader in enumerate(loaders):
            if self._loop is self._trainer.fit_loop or (isinstance(loader, DataLoader) and loader.in_order):
                key = place, id(loader)
                found[key] = self._counted[key] if key in self._counted else CountedLoader(loader)
        self._counted.clear()
        self._counted.update(found)
        return {place: counted for (place, _), counted in found.items()}

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        combined = private.combined_of(self._loop)
        loaders = combined.flattened
        counted = self.counted()
        combined.flattened = [counted.get(place, loader) for place, loader in enumerate(loaders)]
        try:
            yield
        finally:
            combined.flattened = loaders

    def iterate(self, begin: Method, *args: Any) -> None:
        with self.standing_in():
            begin(*args)

    def end_pass(self) -> None:
        for counted in self._counted.values():
            counted.resumable.end_pass()
            counted.given = 0
        self.substitute = None

    def read(self, held: int = 0) -> dict[str, Any]:
        """`held` is the number of batches, 0 or 1, that Lightning has fetched ahead."""
        counted = self.counted().values()
        return {
            "origin": self._origin,
            "positions": [one.resumable.position() for one in counted],
            "used": [one.given - (0 if one.has_run_out else held) for one in counted],
        }

    def load_again(self, saved: dict[str, Any]) -> None:
        """Make the loaders that the commit had. This draws, and runs the program's code."""
        if saved["origin"]:
            epoch, values = msgpack.unpackb(saved["origin"])
            self._variables().write(values)
            private.load_again(self._trainer, self._loop, epoch)

    def resume(self, saved: dict[str, Any], used: list[int], *, is_exact: bool) -> None:
        """Loaders that the script has gained since the commit stay at their start."""
        for counted, position, count in zip(self.counted().values(), saved["positions"], used, strict=False):
            counted.resume(position, count, is_exact=is_exact)

    def _request(self, request: Method) -> Any:
        if self.is_synced or self._trainer.current_epoch:
            self._origin = msgpack.packb((self._trainer.current_epoch, self._variables().read()))
        self.as_given = request()
        return self.as_given

    def _variables(self) -> LoaderVariables:
        maker = private.source_of(self._loop).instance
        return LoaderVariables({"maker": maker} if private.is_a(maker, "DataHooks") else {})
