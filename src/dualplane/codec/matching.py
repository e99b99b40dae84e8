"""Pairs the tensors of a message with those of an `out=` value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualplane.codec.kinds import BY_TAG, kind_of
from dualplane.codec.kinds.arrays import ARRAY, view_array
from dualplane.codec.kinds.custom import PICKLED
from dualplane.codec.kinds.kind import CONTENT, Children, Kind, Unsendable
from dualplane.codec.kinds.sparse import LAYOUTS, SPARSE
from dualplane.codec.kinds.tensors import PARAMETER, SUBCLASS, WRAPPER, refuse_special
from dualplane.codec.names import name_of
from dualplane.codec.outline import item_name, item_step, leaves_of
from dualplane.codec.paths import describe, describe_tensor, step
from dualplane.codec.placement import Placement
from dualplane.codec.reader import Reader, open_node
from dualplane.codec.skeleton import PLAIN, PLAIN_LEVELS, TENSOR, is_plain, pack, parse
from dualplane.codec.specs import Spec
from dualplane.codec.writer import descend, fingerprint, identity
from dualplane.errors import MismatchError, raise_if_interruption
from dualplane.memory.overlaps import Footprint, overlap_alike, overlapping
from dualplane.memory.strides import lacks_memory, overlaps_itself

_NOTHING: Any = object()  # at a place that only the other side has
_TENSOR_TAGS = (TENSOR, PARAMETER.tag, SUBCLASS.tag, SPARSE.tag)


class Targets:
    """Where a message lands in an `out=` value. It serves for one `join`."""

    def __init__(self, count: int) -> None:
        self.tensors: list[Tensor | None] = [None] * count  # by spec: where to receive it, or None to allocate
        self._root: Any = None  # the message's tree, with out's objects at their places
        self._copies: list[tuple[Any, Any]] = []  # what could not be a target, and the item whose value it needs
        self.overlaps: list[list[tuple[int, Footprint]]] = []  # pairs that share memory, each with its spec's index

    def check_overlaps(self, skeleton: bytes, sources: Sequence[Footprint] | None = None) -> None:
        """Raise MismatchError for two targets that share memory, unless the tensors that were sent share it alike."""
        for (first, one), (second, other) in self.overlaps:
            if sources is None or not overlap_alike((one, other), (sources[first], sources[second])):
                paths = {index: path for path, index, _ in leaves_of(parse(skeleton)[1], "out")}
                raise MismatchError(
                    f"{paths[first]} and {paths[second]} overlap in memory, so one would overwrite the other. "
                    "Give each memory of its own."
                )

    def finish(self, tensors: Sequence[Tensor], reader: Reader) -> Any:
        """The result, once everything in `out` has its data."""
        copies = [(out, reader.read(item)) for out, item in self._copies]
        copies += [
            (target, tensor)
            for target, tensor in zip(self.tensors, tensors, strict=True)
            if target is not tensor and target is not None
        ]
        for out, value in copies:
            _overwrite(out, value)
        return reader.read(self._root)


def _overwrite(out: Tensor, value: Tensor) -> None:
    with torch.inference_mode(out.is_inference()), torch.no_grad():
        if out.layout not in (torch.strided, torch.sparse_coo):
            out.resize_as_sparse_(value)
        out.copy_(value)


class _Differs(Exception):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.steps: list[str] = []


class Matcher:
    """Walks a message's tree and an `out=` value side by side. It writes to neither's tensors."""

    def __init__(self, specs: Sequence[Spec], placement: Placement, allow_pickle: bool) -> None:
        self._specs = specs
        self._placement = placement
        self._allow_pickle = allow_pickle
        self._targets = Targets(len(specs))
        self._claims: dict[Any, tuple[Tensor, Any]] = {}  # by address, then by `identity`: a tensor and its source
        self._ancestors: set[int] = set()

    def match(self, root: Any, out: Any) -> Targets:
        """Raises MismatchError, or whatever a damaged tree causes."""
        try:
            self._targets._root = self._place(root, out, 1)
        except _Differs as problem:
            path = "".join(reversed(problem.steps))
            raise MismatchError(f"out{path} {problem}") from problem.__cause__
        if len(self._claims) > 1:
            claims = [claim for claim in self._claims.values() if type(claim[1]) is int]
            pairs = overlapping({number: out for number, (out, _) in enumerate(claims)})
            self._targets.overlaps = [[(claims[n][1], Footprint.of(claims[n][0])) for n in pair] for pair in pairs]
        return self._targets

    def _place(self, item: Any, out: Any, depth: int) -> Any:
        """The item to read for this place: `item`, or one that yields out's own object."""
        tag = item[0] if type(item) is list else PLAIN
        if tag == TENSOR:
            return self._dense(item[1], out)
        if tag in _TENSOR_TAGS:
            kind, _, fields, keys, children, _ = open_node(item, depth)
            if kind is SPARSE:
                return self._sparse(item, fields, children[keys.index("values")][1], out)
            return self._place(children[0], out, depth + 1)
        if tag == WRAPPER.tag:
            return self._wrapper(item, out, depth)
        if tag == ARRAY.tag and type(out) is np.ndarray:
            return self._array(item, out, depth)
        if tag != PLAIN and BY_TAG[tag].is_container:
            return self._container(item, out, depth)
        self._check_no_tensors(out, item)
        return item

    def _container(self, node: list[Any], out: Any, depth: int) -> Any:
        kind, _, fields, keys, items, _ = open_node(node, depth)
        out_kind, out_fields, others = self._open(out)
        if keys == [CONTENT] and kind.attributes and out_kind is not kind:
            items[0] = self._place(items[0], out, depth + 1)
            return node
        if out_kind is not None and out_kind is not kind and out_kind.attributes and _only_content(others):
            return self._place(node, others[CONTENT], depth + 1)
        if type(others) is not kind.children or (
            kind.structural and (out_kind is not kind or pack(fields[0]) != _fingerprint_or_none(out_fields[0]))
        ):
            self._check_no_tensors(out, node)
            others = {} if keys is not None else []
        paired, unpaired = _pair(keys, len(items), others)
        for position, other in enumerate(paired):
            try:
                items[position] = self._place(items[position], other, depth + 1)
            except _Differs as problem:
                problem.steps.append(item_step(kind, position if keys is None else keys[position]))
                raise
        if unpaired and out_kind is not None:
            self._check_children(out_kind, unpaired)
        return node

    def _open(self, out: Any) -> tuple[Kind | None, Sequence[Any], Any]:
        """The kind, fields and children of a container in `out`."""
        kind = kind_of(type(out))
        if (kind is not None and not kind.is_container) or out is _NOTHING or is_plain((out,), 0):
            return None, (), None
        for candidate in filter(None, (kind, PICKLED if self._allow_pickle else None)):
            try:
                return candidate, *candidate.open(out)
            except Unsendable:  # out need not be sendable: only its tensors have to fit
                continue
            except Exception as error:
                raise_if_interruption(error)
                raise _Differs(f"cannot be read: {type(error).__name__}: {error}") from error
        return None, (), None

    def _check_no_tensors(self, out: Any, item: Any) -> None:
        if isinstance(out, Tensor):
            raise _differs(out, "nothing" if item is _NOTHING else item_name(item))
        if is_plain((out,), PLAIN_LEVELS):
            return
        kind, _, children = self._open(out)
        if kind is not None:
            try:
                descend(self._ancestors, out)
            except Unsendable as problem:
                raise _Differs(f"cannot be filled: {problem}") from None
            self._check_children(kind, children if type(children) is dict else dict(enumerate(children)))
            self._ancestors.remove(id(out))

    def _check_children(self, kind: Kind, children: dict[Any, Any]) -> None:
        for key, child in children.items():
            try:
                self._check_no_tensors(child, _NOTHING)
            except _Differs as problem:
                problem.steps.append(step(kind, key))
                raise

    def _dense(self, index: int, out: Any) -> Any:
        spec = self._specs[index]
        self._check_fit(out, spec, spec.shape, torch.strided)
        if not out.is_contiguous() and overlaps_itself(out):
            raise _Differs("has elements that share memory, as after `expand`, so it cannot be filled")
        earlier = self._claim(out, index) if spec.nbytes else None
        if earlier is None:
            ordinary = not (out.is_conj() or out.is_neg() or out.is_inference())
            if ordinary and self._targets.tensors[index] is None:
                target = out if type(out) is Tensor and not out.requires_grad else out.detach().as_subclass(Tensor)
                self._targets.tensors[index] = target
            else:
                self._targets._copies.append((out, [TENSOR, index]))
        elif earlier != index:
            raise _Differs("is tied to an earlier tensor of out, but the message has two tensors there")
        return [PLAIN, out]

    def _sparse(self, node: list[Any], fields: list[Any], values_index: int, out: Any) -> Any:
        layout, (_, shape), _ = fields
        self._check_fit(out, self._specs[values_index], tuple(shape), LAYOUTS[layout])
        _, earlier = self._claims.setdefault(("sparse", id(out)), (out, node))
        if earlier is node:
            self._targets._copies.append((out, node))
        elif earlier != node:
            raise _Differs("is tied to an earlier tensor of out, but the message has two tensors there")
        return [PLAIN, out]

    def _wrapper(self, node: list[Any], out: Any, depth: int) -> Any:
        """A tensor that is made of others is filled through them."""
        _, name, fields, keys, items, _ = open_node(node, depth)
        if name_of(type(out)) != name:
            raise _differs(out, f"a {item_name(node)}")
        try:
            own_fields, inner = WRAPPER.open(out)
        except Unsendable as problem:
            raise _Differs(f"cannot be filled: {problem}") from None
        if list(map(_fingerprint_or_none, own_fields[:2])) != list(map(pack, fields[:2])) or keys != list(inner or ()):
            raise _Differs(f"is a {item_name(node)} of another shape, or with other settings, than the message's")
        for key, item in zip(keys, items, strict=True):
            try:
                self._place(item, getattr(out, key), depth + 1)
            except _Differs as problem:
                problem.steps.append(step(WRAPPER, key))
                raise
        return [PLAIN, out]

    def _array(self, node: list[Any], out: Any, depth: int) -> Any:
        """An array of `out` is filled if it fits. One that does not is a leaf like any other, and is replaced."""
        _, _, (dtype, shape, fortran, _), _, children, _ = open_node(node, depth)
        if not (children and out.flags.writeable) or out.dtype.hasobject or min(out.strides, default=0) < 0:
            return node
        try:
            own_dtype, own_shape, *_ = ARRAY.open(out)[0]
        except Unsendable:
            return node
        index, view = children[0][1], view_array(out.T if fortran else out)
        spec = self._specs[index]
        fits = (fingerprint(own_dtype), own_shape, view.dtype) == (pack(dtype), shape[1], spec.dtype)
        if not fits or view.shape != spec.shape or overlaps_itself(view):
            return node
        earlier = self._claim(view, index)
        if earlier is None and self._targets.tensors[index] is None:
            self._targets.tensors[index] = view
        elif earlier is None:
            self._targets._copies.append((view, [TENSOR, index]))
        return [PLAIN, out] if earlier in (None, index) else node

    def _check_fit(self, out: Any, spec: Spec, shape: tuple[int, ...], layout: torch.layout) -> None:
        if type(out) is not Tensor or out.is_nested:
            if not isinstance(out, Tensor):
                raise _differs(out, describe_tensor(spec.dtype, shape, layout))
            try:
                if type(out) is not torch.nn.Parameter:
                    refuse_special(out)
            except Unsendable as problem:
                raise _Differs(f"cannot be filled: {problem}") from None
        if out.dtype is not spec.dtype or out.layout is not layout or out.shape != shape:
            raise _differs(out, describe_tensor(spec.dtype, shape, layout))
        if layout is torch.strided and not out.is_meta and lacks_memory(out):
            raise _Differs("cannot be filled: it has no memory. Pass torch.empty_like of it")
        held = self._placement.holds(out)
        if held == spec.on_device and (held or out.is_cpu):
            return
        if not (out.is_cpu and spec.on_device and self._has_no_device()):
            here = "the device" if held else "the CPU" if out.is_cpu else out.device
            there = "the device" if spec.on_device else "the CPU"
            raise _Differs(f"is {describe(out)} on {here}, but the message has it on {there}")

    def _has_no_device(self) -> bool:
        """Then device tensors arrive on the CPU."""
        return not self._placement.holds(self._placement.empty((1,), torch.uint8))

    def _claim(self, out: Tensor, index: int) -> int | None:
        """Note that `out` takes tensor `index`. If a tensor tied to `out` came earlier, return what that one takes."""
        claim = (out, index)
        earlier = self._claims.setdefault(out.data_ptr(), claim)
        if earlier is not claim and identity(earlier[0]) != identity(out):
            earlier = self._claims.setdefault(identity(out), claim)
        return None if earlier is claim else int(earlier[1])


def _differs(out: Any, expected: str) -> _Differs:
    return _Differs(f"is {'missing' if out is _NOTHING else describe(out)}, but the message has {expected} there")


def _only_content(children: Children) -> bool:
    return type(children) is dict and len(children) == 1 and CONTENT in children


def _pair(keys: list[Any] | None, count: int, others: Any) -> tuple[Sequence[Any], dict[Any, Any]]:
    """out's child for each of the message's children, and by key those that the message lacks."""
    if keys is None:
        return others[:count] + [_NOTHING] * (count - len(others)), dict(enumerate(others[count:], count))
    unpaired = dict(others)
    if list not in map(type, keys):  # all keys stand for themselves
        return [unpaired.pop(key, _NOTHING) for key in keys], unpaired
    by_fingerprint = {_fingerprint_or_none(key): key for key in others}
    return [unpaired.pop(by_fingerprint.get(pack(key), _NOTHING), _NOTHING) for key in keys], unpaired


def _fingerprint_or_none(value: Any) -> bytes | None:
    try:
        return fingerprint(value)
    except Unsendable:
        return None
