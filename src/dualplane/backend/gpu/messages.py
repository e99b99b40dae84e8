"""send and recv of GPU tensors. Those with tag 0 take NCCL, which knows no tags, and the others the mailbox.

A message on NCCL has an envelope, which follows it through the mailbox, where it is matched and compared as any other.
All messages of one pair take one communicator, so that one end may batch what the other does not.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.backend import operands
from dualplane.backend.gpu.launches import NCCL_DTYPES, as_nccl_takes, flat_stand_in, is_fit
from dualplane.backend.mailbox import Mailbox
from dualplane.backend.work import FinishedWork, QueuedWork
from dualplane.collectives.communicator import Communicator
from dualplane.health.call_sites import call_site
from dualplane.health.deadline import Deadline
from dualplane.memory.chunks import copy_tensor
from dualplane.system.jobs import TICK, run_interruptibly
from dualplane.transport.nccl import blame

if TYPE_CHECKING:
    from dualplane.backend.gpu.route import GpuRoute

_POLL_SECONDS = 0.002


class PairLink(NamedTuple):
    """The way to one peer on NCCL. All ranks connect and launch in the order of `ends`, so none waits in a circle."""

    ends: tuple[int, ...]  # of a communicator of the pair's own, and empty for that of the whole group
    group: dist.ProcessGroup
    peer: int  # in that group


class LateEnvelope:
    """What is kept of a message on NCCL until it has been checked. `work` is the mailbox's, once that has it."""

    work: QueuedWork | None = None
    is_awaited = False  # the program uses what it has received

    def __init__(self, message: MessageWork) -> None:
        self.sends = message.sends
        self.peer = message.peer
        self.form = operands.form(message.tensor)
        self.site = message.site


class MessageWork(FinishedWork):
    """The Work of a send or recv of a GPU tensor. What is received elsewhere is copied into it at `wait()`."""

    inner: Any = None  # the Work of NCCL or of the mailbox. In a batch, there is none until its end.
    buffer: Tensor | None = None  # what that receives into, if not the tensor
    envelope: LateEnvelope | None = None

    def __init__(self, tensor: Tensor, sends: bool, peer: int, tag: int) -> None:
        super().__init__([tensor])
        self.tensor = operands.alias(tensor)
        self.sends = sends
        self.source = self.peer = peer
        self.tag = tag
        self.site = call_site()

    @_torch.not_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.inner is None:
            return True
        if self.envelope is None:
            self.inner.wait(timeout)
            self.source = self.inner.source
        else:
            self.envelope.is_awaited = True
            self.inner.wait()
        if (buffer := self.buffer) is not None:
            self.buffer = None
            accelerator.keep_for_current_stream([buffer], self.tensor.device)
            copy_tensor(buffer.view(self.tensor.shape), self.tensor)
        return True

    def is_completed(self) -> bool:
        return self.inner is not None and self.inner.is_completed() and (self.buffer is None or self.wait())

    def get_future(self) -> torch.futures.Future[Any]:
        self.wait()
        return super().get_future()


