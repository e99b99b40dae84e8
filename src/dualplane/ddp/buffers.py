"""Keeping a module's persistent buffers equal to one rank's, whatever forward does to them."""

from collections.abc import Container

from torch import Tensor, nn

from dualplane import _torch
from dualplane.context import CommContext, communicator_of
from dualplane.memory.strides import can_hold


class Buffers:
    """A module's persistent buffers, less the `ignored` names, and what they were when ranks last made them equal."""

    def __init__(self, ctx: CommContext, label: str, module: nn.Module, ignored: Container[str]) -> None:
        self._ctx = ctx
        self._comm = communicator_of(ctx)
        self._label = label
        self._ignored = ignored
        self.look_in(module)
        self._remember(self.current())

    def look_in(self, module: nn.Module) -> None:
        """Take note of the submodules that `module` has now."""
        self._owners = {f"{path}." if path else "": owner for path, owner in module.named_modules()}
        self._tables = list(map(_torch.buffer_table, self._owners.values()))

    def exist(self) -> bool:
        return bool(self._known or (any(self._tables) and self.current()))

    def current(self) -> dict[str, Tensor | None]:
        """The buffers by name, as the module has them now."""
        found = _torch.persistent_buffers(self._owners)
        return {name: found[name] for name in found if name not in self._ignored} if self._ignored else found

    def follow(self, src: int) -> None:
        """Make every rank's buffers those of `src`."""
        mine = self.current()
        with self._comm.labelled(self._label):
            theirs = self._ctx.broadcast(mine if self._comm.rank == src else None, src=src)
        if self._comm.rank != src:
            self._take(mine, theirs)
        self._remember(mine)

    def changed(self) -> bool:
        """Whether a buffer was assigned or written since the last `follow`, as far as torch keeps track."""
        now = self.current()
        return (
            now.keys() != self._known.keys()
            or any(buffer is not self._known[name] for name, buffer in now.items())
            or _torch.versions(self._known.values()) != self._versions
        )

    def _remember(self, buffers: dict[str, Tensor | None]) -> None:
        self._known = buffers
        self._versions = _torch.versions(buffers.values())

    def _take(self, mine: dict[str, Tensor | None], theirs: dict[str, Tensor | None]) -> None:
        """Write into the tensors that the module keeps, since others may refer to them, and replace the rest.

        One that forward has just assigned may be the caller's own input, or needed by a backward that is still to come.
        """
        targets: dict[int, Tensor] = {}
        sources: dict[int, Tensor] = {}
        for name, new in theirs.items():
            old = mine.get(name)
            if (
                old is not None
                and new is not None
                and old is self._known.get(name)
                and old.device == new.device
                and can_hold(old, new)
                and sources.setdefault(id(old), new) is new  # two names for one tensor may need two values
            ):
                targets[id(old)] = old
            else:
                path, dot, attribute = name.rpartition(".")
                _torch.buffer_table(self._owners[path + dot])[attribute] = new
                mine[name] = new
        _torch.copy_unnoticed(list(targets.values()), list(sources.values()))
