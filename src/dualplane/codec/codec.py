"""The entry point: split a value, and read or join its skeleton."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dualplane.codec.errors import raise_damaged, raise_encode_error
from dualplane.codec.items import parse
from dualplane.codec.matching import Matcher, Targets
from dualplane.codec.outline import leaves_of
from dualplane.codec.plain import pack_plain, unpack_plain
from dualplane.codec.pool import FOR_SENDING, FOR_STORAGE, NO_POOLING, Pooling
from dualplane.codec.reader import Reader, read
from dualplane.codec.skeleton import LONE_TENSOR, MAGIC, PLAIN_LEVELS, Groups, is_plain, pack, read_header
from dualplane.codec.specs import Placement, Spec
from dualplane.codec.writer import Split, split_lone_tensor, write
from dualplane.system.collector import uncollected


class Codec:
    """The serializer of one context: values to a skeleton and tensors, and back. Threads may share one."""

    def __init__(self, placement: Placement, *, allow_pickle: bool = False) -> None:
        self.placement = placement
        self.allow_pickle = allow_pickle

    def split(self, value: Any) -> Split:
        """The skeleton of `value`, its distinct dense tensors (not copies), and their specs. Raises EncodeError.

        An object in several places is written once. Many small arrays are copied into one tensor.
        """
        return self._split(value, pack_plain, FOR_SENDING, True)

    def split_canonical(self, value: Any, *, pool: bool = False) -> Split:
        """`split`, with one skeleton for equal values: of all objects, only arrays and the like keep their identity.

        With `pool`, thousands of small CPU tensors and arrays are copied into one. `match` cannot use such a skeleton.
        """
        return self._split(value, _pack_any_plain, FOR_STORAGE if pool else NO_POOLING, False)

    def _split(self, value: Any, pack_bare: Callable[[Any], bytes | None], pooling: Pooling, shares: bool) -> Split:
        try:
            if type(value) is Tensor:
                if lone := split_lone_tensor(value, self.placement):
                    return lone
            elif skeleton := pack_bare(value):
                return skeleton, [], []
            return write(value, self.placement, self.allow_pickle, pooling, shares)
        except Exception as error:  # Memory may also run out, or another thread change the value.
            raise_encode_error(error)

    def specs(self, skeleton: bytes) -> list[Spec]:
        """The specs of the tensors that `join` needs. Raises DecodeError."""
        if skeleton[:1] != MAGIC:
            return []
        try:
            return list(read_header(bytes(skeleton)).specs)
        except Exception as error:
            raise_damaged(error)

    def groups(self, skeleton: bytes) -> Groups:
        """Which tensors have which spec, in a skeleton that `specs` has read."""
        return read_header(bytes(skeleton)).groups if skeleton[:1] == MAGIC else ()

    def join(self, skeleton: bytes, tensors: Sequence[Tensor], out: Targets | None = None) -> Any:
        """The value, in which `tensors` themselves stand, or the objects of a matched `out`. Raises DecodeError."""
        if skeleton[:1] != MAGIC:
            return unpack_plain(skeleton)
        try:
            if out is not None:
                return out.finish(tensors, Reader(tensors, self.allow_pickle))
            header = read_header(bytes(skeleton))
            if len(header.specs) != len(tensors):
                raise ValueError(f"it describes {len(header.specs)} tensors, and {len(tensors)} came with it")
            if skeleton[header.tree_start : header.tree_start + len(LONE_TENSOR) + 1] == LONE_TENSOR:
                return tensors[0]
            return read(bytes(skeleton), header, tensors, self.allow_pickle)
        except Exception as error:
            raise_damaged(error)

    @uncollected
    def match(self, skeleton: bytes, out: Any) -> Targets:
        """Check that `out` has a fitting tensor wherever the message has one, and no others. Raises MismatchError."""
        try:
            specs, root = parse(bytes(skeleton))
            return Matcher(specs, self.placement, self.allow_pickle).match(root, out)
        except Exception as error:
            raise_damaged(error)

    def leaves(self, value: Any) -> list[tuple[str, Spec | None, int]]:
        """Each leaf's path, its spec (None if it is in the skeleton) and its bytes (0 if tied to an earlier one)."""
        specs, root = parse(self._split(value, pack_plain, NO_POOLING, True)[0])
        unsent = {index: spec.nbytes for index, spec in enumerate(specs)}
        return [
            (path, None, size) if index is None else (path, specs[index], unsent.pop(index, 0))
            for path, index, size in leaves_of(root)
        ]

    def outline(self, skeleton: bytes) -> list[tuple[str, int | None]]:
        """Each leaf's path and the index of its spec, if it has one. Needs no user's class. Raises DecodeError."""
        try:
            specs, root = parse(bytes(skeleton))
            found = [(path, index) for path, index, _ in leaves_of(root)]
            if not all(index is None or (type(index) is int and 0 <= index < len(specs)) for _, index in found):
                raise ValueError("it refers to a tensor that it does not describe")
        except Exception as error:
            raise_damaged(error)
        return found


def _pack_any_plain(value: Any) -> bytes | None:
    return pack(value) if is_plain((value,), PLAIN_LEVELS) else None
