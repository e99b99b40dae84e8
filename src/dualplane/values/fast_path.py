"""Which values take the fast path of `collectives/fast_path.py`: one CPU tensor, a number, or a short plain value."""

from typing import Any

from torch import Tensor

from dualplane.codec import pack_plain, unpack_plain
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.fast_path import MISSED
from dualplane.collectives.reduce import scalars
from dualplane.collectives.reduce.arithmetic import op_name
from dualplane.config import SIZES
from dualplane.memory.strides import ORDINARY

_NUMBERS = (int, float, bool)


class FastPath:
    """A context's blocking calls, for the values that need no more than one call into the native core."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def barrier(self, timeout: Any) -> bool:
        """Whether it was made."""
        calls = self._comm.fast_calls
        return calls is not None and calls.all_gather("barrier", "", b"", False, timeout) is not MISSED

    def broadcast(self, value: Any, src: Any, out: Any, timeout: Any) -> Any:
        calls = self._comm.fast_calls
        if calls is None:
            return MISSED
        if out is value is not None:
            return calls.broadcast(out, src, timeout)
        if type(src) is not int:
            return MISSED
        is_src = src == self._comm.rank
        if out is not None:
            return MISSED if is_src else calls.broadcast(out, src, timeout)
        payload = _pack(value) if is_src else b""
        if payload is None or not 0 <= src < self._comm.size:
            return MISSED
        if (payloads := calls.all_gather("broadcast", src, payload, False, timeout)) is MISSED:
            return MISSED
        return value if is_src else _unpack(payloads[src])

    def all_gather(self, value: Any, timeout: Any) -> Any:
        calls = self._comm.fast_calls
        if calls is None or (payload := _pack(value)) is None:
            return MISSED
        if (payloads := calls.all_gather("all_gather", "", payload, True, timeout)) is MISSED:
            return MISSED
        return list(map(_unpack, payloads))

    def all_reduce(self, value: Any, op: Any, out: Any, timeout: Any) -> Any:
        calls = self._comm.fast_calls
        if calls is None:
            return MISSED
        if type(value) in ORDINARY:
            return calls.all_reduce(value, op if type(op) is str else op_name(op), out, timeout)
        if type(value) not in _NUMBERS or out is not None or (name := op_name(op)) is None:
            return MISSED
        if (payload := _pack(scalars.widen(value, name, None))) is None:
            return MISSED
        if (payloads := calls.all_gather("all_reduce", name, payload, False, timeout)) is MISSED:
            return MISSED
        shares = list(map(unpack_plain, payloads))
        return scalars.conclude(scalars.combine(shares, name), name, len(shares))


def _pack(value: Any) -> bytes | Tensor | None:
    if type(value) is Tensor:
        return value
    payload = pack_plain(value)
    return payload if payload is not None and len(payload) <= SIZES.offer else None


def _unpack(payload: bytes | Tensor) -> Any:
    return unpack_plain(payload) if type(payload) is bytes else payload
