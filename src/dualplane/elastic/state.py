"""State: the front of this package."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from dualplane import _torch
from dualplane.context import CommContext, codec_of, communicator_of
from dualplane.elastic.disk.checkpoints import Checkpoints, settings_of
from dualplane.elastic.disk.directory import ROTATING, RUN_FILE
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.runtime import Runtime
from dualplane.elastic.snapshot import SyncReport
from dualplane.elastic.storage import url
from dualplane.errors import UsageError, is_interruption

T = TypeVar("T")

_RESERVED = ("commit", "commits", "rollback", "save", "sync")


class State:
    """Training state that survives a restart.

    Its items are read and assigned as attributes, and restored in place. Parameters and optimizer state must be the
    same on every rank, unless their item is wrapped in `PerRank`. Every method is collective.

    Args:
        ctx: The ranks that keep this state. Closing it writes the last commit.
        items: By name: objects with `state_dict` and `load_state_dict`, tensors, generators or plain values.
        checkpoints: Where commits go on disk. Without it, they are only kept in each host's memory.
        replicate_shards: In a job of several hosts, whether each host's shards of DTensors also go to another host's
            memory, behind training, so that a commit outlives any one host.

    Raises:
        ValueError: An item's name is not valid or is one of State's own, or an option is not of its type.
    """

    @_torch.not_compiled
    def __init__(
        self,
        ctx: CommContext,
        items: Mapping[str, Any],
        *,
        checkpoints: Checkpoints | None = None,
        replicate_shards: bool = True,
    ) -> None:
        if not isinstance(replicate_shards, bool):
            raise UsageError(f"State's replicate_shards must be True or False, not {replicate_shards!r}")
        settings = settings_of(checkpoints)
        self._comm = communicator_of(ctx)
        self._inventory = Inventory(items, _RESERVED, codec_of(ctx), ctx.rank)
        self._title = f"State({', '.join(self._inventory.names)})"
        self._runtime = Runtime(ctx, self._inventory, self._title, settings, replicate_shards=replicate_shards)
        self._comm.on_close(self._runtime.close)
        weakref.finalize(self, self._runtime.mark_finished).atexit = False

    @property
    def commits(self) -> int:
        """The number of the last commit."""
        return self._runtime.history.number

    @_torch.not_compiled
    def commit(self) -> None:
        """Make now the point to return to.

        Raises:
            StateError: Replicas differ between ranks, an item has become something that a restart could not load, or
                the checkpoint directory cannot be written.
            EncodeError: An item holds a value that cannot be sent.
        """
        self._call("commit", self._runtime.commit)

    @_torch.not_compiled
    def sync(self, *, start_from: str | os.PathLike[str] | None = None, strict: bool = True) -> SyncReport:
        """Bring every rank to the newest whole commit. With none, rank 0's items become commit 0.

        Args:
            start_from: The path or URL of a checkpoint, or of a directory of them, to start from in place of rank 0's
                items. It is only read, and is ignored once this run has a commit of its own.
            strict: If false, the commit may have other item names. New items start from rank 0's, and dropped ones
                are left out.

        Returns:
            This rank's `source` ("fresh", "peer", "memory" or "disk"), the number of `commits`, and `bytes_moved`.

        Raises:
            StateError: There is saved work that cannot be resumed, or another live job holds the directory.
        """
        if start_from is not None and not (isinstance(start_from, str | os.PathLike) and os.fspath(start_from)):
            raise UsageError(
                f"sync's start_from must be a checkpoint's path or URL, or None, not {url.show(start_from)}"
            )
        options = [] if start_from is None else ["start_from=..."]
        if not strict:
            options.append("strict=False")

        def sync() -> SyncReport:
            source = None if start_from is None else url.parse(start_from).absolute()
            return self._runtime.sync(source, strict=bool(strict))

        return self._call(f"sync({', '.join(options)})" if options else "sync", sync)

    @_torch.not_compiled
    def rollback(self, *, keep: Iterable[str] = ()) -> None:
        """Return to the last commit.

        Args:
            keep: The names of items to leave as they are: a loader, say, to skip a bad batch.

        Raises:
            StateError: There is no commit yet, or the last one is no longer whole in memory or on disk.
            ValueError: `keep` is not a list of this State's items.
        """
        names: list[Any] = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [None]
        if not all(name in self._inventory.declared for name in names):
            raise UsageError(f'rollback\'s keep must list items of {self._title}, as in ("loader",), not {keep!r}')
        self._call(f"rollback(keep={sorted(set(names))})" if names else "rollback", self._runtime.rollback, names)

    @_torch.not_compiled
    def save(self, name: str | None = None) -> Path | str:
        """Commit, and wait until the checkpoint is on disk.

        Args:
            name: The checkpoint's folder, which replaces one of that name and is never pruned. By default it is one
                of the rotating checkpoints.

        Returns:
            The checkpoint's path, or its URL as a str.

        Raises:
            StateError: As for `commit`, or the write has failed or is stuck.
            ValueError: The State has no `checkpoints`, or `name` cannot name one.
        """

        def save() -> Path | str:
            _check_name(name)
            saved = self._runtime.save(name)
            return saved if isinstance(saved, Path) else str(saved)

        return self._call("save" if name is None else f"save({name!r:.80})", save)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._inventory.declared:
            raise AttributeError(f"{self._title} has no item {name!r}")
        return self._inventory.items[name].value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in State._FIELDS:
            super().__setattr__(name, value)
        elif name in _RESERVED:
            raise AttributeError(f"state.{name} is State's own, and cannot be assigned")
        elif name not in self._inventory.declared:
            raise AttributeError(f"{self._title} has no item {name!r}, so it would not be saved. Declare it in items.")
        else:
            self._inventory.assign(name, value)

    def __dir__(self) -> list[str]:
        return [*_RESERVED, *self._inventory.declared]

    def __repr__(self) -> str:
        return f"<{self._title} at commit {self.commits}>"

    def __reduce__(self) -> Any:
        raise UsageError("a State belongs to its process, and cannot be pickled or copied. Call its save() instead.")

    _FIELDS = ("_comm", "_inventory", "_title", "_runtime")

    def _call(self, call: str, work: Callable[..., T], *args: Any) -> T:
        """The label names the items, so that ranks with other items, or in another call, get a MismatchError."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self._call(call, work, *args)
        with self._comm.labelled(f"{self._title}.{call}"), torch.set_grad_enabled(False):
            try:
                return work(*args)
            except BaseException as error:
                if self._comm.size > 1 and is_interruption(error):
                    self._comm.fail(error)  # The others would wait for the rest of this call.
                raise


def runtime_of(state: State) -> Runtime:
    return state._runtime  # noqa: SLF001


def _check_name(name: object) -> None:
    if name is None:
        return
    if (
        not isinstance(name, str)
        or not name
        or name.startswith(".")
        or {"/", "\0"} & set(name)
        or ROTATING.fullmatch(name)
        or name == RUN_FILE
        or len(os.fsencode(name)) > 255
    ):
        raise UsageError(
            f"{name!r} cannot name a checkpoint. Give a folder's name of up to 255 bytes, with no '/', "
            "no leading '.', and unlike the rotating ones' commit-<8 digits>."
        )
