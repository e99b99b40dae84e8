"""A module's structure: its parts without their wrappers, and how those may differ from the ones that were declared."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import xxhash
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dualplane import _torch
from dualplane.codec import describe, is_user_module
from dualplane.elastic.items import shards
from dualplane.errors import StateError
from dualplane.formatting import first_few

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)

_log = logging.getLogger("dualplane")


class ModuleTree(NamedTuple):
    """A module's parts at one moment, by their names without wrappers."""

    modules: dict[str, nn.Module]
    parameters: dict[str, nn.Parameter]
    ignored: set[str]  # By DDP.

    @classmethod
    def of(cls, root: nn.Module) -> ModuleTree:
        """Of a module that is `without_wrappers`."""
        modules = dict(root.named_modules(remove_duplicate=False))
        named = modules.items()
        parameters = {key_of(path, name): one for path, module in named for name, one in _torch.own_parameters(module)}
        ignored = {key_of(path, name) for path, module in named for name in _torch.ignored_by_ddp(module)}
        return cls(modules, parameters, ignored)

    def buffers(self) -> dict[str, Tensor | None]:
        """The persistent ones, as the modules have them now."""
        return _torch.persistent_buffers({key_of(path, ""): module for path, module in self.modules.items()})

    def count_ties(self) -> int:
        return len(self.parameters) - len(set(map(id, self.parameters.values())))

    def count_hooks(self) -> int:
        """Those of the program's own. A library sets its hooks again when it needs them."""
        hooks = _torch.hooks_of(self.modules.values(), self.parameters.values())
        inner = (getattr(hook, "func", hook) for hook in hooks)
        return sum(is_user_module(sys.modules.get(getattr(hook, "__module__", ""))) for hook in inner)


class DeclaredModule:
    """A module's structure at the State's first call. A restart that builds it alike may be given what it became."""

    def __init__(self, tree: ModuleTree, state: Mapping[str, Any]) -> None:
        buffers = tree.buffers()
        self.buffers = set(buffers)
        self.lazy_keys = {key for key, value in state.items() if is_lazy(value)}
        checked = tree.parameters.keys() - (tree.ignored & state.keys())
        shapes = sorted((key, describe(tree.parameters[key])) for key in checked)
        self.signature = xxhash.xxh3_64_hexdigest(repr(shapes).encode())
        self._keys = set(state)
        self._paths = set(tree.modules)
        self._ties = tree.count_ties()
        self._unset_buffers = {key for key, buffer in buffers.items() if buffer is None}
        lazy = {path: one for path, one in tree.modules.items() if isinstance(one, nn.modules.lazy.LazyModuleMixin)}
        self._lazy = {path: _LazyStart(one) for path, one in lazy.items() if one.has_uninitialized_params()}
        self._classes: dict[str, tuple[type, ...]] | None = None  # What each submodule may be, once set up.
        self._hooks: int | None = None  # How many it had then. None once a gain has been logged.

    def end_set_up(self, tree: ModuleTree) -> None:
        self._hooks = tree.count_hooks()
        self._classes = {at: (type(one), getattr(one, "cls_to_become", type(one))) for at, one in tree.modules.items()}

    def require_unchanged(self, tree: ModuleTree, keys: set[str]) -> None:
        """Raise StateError if a restart would not build this tree, whose state dict has these keys."""
        problems = self._changed_keys(tree, keys) or self._changed_modules(tree)
        if not problems and tree.count_ties() != self._ties:
            problems.append("its parameters have been tied or untied")
        if problems:
            raise StateError(
                f"{first_few(problems, 4)} since the run began, so a restart would build another module. Build it "
                "whole before sync(): a part can stay frozen, and prune.identity makes room for pruning. Or give the "
                "changed module a new State, with a directory of its own."
            )
        if self._hooks is not None and tree.count_hooks() > self._hooks:
            self._hooks = None
            _log.warning(
                "A %s has gained a hook since the first commit, and a resume will lack it. If it changes what is "
                "computed, register it before sync(), and turn it on by an attribute.",
                type(tree.modules[""]).__name__,
            )

    def require_fit(self, tree: ModuleTree, own: Mapping[str, Any], saved: Mapping[str, Any], signature: str) -> None:
        """Raise StateError unless the module, whose state dict is `own`, can take the `saved` one."""
        buffers = tree.buffers()
        is_built_alike = signature == self.signature
        optional = self._unset_buffers | self.lazy_keys | (buffers.keys() if is_built_alike else set())
        problems = [f"{key!r} was not saved" for key in own if key not in saved and key not in optional]
        for key, value in saved.items():
            if key in own:
                is_misfit = key in tree.parameters and is_reshaped(own[key], value)
                if is_misfit and (not is_built_alike or shards.is_dtensor(own[key])):
                    problems.append(f"{key!r} was saved as {describe(value)}, and is {describe(own[key])}")
            elif key not in buffers and not (is_built_alike and key.rpartition(".")[0] in tree.modules):
                problems.append(f"{key!r} is not in the module")
        if problems:
            raise StateError(first_few(problems, 4))

    def return_to_lazy(self, saved_keys: Collection[str]) -> None:
        """Undo the initialisation of the lazy modules that were saved before their first forward."""
        unsaved = {key.rpartition(".")[0] for key in self.lazy_keys.difference(saved_keys)}
        for path in unsaved & self._lazy.keys():
            self._lazy[path].restore()

    def _changed_keys(self, tree: ModuleTree, keys: set[str]) -> list[str]:
        """Buffers may come and go."""
        if keys == self._keys:
            return []
        buffers = {key for key in tree.buffers() if key.rpartition(".")[0] in self._paths}
        gained = [f"it has gained {key!r}" for key in sorted(keys - self._keys - buffers)]
        return gained + [f"it has lost {key!r}" for key in sorted(self._keys - keys - self.buffers)]

    def _changed_modules(self, tree: ModuleTree) -> list[str]:
        if self._classes is None:
            return []
        odd = [path for path, one in tree.modules.items() if type(one) not in self._classes.get(path, ())]
        odd = [path for path in odd if path not in self._lazy]
        return [f"its submodule {path!r} has changed" for path in (*odd, *(self._classes.keys() - tree.modules.keys()))]


