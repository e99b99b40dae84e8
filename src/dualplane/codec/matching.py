"""Pairs the tensors of a message with those of an `out=` value."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualplane.codec import fit
from dualplane.codec.errors import PathError, Unsendable
from dualplane.codec.fit import MISSING, Misfit
from dualplane.codec.items import parse, unpack_node
from dualplane.codec.kinds import BY_TAG, kind_of
from dualplane.codec.kinds.arrays import ARRAY
from dualplane.codec.kinds.custom import PICKLED
from dualplane.codec.kinds.kind import CONTENT, Kind
from dualplane.codec.kinds.repeats import SCALARS
from dualplane.codec.kinds.sparse import LAYOUTS, SPARSE
from dualplane.codec.kinds.tensors import PARAMETER, SUBCLASS, WRAPPER
from dualplane.codec.names import name_of
from dualplane.codec.outline import item_name, item_step, leaves_of
from dualplane.codec.paths import step
from dualplane.codec.pool import parse_form, pooled_index
from dualplane.codec.reader import Reader
from dualplane.codec.skeleton import PLAIN, PLAIN_LEVELS, POOLED, SHARED, TENSOR, is_plain
from dualplane.codec.specs import Placement, Spec
from dualplane.codec.tree import fingerprint
from dualplane.codec.writer import descend, identity
from dualplane.errors import DecodeError, raise_if_interruption
from dualplane.memory.overlaps import Footprint, overlapping

_SOURCE = "the message"
_TIED = "is tied to an earlier tensor of out, but the message has two tensors there"
_BUILTINS = SCALARS | {list, tuple, dict}
_TENSOR_TAGS = (PARAMETER.tag, SUBCLASS.tag, SPARSE.tag)


class Targets(NamedTuple):
    """The places in an `out=` value that one message is received into. It serves for one `join`."""

    tensors: list[Tensor | None]  # by spec: where to receive it, or None to allocate
    overlaps: list[tuple[list[int], list[Footprint]]]  # pairs that share memory, with their indices in the message
    root: Any  # the message's tree, with out's objects at their places
    copies: list[tuple[Any, Any]]  # what cannot be received into, and the item whose value it needs

    def check_overlaps(self, skeleton: bytes, sources: Mapping[int, Footprint] | None = None) -> None:
        """Raise MismatchError for two targets that share memory, unless the tensors that were sent share it alike."""
        for indices, footprints in self.overlaps:
            sent = None if sources is None else [sources[index] for index in indices]
            fit.check_overlap(footprints, sent, _paths_in_out(skeleton, indices))

    def finish(self, tensors: Sequence[Tensor], reader: Reader) -> Any:
        """The result, once everything in `out` has its data."""
        copies = [(out, reader.read(item)) for out, item in self.copies]
        for target, tensor in zip(self.tensors, tensors, strict=True):
            if target is not tensor and target is not None:
                copies.append((target, tensor))
        for out, value in copies:
            if type(out) is np.ndarray:
                out[...] = value
                continue
            with torch.inference_mode(out.is_inference()), torch.no_grad():
                if out.layout not in (torch.strided, torch.sparse_coo):
                    out.resize_as_sparse_(value)
                out.copy_(value)
        return reader.read(self.root)


class Matcher:
    """One walk over a message's tree and an `out=` value, side by side. It writes to neither's tensors."""

    def __init__(self, specs: Sequence[Spec], placement: Placement, allow_pickle: bool) -> None:
        self._specs = specs
        self._placement = placement
        self._allow_pickle = allow_pickle
        self._tensors: list[Tensor | None] = [None] * len(specs)
        self._copies: list[tuple[Any, Any]] = []
        self._claims: dict[Any, tuple[Tensor, int]] = {}  # a tensor and its index: by address, then `identity`
        self._sparse_nodes: dict[int, Any] = {}  # by the id of the tensor that takes it
        self._ancestors: set[int] = set()
        # These two hold objects of out, which keeps their ids taken.
        self._placed: dict[tuple[int, int], tuple[Any, Any]] = {}  # by the ids of a SHARED item and of its place in out
        self._without_tensors: dict[int, Any] = {}
        self._reader = Reader((), allow_pickle=False)  # of keys and fields

    def match(self, root: Any, out: Any) -> Targets:
        """Raises MismatchError, or whatever a damaged tree causes."""
        try:
            root = self._place(root, out, 1)
        except PathError as problem:
            raise fit.as_mismatch(problem) from problem.__cause__
        overlaps = []
        if len(self._claims) > 1:
            tensors, indices = zip(*self._claims.values(), strict=True)
            for pair in overlapping(dict(enumerate(tensors))):
                overlaps.append(([indices[n] for n in pair], [Footprint.of(tensors[n]) for n in pair]))
        return Targets(self._tensors, overlaps, root, self._copies)

    def _place(self, item: Any, out: Any, depth: int) -> Any:
        """The item to read for this place: `item`, or one that yields out's own object."""
        tag = item[0] if type(item) is list else PLAIN
        if tag == TENSOR:
            return self._dense(item[1], out)
        if tag != SHARED:
            return self._place_once(item, out, depth)
        if (id(item), id(out)) not in self._placed:
            placed = self._place_once(item[2], out, depth)
            self._placed[id(item), id(out)] = item if placed is item[2] else [SHARED, item[1], placed], out
        return self._placed[id(item), id(out)][0]

    def _place_once(self, item: Any, out: Any, depth: int) -> Any:
        """No item is changed, since it may stand elsewhere too."""
        tag = item[0] if type(item) is list else PLAIN
        if tag in _TENSOR_TAGS:
            kind, _, fields, keys, children, _ = unpack_node(item, depth)
            if kind is SPARSE:
                return self._sparse(item, fields, children[keys.index("values")][1], out)
            return self._place(children[0], out, depth + 1)
        if tag == WRAPPER.tag:
            return self._wrapper(item, out, depth)
        if tag == ARRAY.tag and type(out) is np.ndarray:
            return self._array(item, out, depth)
        if tag == POOLED and type(out) is np.ndarray:
            return self._pooled_array(item, out)
        if tag not in (PLAIN, POOLED) and BY_TAG[tag].is_container:
            return self._container(item, out, depth)
        self._check_no_tensors(out, item)
        return item

    def _container(self, node: list[Any], out: Any, depth: int) -> Any:
        kind, _, fields, keys, items, _ = unpack_node(node, depth)
        out_kind, out_fields, others = self._flatten(out)
        if out_kind is not kind:  # Either side may merely wrap its content, as an OrderedDict does a dict.
            if keys == [CONTENT] and kind.attributes:
                return _with_children(node, [self._place(items[0], out, depth + 1)])
            if type(others) is dict and others.keys() == {CONTENT} and out_kind and out_kind.attributes:
                return self._place(node, others[CONTENT], depth + 1)
        if type(others) is not kind.children or (
            kind.structural and (out_kind is not kind or not self._are_equal(fields[0], out_fields[0]))
        ):
            self._check_no_tensors(out, node)
            others = {} if keys is not None else []
        paired, unpaired = self._pair(keys, len(items), others)
        placed = []
        for position, other in enumerate(paired):
            try:
                placed.append(self._place(items[position], other, depth + 1))
            except PathError as problem:
                problem.steps.append(item_step(kind, position if keys is None else keys[position]))
                raise
        if unpaired and out_kind is not None:
            self._check_children(out_kind, unpaired)
        return _with_children(node, placed)

    def _pair(self, keys: list[Any] | None, count: int, others: Any) -> tuple[Sequence[Any], dict[Any, Any]]:
        """out's child for each of the message's children, and by key those that the message lacks."""
        if keys is None:
            return others[:count] + [MISSING] * (count - len(others)), dict(enumerate(others[count:], count))
        unpaired = dict(others)
        if list not in map(type, keys):  # all keys stand for themselves
            return [unpaired.pop(key, MISSING) for key in keys], unpaired
        by_fingerprint = {_fingerprint_or_none(key): key for key in others}
        by_fingerprint.pop(None, None)
        own_keys = [by_fingerprint.get(self._fingerprint(key), MISSING) for key in keys]
        return [unpaired.pop(key, MISSING) for key in own_keys], unpaired

    def _fingerprint(self, item: Any) -> bytes | None:
        try:
            return _fingerprint_or_none(self._reader.read(item))
        except DecodeError:  # It holds a tensor, or else `join` will say what is wrong.
            return None

    def _are_equal(self, item: Any, value: Any) -> bool:
        own = _fingerprint_or_none(value)
        return own is not None and own == self._fingerprint(item)

    def _flatten(self, out: Any) -> tuple[Kind | None, Sequence[Any], Any]:
        """The kind, fields and children of a container in `out`."""
        kind = kind_of(type(out))
        if (kind is not None and not kind.is_container) or out is MISSING or is_plain((out,), 0):
            return None, (), None
        for candidate in filter(None, (kind, PICKLED if self._allow_pickle else None)):
            try:
                return candidate, *candidate.flatten(out)
            except Unsendable:  # out need not be sendable: only its tensors have to fit
                continue
            except Exception as error:
                raise_if_interruption(error)
                raise Misfit(f"cannot be read: {type(error).__name__}: {error}") from error
        return None, (), None

    def _check_no_tensors(self, out: Any, item: Any) -> None:
        if isinstance(out, Tensor):
            raise fit.differs(out, "nothing" if item is MISSING else item_name(item), _SOURCE)
        if type(out) in SCALARS or id(out) in self._without_tensors:
            return
        kind, _, children = self._flatten(out)
        if kind is not None and not self._is_only_builtins(out):
            descend(self._ancestors, out)
            self._check_children(kind, children if type(children) is dict else dict(enumerate(children)))
            self._ancestors.remove(id(out))
        self._without_tensors[id(out)] = out

    def _is_only_builtins(self, out: Any) -> bool:
        """A quick look through the first few levels, which takes a whole level at a time."""
        level = [out]
        for _ in range(PLAIN_LEVELS):
            if not _BUILTINS.issuperset(map(type, level)):
                return False
            found = {id(item): item for item in level if type(item) not in SCALARS}
            containers = [item for address, item in found.items() if address not in self._without_tensors]
            level = [child for each in containers for child in (each.values() if type(each) is dict else each)]
            if SCALARS.issuperset(map(type, level)):
                return True
        return False

    def _check_children(self, kind: Kind, children: dict[Any, Any]) -> None:
        for key, child in children.items():
            try:
                self._check_no_tensors(child, MISSING)
            except PathError as problem:
                problem.steps.append(step(kind, key))
                raise

    def _dense(self, index: int, out: Any) -> Any:
        spec = self._specs[index]
        self._check_fit(out, spec, spec.shape, torch.strided)
        if out.is_conj() or out.is_neg() or out.is_inference():
            target = None
        elif type(out) is Tensor and not out.requires_grad:
            target = out
        else:
            target = out.detach().as_subclass(Tensor)
        if not self._claim(out, index, target):
            raise Misfit(_TIED)
        return [PLAIN, out]

    def _sparse(self, node: list[Any], fields: list[Any], values_index: int, out: Any) -> Any:
        layout, (_, shape), _ = fields
        self._check_fit(out, self._specs[values_index], tuple(shape), LAYOUTS[layout])
        if self._sparse_nodes.setdefault(id(out), node) is not node:
            raise Misfit(_TIED)
        self._copies.append((out, node))
        return [PLAIN, out]

    def _wrapper(self, node: list[Any], out: Any, depth: int) -> Any:
        """A tensor that is made of others is filled through them."""
        _, name, fields, keys, items, _ = unpack_node(node, depth)
        if name_of(type(out)) != name:
            raise fit.differs(out, f"a {item_name(node)}", _SOURCE)
        own_fields, inner = WRAPPER.flatten(out)
        if not all(map(self._are_equal, fields[:2], own_fields)) or keys != list(inner or ()):
            raise Misfit(f"is a {item_name(node)} of another shape, or with other settings, than the message's")
        for key, item in zip(keys, items, strict=True):
            try:
                self._place(item, getattr(out, key), depth + 1)
            except PathError as problem:
                problem.steps.append(step(WRAPPER, key))
                raise
        return [PLAIN, out]

    def _array(self, node: list[Any], out: Any, depth: int) -> Any:
        """An array of `out` is filled if it fits. One that does not is a leaf like any other, and is replaced."""
        _, _, (dtype, shape, fortran, _), _, children, _ = unpack_node(node, depth)
        if not children:  # It holds Python objects.
            return node
        index = children[0][1]
        view = fit.view_to_fill(out, self._reader.read(dtype), shape[1], fortran, self._specs[index])
        return [PLAIN, out] if view is not None and self._claim(view, index, view) else node

    def _pooled_array(self, item: list[Any], out: Any) -> Any:
        dtype, shape, nbytes = parse_form(item[1])
        view = fit.view_of_alike(out, dtype, shape)
        if view is None:
            return item
        index = pooled_index(item[2])
        if nbytes and self._earlier_claim(view, index) not in (None, index):
            return item
        self._copies.append((out, item))
        return [PLAIN, out]

    def _check_fit(self, out: Any, spec: Spec, shape: tuple[int, ...], layout: torch.layout) -> None:
        fit.check_tensor(out, spec.dtype, shape, layout, _SOURCE)
        held = self._placement.holds(out)
        if held == spec.on_device and (held or out.is_cpu):
            return
        # On a rank with no device, device tensors arrive on the CPU.
        if out.is_cpu and spec.on_device and not self._placement.holds(self._placement.empty((1,), torch.uint8)):
            return
        here = "the CPU" if out.is_cpu else out.device
        there = "the device" if spec.on_device else "the CPU"
        raise fit.misplaced(out, "the device" if held else here, there, _SOURCE)

    def _claim(self, out: Tensor, index: int, target: Tensor | None) -> bool:
        """Have `out` take tensor `index`, directly if it has a `target`. False if one tied to it takes another."""
        if self._specs[index].nbytes and (earlier := self._earlier_claim(out, index)) is not None:
            return earlier == index
        if target is not None and self._tensors[index] is None:
            self._tensors[index] = target
        else:
            self._copies.append((out, [TENSOR, index]))
        return True

    def _earlier_claim(self, out: Tensor, index: int) -> int | None:
        """The index that a tensor tied to `out` takes. If there is none, `out` is noted as taking `index`."""
        claim = (out, index)
        earlier = self._claims.setdefault(out.data_ptr(), claim)
        if earlier is not claim and identity(earlier[0]) != identity(out):
            earlier = self._claims.setdefault(identity(out), claim)
        return None if earlier is claim else earlier[1]


def _paths_in_out(skeleton: bytes, indices: list[int]) -> Iterator[str]:
    """A generator, since only an error needs them."""
    paths = {index: path for path, index, _ in leaves_of(parse(skeleton)[1], "out", pooled=True)}
    yield from (paths[index] for index in indices)


def _with_children(node: list[Any], children: list[Any]) -> list[Any]:
    """The same node, if they are its own."""
    return node if all(map(operator.is_, children, node[4])) else [*node[:4], children, node[5]]


def _fingerprint_or_none(value: Any) -> bytes | None:
    try:
        return fingerprint(value)
    except Unsendable:
        return None
