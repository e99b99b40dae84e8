"""The collectives of torch.distributed that move tensors unchanged, each as steps on the Communicator."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from dualplane.backend import operands
from dualplane.backend.operands import Parts, copy_elements, cut, flatten, form, form_of_parts, set_apart
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.fast_path import MISSED
from dualplane.collectives.handshake import CONFLICT, sign
from dualplane.collectives.mismatch import StagedInstead
from dualplane.collectives.transfers import Loads, from_bytes, to_bytes
from dualplane.config import SIZES
from dualplane.errors import DualplaneError, EncodeError, MismatchError


class Collective:
    """One rank's part in one collective. Nothing is written unless all ranks' `describe` gives the same text.

    Args:
        inputs, outputs: What it reads and writes, as the subclass lays them out. A coalesced call has several of each.
        root: The one rank that sends or receives, if there is one.
    """

    __name__ = ""

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any], root: int | None = None) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.root = root

    def run(self, comm: Communicator, timeout: float) -> None:
        """Make the whole call on the control plane."""
        if comm.fast_calls is None or self.run_fast(comm.fast_calls, timeout) is MISSED:
            try:
                comm.run(self, (comm,), timeout)
            except StagedInstead:
                comm.run(self, (comm,), timeout)

    def run_fast(self, fast_calls: Any, timeout: float) -> Any:
        return MISSED

    def __call__(self, comm: Communicator) -> None:
        try:
            text = self.describe(comm)
            self.prepare(comm)
        except (EncodeError, MismatchError) as error:
            raise comm.refuse(f"{self.__name__}()", error) from None
        self.move(comm, text)

    def describe(self, comm: Communicator) -> str:
        """The call as all ranks must have it, as `broadcast(6 x float32, root=0)`. Raises if it is wrong in itself."""
        root = "" if self.root is None else f", root={comm.monitor.numbers[comm.check_rank('root', self.root)]}"
        self.check_tensors(comm.rank)
        return f"{self.__name__}({self.describe_operands(comm.rank, comm.size)}{root})"

    def check_tensors(self, rank: int) -> None:
        operands.check_readable(flatten(self.inputs))
        operands.check_writable(flatten(self.outputs))

    def describe_operands(self, rank: int, size: int) -> str:
        return ""

    def prepare(self, comm: Communicator) -> None:
        """Cut the operands into each rank's parts, and copy the inputs that the outputs would overwrite."""

    def move(self, comm: Communicator, text: str) -> None:
        """Shake hands on `text`, and move the tensors."""
        comm.handshake(text)


class BarrierCall(Collective):
    """A barrier."""

    __name__ = "barrier"

    def run_fast(self, fast_calls: Any, timeout: float) -> Any:
        return fast_calls.all_gather("barrier", "", b"", False, timeout)


class BroadcastCall(Collective):
    """A broadcast, whose one tensor is both its input and its output."""

    __name__ = "broadcast"

    def run_fast(self, fast_calls: Any, timeout: float) -> Any:
        return fast_calls.broadcast(self.inputs[0], self.root, timeout)

    def check_tensors(self, rank: int) -> None:
        (operands.check_readable if rank == self.root else operands.check_writable)(self.inputs)

    def describe_operands(self, rank: int, size: int) -> str:
        return ", ".join(map(form, self.inputs))

    def move(self, comm: Communicator, text: str) -> None:
        _share(comm, text, {self.root or 0: self.inputs})


class AllGatherCall(Collective):
    """An all-gather, with the `Parts` of an output for each input. The parts of a list may differ in size."""

    __name__ = "all_gather"

    def describe_operands(self, rank: int, size: int) -> str:
        pairs = zip(self.outputs, self.inputs, strict=True)
        return ", ".join(form_of_parts(parts, own, rank, size) for parts, own in pairs)

    def prepare(self, comm: Communicator) -> None:
        parts = [part for output in self.outputs for part in cut(output, comm.size)]
        kept = [(index, index * comm.size + comm.rank) for index in range(len(self.inputs))]
        self.loads = {rank: parts[rank :: comm.size] for rank in range(comm.size)}
        self.sources = set_apart(self.inputs, parts, kept)

    def move(self, comm: Communicator, text: str) -> None:
        _share(comm, text, {**self.loads, comm.rank: self.sources})
        for source, target in zip(self.sources, self.loads[comm.rank], strict=True):
            copy_elements(source, target)