@contextlib.contextmanager
def without_wrappers(root: nn.Module) -> Iterator[nn.Module]:
    """Take the wrappers out of a module's tree for a while. Renaming keys would miss those that hooks rename."""
    module = unwrap(root)
    taken = []
    parents = [module]
    seen = {id(module)}
    try:
        for children in map(_torch.children, parents):
            for name, child in children.items():
                if child is None:
                    continue
                if (inner := unwrap(child)) is not child:
                    taken.append((children, name, child))
                    children[name] = inner
                if id(inner) not in seen:
                    seen.add(id(inner))
                    parents.append(inner)
        yield module
    finally:
        for children, name, wrapper in taken:
            children[name] = wrapper


def key_of(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_reshaped(live: Any, saved: Any) -> bool:
    return not is_lazy(live) and describe(saved) != describe(live)


def unwrap(module: nn.Module) -> nn.Module:
    inner = _torch.uncompiled(module)
    if isinstance(inner, _PARALLEL):
        inner = inner.module
    return module if inner is module else unwrap(inner)


class _LazyStart:
    """A lazy module's class, hooks and tensors as they are before its first forward, which changes them all."""

    def __init__(self, module: nn.Module) -> None:
        tensors = (*_torch.parameter_table(module).values(), *_torch.buffer_table(module).values())
        self._module = module
        self._classes = [(one, type(one)) for one in tensors if one is not None and nn.parameter.is_lazy(one)]
        self._class = type(module)
        self._handles = {name: vars(module)[name] for name in _torch.LAZY_HOOKS}
        self._hooks = [
            (table, handle.id, table[handle.id])
            for handle in self._handles.values()
            for table in (handle.hooks_dict_ref(), *(ref() for ref in handle.extra_dict_ref))
            if handle.id in table
        ]

    def restore(self) -> None:
        for tensor, cls in self._classes:
            if type(tensor) is not cls:
                tensor.grad = None
                tensor.data = tensor.new_empty(0)
                tensor.__class__ = cls
        self._module.__class__ = self._class
        vars(self._module).update(self._handles)
        for table, key, hook in self._hooks:
            table[key] = hook
