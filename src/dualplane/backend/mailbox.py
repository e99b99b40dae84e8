"""torch.distributed's send and recv: messages are matched to receives by their sender and tag, oldest first.

Each pair of ranks has one ordered channel. It is read only while some receive could be for its next message. A message
that none is for is kept in memory, so that those behind it get through.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import msgpack
from torch import Tensor

from dualplane.backend import operands
from dualplane.backend.work import CallQueue, QueuedWork, locate
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.p2p.channel import Channel
from dualplane.collectives.status import CommunicatorStatus
from dualplane.collectives.transfers import from_bytes, to_bytes
from dualplane.config import SIZES
from dualplane.errors import DualplaneError, MismatchError, PeerLostError, is_interruption
from dualplane.health.call_sites import call_site
from dualplane.memory.chunks import Chunk, host_bytes

_ON_NCCL = " on NCCL"  # ends the form of a message that the mailbox only checks


class Envelope(NamedTuple):
    """What the receiver is told of a message, with its bytes if they are few."""

    tag: int
    form: str
    nbytes: int
    site: str
    inline: bytes | None
    is_probe: bool = False  # there is no message: the sender asks whether the receive for its next one is on the CPU

    def pack(self) -> bytes:
        return bytes(msgpack.packb(self, unicode_errors="backslashreplace"))


class Receive(QueuedWork):
    """The Work of a receive into `tensor`, from the rank `src` or from any."""

    status: CommunicatorStatus | None = None  # to be told of a wait, if no channel can show it
    may_take_nccl = False  # it stands in for a receive on the GPU

    def __init__(self, name: str, tensor: Tensor, src: int | None, tag: int, queue: CallQueue | None) -> None:
        super().__init__(name, [tensor], queue)
        self.tensor = operands.alias(tensor)
        self.form = operands.form(self.tensor)
        self.src = src
        self.tag = tag

    def is_for(self, src: int, envelope: Envelope) -> bool:
        return self.src in (src, None) and self.tag == envelope.tag

    def join(self, seconds: float | None = None) -> None:
        shown = {} if self.status is None else self.status.other_calls
        try:
            shown[self] = time.monotonic(), self.name, self.site
            super().join(seconds)
        finally:
            shown.pop(self, None)


class _Read(QueuedWork):
    """The reading of a channel's next message, on behalf of a receive. It may turn out to be for another, or none."""

    receive: Receive | None = None
    unclaimed: tuple[Envelope, Tensor] | None = None
    departure: PeerLostError | None = None

    def __init__(self, wanted: Receive, queue: CallQueue, on_end: Callable[[_Read], None]) -> None:
        super().__init__(wanted.name, [], queue, site=wanted.site)
        self.was_seen = True
        self._on_end = on_end

    def finish(self, error: BaseException | None = None) -> None:
        super().finish(error)
        self._on_end(self)