class PairwiseCall(Collective):
    """A call in which each part goes to one rank. `sends` and `recvs` have them by peer, this rank included."""

    sends: Mapping[int, Tensor]
    recvs: Mapping[int, Tensor]
    is_inline = False  # all parts are so small that they travel in the handshake

    def lay_out(self, rank: int, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> None:
        kept = [(list(sends).index(rank), list(recvs).index(rank))] if rank in sends and rank in recvs else []
        self.sends = dict(zip(sends, set_apart(list(sends.values()), list(recvs.values()), kept), strict=True))
        self.recvs = recvs

    def move(self, comm: Communicator, text: str) -> None:
        sends = {peer: [part] for peer, part in self.sends.items() if peer != comm.rank}
        recvs = {peer: [part] for peer, part in self.recvs.items() if peer != comm.rank}
        if self.is_inline:
            _, payloads = comm.handshake(text, addressed={peer: bytes(to_bytes(load)) for peer, load in sends.items()})
            for peer, load in recvs.items():
                from_bytes(payloads.get(peer, b""), load)
        else:
            self.agree(comm, text)
            comm.host_transfer.exchange(sends, recvs)
        if comm.rank in self.sends and comm.rank in self.recvs:
            copy_elements(self.sends[comm.rank], self.recvs[comm.rank])

    def agree(self, comm: Communicator, text: str) -> None:
        comm.handshake(text)


class GatherCall(PairwiseCall):
    """A gather of one input, into the `Parts` of the root's one output."""

    __name__ = "gather"

    def describe_operands(self, rank: int, size: int) -> str:
        return _describe_rooted(self.inputs[0], self.outputs, rank == self.root, size)

    def prepare(self, comm: Communicator) -> None:
        parts = cut(self.outputs[0], comm.size) if comm.rank == self.root else ()
        self.lay_out(comm.rank, {self.root or 0: self.inputs[0]}, dict(enumerate(parts)))
        self.is_inline = self.inputs[0].nbytes <= SIZES.inline


class ScatterCall(PairwiseCall):
    """A scatter of the `Parts` of the root's one input, into one output."""

    __name__ = "scatter"

    def describe_operands(self, rank: int, size: int) -> str:
        return _describe_rooted(self.outputs[0], self.inputs, rank == self.root, size)

    def prepare(self, comm: Communicator) -> None:
        parts = cut(self.inputs[0], comm.size) if comm.rank == self.root else ()
        self.lay_out(comm.rank, dict(enumerate(parts)), {self.root or 0: self.outputs[0]})
        self.is_inline = self.outputs[0].nbytes <= SIZES.inline


class AllToAllCall(PairwiseCall):
    """An all-to-all, from the `Parts` of one input to those of one output. `splits` are their rows, or else empty.

    Each rank knows only the sizes of its own parts. So it brings a `balance`: the xor of a hash of each part's sender,
    receiver and size. If the two ends of every part agree, the ranks' balances cancel.
    """

    __name__ = "all_to_all"

    def __init__(self, sent: Parts, received: Parts, splits: tuple[Sequence[int], Sequence[int]] = ((), ())) -> None:
        super().__init__([sent], [received])
        self.splits = splits

    def describe_operands(self, rank: int, size: int) -> str:
        return form(self.count_parts(size), "any")

    def count_parts(self, size: int) -> Tensor:
        """Note the elements of each part, in `sent` and `received`. Returns a tensor of their dtype."""
        tensors = flatten([*self.inputs, *self.outputs])
        if not tensors:
            raise MismatchError(f"the lists are empty. They need a tensor for each of the group's {size} ranks.")
        self.sent = _count_parts(self.inputs[0], self.splits[0], tensors[0], size)
        self.received = _count_parts(self.outputs[0], self.splits[1], tensors[0], size)
        return tensors[0]

    def balance(self, rank: int) -> int:
        sent = [(rank, peer, count) for peer, count in enumerate(self.sent)]
        received = [(peer, rank, count) for peer, count in enumerate(self.received)]
        return functools.reduce(operator.xor, map(hash, sent + received))

    def prepare(self, comm: Communicator) -> None:
        sends, recvs = (
            parts.split(list(rows)) if rows else cut(parts, comm.size)
            for parts, rows in zip((*self.inputs, *self.outputs), self.splits, strict=True)
        )
        self.lay_out(comm.rank, dict(enumerate(sends)), dict(enumerate(recvs)))

    def agree(self, comm: Communicator, text: str) -> None:
        balance = self.balance(comm.rank).to_bytes(8, "little", signed=True)
        flags, balances = comm.handshakes.reduce(sign("", text), 0, balance, _xor)
        if flags & CONFLICT:
            raise comm.explain(comm.compare(comm.executor.report(text)))
        if any(_xor(balances)):
            raise self.explain_sizes(comm, text)

    def explain_sizes(self, comm: Communicator, text: str) -> DualplaneError:
        """Once the balances have failed to cancel, on all ranks: find the parts that differ."""
        _, told = comm.handshake(text, addressed={p: b"%d" % n for p, n in enumerate(self.sent) if p != comm.rank})
        coming = {comm.rank: self.sent[comm.rank]} | {peer: int(count) for peer, count in told.items()}
        report = comm.executor.report(text)
        if odd := [peer for peer, count in enumerate(self.received) if count != coming[peer]]:
            problem = (
                f"{comm.monitor.name(odd[:1])} sends it {coming[odd[0]]} elements, but it expects "
                f"{self.received[odd[0]]}. Each part needs the same size on its sender and its receiver."
            )
            report = report.with_problem(MismatchError(problem))
        return comm.explain(comm.compare(report))


def _share(comm: Communicator, text: str, loads: Loads) -> None:
    """`Transfer.share` after a handshake, or inside it if every load is small."""
    if any(sum(tensor.nbytes for tensor in load) > SIZES.inline for load in loads.values()):
        comm.handshake(text)
        comm.host_transfer.share(loads)
        return
    _, payloads = comm.handshake(text, shared=bytes(to_bytes(loads.get(comm.rank, ()))))
    for src, payload in payloads.items():
        from_bytes(payload, loads[src])


def _describe_rooted(own: Tensor, lists: Sequence[Parts], is_root: bool, size: int) -> str:
    return form_of_parts(lists[0] if lists else [], own, 0, size, is_even=True) if is_root else form(own)


def _count_parts(parts: Parts, rows: Sequence[int], like: Tensor, size: int) -> list[int]:
    if not isinstance(parts, Tensor):
        operands.check_one_each(parts, like.dtype, size)
        return [part.numel() for part in parts]
    operands.check_one_each([parts], like.dtype, 1)
    length = len(parts) if parts.dim() else 1
    rows = rows or [length // size] * size
    if len(rows) != size or min(rows) < 0 or sum(rows) != length:
        raise MismatchError(f"a tensor of {length} rows cannot be split into {list(rows)} for {size} ranks.")
    return [count * (parts.numel() // max(length, 1)) for count in rows]


def _xor(balances: Sequence[bytes]) -> bytes:
    return functools.reduce(operator.xor, (int.from_bytes(each, "little") for each in balances)).to_bytes(8, "little")
