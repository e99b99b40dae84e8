"""The entry point: split a value, and read or join its skeleton."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dualplane.codec.errors import raise_damaged, raise_encode_error
from dualplane.codec.matching import Matcher, Targets
from dualplane.codec.outline import leaves_of
from dualplane.codec.pool import PoolWriter
from dualplane.codec.reader import Reader
from dualplane.codec.skeleton import LONE_TENSOR, MAGIC, PLAIN_LEVELS, is_plain, pack, parse, unpack, unpack_skeleton
from dualplane.codec.specs import Placement, Spec
from dualplane.codec.writer import Writer, split_lone_tensor
from dualplane.system.collector import uncollected


class Codec:
    """The serializer of one context: values to a skeleton and tensors, and back. Threads may share one."""

    def __init__(self, placement: Placement, *, allow_pickle: bool = False) -> None:
        self.placement = placement
        self.allow_pickle = allow_pickle

    def split(self, value: Any, *, pool: bool = False) -> tuple[bytes, list[Tensor], list[Spec]]:
        """The skeleton of `value`, its distinct dense tensors (not copies), and their specs. Raises EncodeError.

        With `pool`, thousands of small CPU tensors and arrays are copied into one. Only `join` can use such a skeleton.
        """
        try:
            if type(value) is Tensor:
                if lone := split_lone_tensor(value, self.placement):
                    return lone
            elif is_plain((value,), PLAIN_LEVELS):
                return pack(value), [], []
            writer = Writer(self.placement, self.allow_pickle, PoolWriter() if pool else None)
            return writer.write(value), writer.tensors, writer.specs
        except Exception as error:  # Memory may also run out, or another thread change the value.
            raise_encode_error(error)

    def specs(self, skeleton: bytes) -> list[Spec]:
        """The specs of the tensors that `join` needs. Raises DecodeError."""
        if skeleton[:1] != MAGIC:
            return []
        try:
            return list(unpack_skeleton(bytes(skeleton))[0])
        except Exception as error:
            raise_damaged(error)

    def join(self, skeleton: bytes, tensors: Sequence[Tensor], out: Targets | None = None) -> Any:
        """The value, in which `tensors` themselves stand, or the objects of a matched `out`. Raises DecodeError."""
        try:
            if skeleton[:1] != MAGIC:
                return unpack(skeleton)
            if out is not None:
                return out.finish(tensors, Reader(tensors, self.allow_pickle))
            specs, tree = unpack_skeleton(bytes(skeleton))
            if len(specs) != len(tensors):
                raise ValueError(f"it describes {len(specs)} tensors, and {len(tensors)} came with it")
            if tree == LONE_TENSOR:
                return tensors[0]
            return _value_of(Reader(tensors, self.allow_pickle), tree)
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
        specs, root = parse(self.split(value)[0])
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


@uncollected
def _value_of(reader: Reader, tree: bytes) -> Any:
    return reader.read(unpack(tree))