class Mailbox:
    """One rank's sends and receives in a group. `timeout` counts only while the program waits for one."""

    def __init__(self, comm: Communicator, timeout: float) -> None:
        self.timeout = timeout
        self._comm = comm
        self._queues: dict[tuple[int, int], tuple[Channel, CallQueue]] = {}  # by sender and receiver
        self._posted: list[Receive] = []
        self._kept: list[tuple[int, Envelope, Tensor]] = []  # each with its sender, and its bytes
        self._reading: set[int] = set()  # the senders whose next message is being waited for
        self._gone: set[int] = set()  # those that have left
        self._lock = threading.RLock()

    def send(self, tensor: Tensor, dst: int, tag: int) -> QueuedWork:
        comm = self._comm
        source = operands.alias(tensor)
        operands.check_readable([source])
        name = f"send(dst={comm.monitor.numbers[comm.check_rank('dst', dst)]}, tag={tag})"
        if dst == comm.rank:
            work = QueuedWork(name, [tensor], None)
            self._keep(dst, _envelope(source, tag, work.site, -1), _packed(source))
            work.finish()
            return work
        channel, queue = self._open(comm.rank, dst)
        work = QueuedWork(name, [tensor], queue)
        args = (channel, source, tag, work.site)
        work.step = functools.partial(channel.executor.run, channel.call, "", self.timeout, _write, args)
        return queue.submit(work)

    def recv(self, tensor: Tensor, src: int | None, tag: int, may_take_nccl: bool = False) -> Receive:
        receive = self._make_receive(tensor, src, tag)
        receive.may_take_nccl = may_take_nccl
        return self._post(receive)

    def announce(self, form: str, dst: int, site: str) -> QueuedWork:
        """Send the envelope of a message that NCCL has been given. It counts as awaited, since the GPU waits."""
        work = self._offer(Envelope(0, form + _ON_NCCL, 0, site, b""), dst)
        self._open(self._comm.rank, dst)[1].waiters.append(work)
        return work

    def expect(self, form: str, src: int, site: str) -> QueuedWork:
        """The other end of `announce`."""
        receive = self._make_receive(host_bytes(0), src, 0)
        receive.form = form + _ON_NCCL
        receive.may_take_nccl = True
        receive.site = site
        self._open(src, self._comm.rank)[1].waiters.append(receive)
        return self._post(receive)

    def probe(self, dst: int) -> QueuedWork:
        """Ask whether the next message with tag 0 would be received on the CPU. If so, the Work's `source` is `dst`."""
        return self._offer(Envelope(0, "", 0, call_site(), b"", is_probe=True), dst)

    def withdraw(self, receive: Receive) -> bool:
        """Take back a receive, unless a message has come for it."""
        with self._lock:
            if is_posted := receive in self._posted:
                self._posted.remove(receive)
            return is_posted

    def _offer(self, envelope: Envelope, dst: int) -> QueuedWork:
        channel, queue = self._open(self._comm.rank, dst)

        def offer() -> None:
            if channel.offer(envelope.pack(), is_async=False):
                work.source = dst

        step = functools.partial(channel.executor.run, channel.call, "", self.timeout, offer, ())
        work = QueuedWork(channel.call, [], queue, step, envelope.site)
        work.was_seen = True
        return queue.submit(work)

    def _make_receive(self, tensor: Tensor, src: int | None, tag: int) -> Receive:
        comm = self._comm
        comm.monitor.check()
        sender = "any" if src is None else comm.monitor.numbers[comm.check_rank("src", src)]
        queue = None if src is None or src == comm.rank else self._open(src, comm.rank)[1]
        receive = Receive(f"recv(src={sender}, tag={tag})", tensor, src, tag, queue)
        if queue is None:
            receive.patience = self.timeout
            receive.status = comm.status
        receive.monitor = comm.monitor
        operands.check_writable([receive.tensor])
        return receive

    def _post(self, receive: Receive) -> Receive:
        with self._lock:
            index = next((index for index, kept in enumerate(self._kept) if receive.is_for(*kept[:2])), None)
            if index is None:
                self._posted.append(receive)
                for peer in range(self._comm.size) if receive.src is None else [receive.src]:
                    self._read_if_wanted(peer)
                return receive
            kept = self._kept.pop(index)
        self._deliver(receive, *kept)
        return receive

    def is_at_rest(self) -> bool:
        """Whether every channel with something to do is at it, so that a peer can tell what it has not begun."""
        with self._lock:
            busy = [queue for (src, _), (_, queue) in self._queues.items() if queue.pending or src in self._reading]
        return all(queue.executor.running for queue in busy)

    def drain(self) -> None:
        """Let the sends finish. Nobody may ever send to the receives."""
        for channel, queue in list(self._queues.values()):
            if channel.sends:
                queue.drain()

    def _open(self, src: int, dst: int) -> tuple[Channel, CallQueue]:
        with self._lock:
            if (src, dst) not in self._queues:
                channel = self._comm.channels.open(src, dst)
                queue = CallQueue(channel.executor)
                channel.executor.deadline.is_awaited = lambda: bool(queue.waiters) or not queue.pending
                self._queues[src, dst] = channel, queue
            return self._queues[src, dst]

    def _read_if_wanted(self, src: int) -> None:
        """With the lock: see to it that the sender's next message is read, if a receive could be for it."""
        # A read from a rank that has left fails at once, and with it the receives that no other rank can serve.
        sources = (src,) if src in self._gone and not self._is_alone() else (src, None)
        wanted = next((receive for receive in self._posted if receive.src in sources), None)
        if wanted is not None and src not in self._reading and src != self._comm.rank:
            channel, queue = self._open(src, self._comm.rank)
            read = _Read(wanted, queue, functools.partial(self._end_read, src))
            args = (channel.call, "", self.timeout, self._take_message, (channel, read))
            read.step = functools.partial(channel.executor.run, *args)
            self._reading.add(src)
            queue.submit(read)

    def _take_message(self, channel: Channel, read: _Read) -> None:
        src = channel.peer
        try:
            if src in self._gone:
                raise self._comm.monitor.departed([src])
            envelope = Envelope(*msgpack.unpackb(channel.await_offer()))
        except PeerLostError as error:
            if self._comm.monitor.fault or is_interruption(error):
                raise
            read.departure = error  # the sender has left in good order, which is no fault of the group's
            return
        if envelope.is_probe:
            receive = next((receive for receive in list(self._posted) if receive.is_for(src, envelope)), None)
            channel.accept(is_async=receive is not None and not receive.may_take_nccl)
            return
        with self._lock:
            receive = read.receive = self._claim(src, envelope)
        if receive is not None:
            receive.source = src
            channel.executor.queued_at = receive.site
            if problem := self._misfit(receive, src, envelope):
                raise channel.reject(problem)
        target = host_bytes(envelope.nbytes) if receive is None else receive.tensor
        channel.accept(is_async=True)
        if envelope.inline is None:
            channel.move([target])
        else:
            from_bytes(envelope.inline, [target])
        if receive is None:
            read.unclaimed = envelope, target

    def _end_read(self, src: int, read: _Read) -> None:
        """Finish the receives that a read has decided, and begin the next."""
        if read.unclaimed is not None:
            self._keep(src, *read.unclaimed)
        failure = read.error or read.departure
        decided = [] if read.receive is None else [read.receive]
        with self._lock:
            if failure is not None:
                decided += self._withdraw_after(failure, src, bool(decided))
            self._reading.discard(src)
            self._read_if_wanted(src)
        for receive in decided:
            receive.finish(failure and locate(failure, self._comm.monitor.number, receive.name, receive.site))

    def _withdraw_after(self, failure: BaseException, src: int, has_one: bool) -> list[Receive]:
        """With the lock: the posted receives that fail because reading from `src` has."""
        own = [receive for receive in self._posted if receive.src == src]
        if self._comm.monitor.fault:
            failed = [receive for receive in self._posted if receive.src in (src, None)]
        elif isinstance(failure, PeerLostError):
            self._gone.add(src)
            failed = list(self._posted) if self._is_alone() else own
        else:  # a mismatch: of the message and its receive, or of the receive that the program is blocked in
            failed = [] if has_one else [each for each in own if each.queue and each in each.queue.waiters]
        self._posted = [receive for receive in self._posted if receive not in failed]
        return failed

    def _is_alone(self) -> bool:
        return len(self._gone) == self._comm.size - 1

    def _claim(self, src: int, envelope: Envelope) -> Receive | None:
        """With the lock: take the oldest receive that is for the message."""
        receive = next((receive for receive in self._posted if receive.is_for(src, envelope)), None)
        if receive is not None:
            self._posted.remove(receive)
        return receive

    def _keep(self, src: int, envelope: Envelope, data: Tensor) -> None:
        with self._lock:
            if (receive := self._claim(src, envelope)) is None:
                self._kept.append((src, envelope, data))
                return
        self._deliver(receive, src, envelope, data)

    def _deliver(self, receive: Receive, src: int, envelope: Envelope, data: Tensor) -> None:
        receive.source = src
        problem = self._misfit(receive, src, envelope)
        if problem is None and envelope.nbytes:
            Chunk.joining([receive.tensor]).unpack(data)
        receive.finish(problem)

    def _misfit(self, receive: Receive, src: int, envelope: Envelope) -> DualplaneError | None:
        if receive.form == envelope.form:
            return None
        monitor = self._comm.monitor
        launched = [form.endswith(_ON_NCCL) for form in (receive.form, envelope.form)]
        rule = "A message and its buffer need the same dtype and number of elements."
        if launched[0] != launched[1]:
            rule = (
                "Once two ranks use NCCL, a message with tag 0 needs a GPU tensor at both ends or at neither, and its "
                "receive on a GPU needs a src. Any other tag has no such rule."
            )
        error = MismatchError(
            f"{monitor.name([src])} sends {envelope.form} at {envelope.site}, but rank {monitor.number} receives "
            f"{receive.form} at {receive.site}. {rule}",
            [monitor.numbers[src], monitor.number],
        )
        return self._comm.fail_launches(error) if any(launched) else error


def _write(channel: Channel, tensor: Tensor, tag: int, site: str) -> None:
    envelope = _envelope(tensor, tag, site, SIZES.inline)
    channel.offer(envelope.pack(), is_async=True)
    if envelope.inline is None:
        channel.move([tensor])


def _envelope(tensor: Tensor, tag: int, site: str, most_inline: int) -> Envelope:
    inline = bytes(to_bytes([tensor])) if tensor.nbytes <= most_inline else None
    return Envelope(tag, operands.form(tensor), tensor.nbytes, site, inline)


def _packed(tensor: Tensor) -> Tensor:
    data = host_bytes(tensor.nbytes)
    if tensor.nbytes:
        Chunk.joining([tensor]).pack(data)
    return data