class Messages:
    """One rank's sends and receives of GPU tensors in a group."""

    def __init__(self, route: GpuRoute, comm: Communicator, mailbox: Mailbox) -> None:
        self._route = route
        self._comm = comm
        self._mailbox = mailbox
        self._store = dist.PrefixStore("gpu", comm.world.store)
        self._links: dict[int, PairLink | None] = {comm.rank: None}  # None: the pair cannot use NCCL
        self._offers: dict[int, bytes] = {}  # what this rank has told each peer, in the store
        self._unposted: deque[LateEnvelope] = deque()
        self._unchecked: deque[LateEnvelope] = deque()
        self._lock = threading.RLock()
        self._store.set(str(comm.rank), f"!{route.identity}")

    def make(self, tensor: Tensor, sends: bool, peer: int | None, tag: int) -> MessageWork:
        """A message, which `start` is yet to be given."""
        self._comm.monitor.check()
        place = -1 if peer is None else self._comm.check_rank("dst" if sends else "src", peer)
        message = MessageWork(tensor, sends, place, tag)
        (operands.check_readable if sends else operands.check_writable)([message.tensor])
        return message

    def start(self, messages: Sequence[MessageWork]) -> None:
        """Launch a batch, as one NCCL group for each communicator."""
        links = self._links
        for_nccl = [message for message in messages if message.tag == 0 and message.peer >= 0]
        if strangers := [message for message in for_nccl if message.peer not in links]:
            self._meet(strangers, len(messages) > 1)
        batches: dict[tuple[int, ...], list[tuple[MessageWork, PairLink]]] = {}
        for message in messages:
            if message.inner is not None:
                continue
            if message.tag == 0 and (link := links.get(message.peer)):
                batches.setdefault(link.ends, []).append((message, link))
            else:
                self._stage(message)
        for ends in sorted(batches):
            with self._route.launching:
                self._launch(batches[ends])

    def post_envelopes(self) -> None:
        """Before any other use of the mailbox, so that they keep their places in it."""
        with self._lock:
            while self._unposted:
                envelope = self._unposted[0]
                post = self._mailbox.announce if envelope.sends else self._mailbox.expect
                envelope.work = post(envelope.form, envelope.peer, envelope.site)
                self._unchecked.append(self._unposted.popleft())

    def make_progress(self) -> None:
        """NCCL would wait for ever for a message whose envelope has failed."""
        monitor = self._comm.monitor
        with self._lock:
            self.post_envelopes()
            for _ in range(len(self._unchecked)):
                work = self._unchecked[0].work
                assert work is not None and work.queue is not None
                if not work.is_done:
                    self._unchecked.rotate(-1)
                    continue
                if work.error is not None:
                    monitor.announce_abort()
                    raise monitor.declare(monitor.fault_of(work.error))
                work.queue.waiters.remove(work)
                self._unchecked.popleft()

    def await_envelopes(self, with_sends: bool) -> None:
        """Check the messages that the program has received, or else all. A sender may be ahead of its receiver."""
        self.post_envelopes()
        for envelope in list(self._unchecked):
            if envelope.work is not None and (with_sends or (envelope.is_awaited and not envelope.sends)):
                envelope.work.join()
        self.make_progress()

    def is_at_rest(self) -> bool:
        return not (self._unposted or self._unchecked)

    def close(self) -> None:
        self._links.clear()

    def _launch(self, batch: Sequence[tuple[MessageWork, PairLink]]) -> None:
        device = self._route.device
        steps = []
        for message, link in batch:
            message.envelope = LateEnvelope(message)
            self._unposted.append(message.envelope)
            operand = message.tensor
            if not (operand.dtype in NCCL_DTYPES and is_fit(operand, device)):
                flat = flat_stand_in(operand, device, message.sends)
                message.buffer = None if message.sends or flat.data_ptr() == operand.data_ptr() else flat
                operand = as_nccl_takes(flat)
            steps.append((link.group.send if message.sends else link.group.recv, [operand], link.peer))
        work = _launch_together(batch[0][1].group, device, steps)
        for message, _ in batch:
            message.inner = work

    def _stage(self, message: MessageWork, may_take_nccl: bool = False) -> None:
        self.post_envelopes()
        tensor = message.tensor
        if message.sends:
            source = flat_stand_in(tensor, torch.device("cpu"), True)
            message.inner = self._mailbox.send(source, message.peer, message.tag)
        else:
            message.buffer = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            src = None if message.peer < 0 else message.peer
            message.inner = self._mailbox.recv(message.buffer, src, message.tag, may_take_nccl)

    def _meet(self, messages: Sequence[MessageWork], is_batch: bool) -> None:
        """Wait for the peers that have no link yet, and connect to them, as a first message on torch's NCCL does."""
        comm = self._comm
        route = self._route
        try:
            for peer in {message.peer for message in messages} - self._offers.keys():
                self._offers[peer] = b"pair" if route.group is None else b"batch" if is_batch else b"either"
                self._store.set(f"{comm.rank}/{peer}", self._offers[peer].decode())
            answers: dict[int, bytes] = {}
            for message in messages:
                if message.peer not in answers and (answer := self._await_peer(message)) is not None:
                    answers[message.peer] = answer
            for peer in sorted(answers):
                self._links[peer] = self._connect(peer, {answers[peer], self._offers[peer]}) if answers[peer] else None
        except BaseException as error:
            blame(error, comm.monitor)
            comm.executor.abandon(error)
            raise

    def _await_peer(self, message: MessageWork) -> bytes | None:
        """The peer's offer, which is empty if the two cannot use NCCL. None: its end of this message is on the CPU."""
        peer = message.peer
        if (answer := self._read_offer(peer)) is not None:
            return answer
        deadline = self._deadline(peer)
        self.post_envelopes()
        if not message.sends:
            self._stage(message, may_take_nccl=True)
        other_way = self._mailbox.probe(peer) if message.sends else message.inner
        began = time.monotonic()
        while (answer := self._read_offer(peer)) is None:
            if other_way.is_done and (other_way.source == peer or not message.sends):
                if message.sends:
                    self._stage(message)
                return None
            time.sleep(min(max(time.monotonic() - began, _POLL_SECONDS * 10) / 10, TICK))
            deadline.tick(peer)
        if answer and not message.sends and self._mailbox.withdraw(message.inner):
            message.inner = message.buffer = None
        return answer

    def _read_offer(self, peer: int) -> bytes | None:
        route = self._route
        if peer not in route.identities and route.identity:
            if not self._store.check([str(peer)]):
                return None
            route.identities[peer] = self._store.get(str(peer)).decode()[1:]
        if not route.identity or route.identities[peer] in ("", route.identity):
            return b""
        key = f"{peer}/{self._comm.rank}"
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def _connect(self, peer: int, offers: set[bytes]) -> PairLink:
        """As in torch, batches take the group's communicator, and others one whose messages hold up no other pair's."""
        route = self._route
        rank = self._comm.rank
        if route.group is not None and b"batch" in offers and b"pair" not in offers:
            link = PairLink((), route.group, peer)
        else:
            ends = min(rank, peer), max(rank, peer)
            link = PairLink(ends, route.make_group("{}-{}".format(*ends), ends.index(rank), 2), ends.index(peer))
        stream = accelerator.current_stream(route.device)

        def exchange() -> None:
            with accelerator.on_stream(stream):
                ways = link.group.send, link.group.recv
                steps = [(way, [torch.zeros(1, device=route.device)], link.peer) for way in ways]
                _launch_together(link.group, route.device, steps)

        run_interruptibly(exchange, functools.partial(self._deadline(peer).tick, peer))
        return link

    def _deadline(self, peer: int) -> Deadline:
        text = f"its first send or recv of a GPU tensor with it, at {call_site()}"
        return Deadline(self._comm.monitor, self._mailbox.timeout, peer, lambda: text, lambda: None)


def _launch_together(group: dist.ProcessGroup, device: torch.device, steps: Sequence[tuple[Any, ...]]) -> dist.Work:
    """Outside a batch, older releases would make yet another communicator."""

    def enqueue() -> None:
        for way, tensors, peer in steps:
            way(tensors, peer, 0)

    return _torch.launch_together(group, device, enqueue)
