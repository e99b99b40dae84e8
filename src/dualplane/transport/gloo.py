"""The control plane between hosts: gloo's sends and receives.

A wait inside gloo cannot be interrupted, and ends the connection if it times out. So a job thread does the waiting,
while the caller waits for the job and keeps the time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import struct
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from time import perf_counter

import torch.distributed as dist
from torch import Tensor
from xxhash import xxh3_64_intdigest as checksum

from dualplane import _torch
from dualplane.config import LONGEST_TIMEOUT, SIZES
from dualplane.errors import ignoring, raise_if_interruption
from dualplane.health.deadline import Deadline
from dualplane.health.monitor import Monitor
from dualplane.memory.buffer_pool import BufferPool
from dualplane.memory.chunks import Chunk, host_bytes, view_bytes
from dualplane.system.jobs import TICK, JobThread, start_job, without_preempting
from dualplane.system.stopwatch import Stopwatch
from dualplane.world.groups import break_gloo

_HEADER = struct.Struct("<QqQ")  # a frame's length, the length's complement, and its checksum
_GOODBYE_TAG = 0
_EXIT_SECONDS = 0.25  # gloo never releases a wait for a message that was cut halfway, so that thread is left asleep
_KEPT_FRAMES = 8  # frames are answered, so one that is this far back has been delivered
_IN_FLIGHT = 512  # chunks: enough to keep gloo busy while Python waits for a core
_STAGED_IN_FLIGHT = 9  # those of them that are copies, and so cost memory
_log = logging.getLogger("dualplane")

Works = Sequence[tuple[int, dist.Work]]  # each with its peer


class SharedGlooGroup:
    """The gloo group that all of a context's gloo transports use, and its orderly end.

    gloo resets a socket when it closes, which drops what is still on the way. So each rank offers its peers a goodbye
    byte, which gloo hands over unasked by Python. Once a leaver has fetched it, the peer has read all before it.
    """

    def __init__(self, group: dist.ProcessGroup, monitor: Monitor) -> None:
        self.group = group
        self.sent_frames: dict[int, list[deque[dist.Work]]] = {}  # by peer, each transport's latest
        self._monitor = monitor
        self._written: set[int] = set()  # the peers that were sent anything
        self._goodbyes: dict[int, dist.Work] = {}
        self._lock = threading.Lock()

    def isend(self, buffer: Tensor, peer: int, tag: int) -> dist.Work:
        self._written.add(peer)
        return self._post(self.group.send, buffer, peer, tag)

    def irecv(self, buffer: Tensor, peer: int, tag: int) -> dist.Work:
        return self._post(self.group.recv, buffer, peer, tag)

    def close(self, timeout: float) -> None:
        """Stay until the peers have all that was written to them, or have no more use for it."""
        monitor = self._monitor
        stopwatch = Stopwatch()
        jobs = []
        try:
            for peer in sorted(self._written.difference(list(monitor.left))):
                deliver = partial(self._await_delivery, peer)
                # Where no thread can be started, only gloo can keep the time, though its clock never stands still.
                jobs.append(start_job(partial(deliver, LONGEST_TIMEOUT), instead=partial(deliver, timeout)))
                while stopwatch.read() <= timeout:
                    if jobs[-1].wait(TICK / 10) or peer in monitor.left or monitor.has_long_failed():
                        break
                else:
                    _log.warning("rank %d leaves, though rank %d has not read its last message", monitor.rank, peer)
                    break
        finally:
            break_gloo(self.group)
            for job in jobs:
                job.wait(_EXIT_SECONDS)

    def _post(self, operation: Callable[..., dist.Work], buffer: Tensor, peer: int, tag: int) -> dist.Work:
        try:
            if peer not in self._goodbyes:
                with self._lock:
                    if peer not in self._goodbyes:
                        self._goodbyes[peer] = _torch.unrecorded(self.group.send, [host_bytes(1)], peer, _GOODBYE_TAG)
            work: dist.Work = _torch.unrecorded(operation, [buffer], peer, tag)
            return work
        except RuntimeError as error:
            raise_if_interruption(error)
            raise self._monitor.lost(peer) from None

    def _await_delivery(self, peer: int, seconds: float) -> None:
        timeout = timedelta(seconds=seconds)
        with ignoring(RuntimeError):  # the peer has gone first, or the time is up
            for work in [work for frames in self.sent_frames.get(peer, ()) for work in frames]:
                work.wait(timeout)
            self.group.recv([host_bytes(1)], peer, _GOODBYE_TAG).wait(timeout)


@dataclasses.dataclass
class _PeerTraffic:
    """The sends and receives that one transport has in flight with one peer."""

    inbox: bytearray
    arrival: dist.Work | None  # posted ahead, so that a frame crosses in one trip. None once the peer has left.
    sent_frames: deque[dist.Work]
    expected: deque[tuple[dist.Work, Tensor, Tensor | None]] = dataclasses.field(default_factory=deque)
    staged: int = 0  # how many of those arrive in a buffer from the pool, which is the third item
    arrived: int = 0  # how many of those have been waited for
    lent: Tensor | None = None  # the pool's buffer that is being read


class GlooTransport:
    """A `Transport` over gloo. Each channel has tags of its own, so that several can share a pair of ranks."""

    def __init__(self, shared: SharedGlooGroup, channel: int, deadline: Deadline, pool: BufferPool) -> None:
        self.moved = 0
        self._shared = shared
        self._deadline = deadline
        self._pool = pool
        self._frame_tag, self._rest_tag, self._chunk_tag = range(3 * channel + 1, 3 * channel + 4)
        self._peers: dict[int, _PeerTraffic] = {}
        self._puts: deque[Works] = deque()
        self._waits: dict[int, float] = {}
        self._thread = JobThread("gloo")

    def take_waits(self) -> dict[int, float]:
        return {peer: self._waits.pop(peer, 0.0) for peer in list(self._waits)}

    def send(self, peer: int, frame: bytes) -> None:
        sent = self._peer(peer).sent_frames
        data = view_bytes(bytearray(_HEADER.pack(len(frame), ~len(frame), checksum(frame))) + frame)
        first = _HEADER.size + SIZES.frame
        if len(frame) <= SIZES.frame:
            sent.append(self._shared.isend(data, peer, self._frame_tag))
        else:
            sent.append(self._shared.isend(data[:first], peer, self._frame_tag))
            sent.append(self._shared.isend(data[first:], peer, self._rest_tag))
        self.moved += len(frame)

    def recv(self, peer: int) -> bytes:
        self._wait([self._arrival(peer)], is_counted=True)
        return self._read(peer)

    def exchange(self, frames: Mapping[int, bytes]) -> dict[int, bytes]:
        for peer, frame in frames.items():
            self.send(peer, frame)
        self._wait([self._arrival(peer) for peer in frames], is_counted=True)
        return {peer: self._read(peer) for peer in frames}

    def put(self, peers: Sequence[int], chunk: Chunk) -> None:
        buffer = _in_place(chunk)
        is_staged = buffer is None
        if buffer is None:
            buffer = host_bytes(chunk.nbytes)
            chunk.pack(buffer)
        self._puts.append([(peer, self._shared.isend(buffer, peer, self._chunk_tag)) for peer in peers])
        self.flush(_STAGED_IN_FLIGHT if is_staged else _IN_FLIGHT)
        self.moved += chunk.nbytes * len(peers)

    def expect(self, peer: int, chunk: Chunk | int) -> None:
        buffer = None if isinstance(chunk, int) else _in_place(chunk)
        state = self._peer(peer)
        pooled = None
        if buffer is None:
            nbytes = chunk if isinstance(chunk, int) else chunk.nbytes
            pooled = self._pool.take(nbytes)
            buffer = pooled if pooled.nbytes == nbytes else pooled[:nbytes]
            state.staged += 1
        state.expected.append((self._shared.irecv(buffer, peer, self._chunk_tag), buffer, pooled))

    def has_room(self, peer: int) -> bool:
        state = self._peer(peer)
        return len(state.expected) < _IN_FLIGHT and state.staged < _STAGED_IN_FLIGHT

    def await_next(self, counts: Mapping[int, int]) -> None:
        works = []
        for peer, count in counts.items():
            state = self._peer(peer)
            works += [(peer, work) for work, _, _ in itertools.islice(state.expected, state.arrived, count)]
            state.arrived = max(state.arrived, min(count, len(state.expected)))
        if works:
            self._wait(works)

    def take(self, peer: int, chunk: Chunk) -> None:
        buffer = self.borrow(peer, chunk.nbytes)
        if self._peers[peer].lent is not None:
            chunk.unpack(buffer)
            self.release(peer)

    def borrow(self, peer: int, nbytes: int) -> Tensor:
        state = self._peers[peer]
        if not state.arrived:
            self.await_next({peer: 1})
        _, buffer, state.lent = state.expected.popleft()
        state.staged -= state.lent is not None
        state.arrived -= 1
        self.moved += nbytes
        self._deadline.since = None
        return buffer

    def release(self, peer: int) -> None:
        state = self._peers[peer]
        if state.lent is not None:
            self._pool.give_back(state.lent)
            state.lent = None

    def flush(self, keep: int = 0) -> None:
        if old := list(itertools.islice(self._puts, max(len(self._puts) - keep, 0))):
            self._wait([send for sends in old for send in sends])
            for _ in old:
                self._puts.popleft()
            self._deadline.since = None

    def close(self) -> None:
        self._thread.close(_EXIT_SECONDS)
        self._peers.clear()
        self._puts.clear()
        del self._pool, self._shared  # the group's sockets and threads end with its last user

    def _peer(self, peer: int) -> _PeerTraffic:
        if peer not in self._peers:
            inbox = bytearray(_HEADER.size + SIZES.frame)
            arrival = self._shared.irecv(view_bytes(inbox), peer, self._frame_tag)
            self._peers[peer] = _PeerTraffic(inbox, arrival, deque(maxlen=_KEPT_FRAMES))
            self._shared.sent_frames.setdefault(peer, []).append(self._peers[peer].sent_frames)
        return self._peers[peer]

    def _arrival(self, peer: int) -> tuple[int, dist.Work]:
        if (arrival := self._peer(peer).arrival) is None:
            raise self._deadline.monitor.lost(peer)
        return peer, arrival

    def _read(self, peer: int) -> bytes:
        """The frame that has arrived."""
        state = self._peers[peer]
        length, complement, expected = _HEADER.unpack_from(state.inbox)
        if length != ~complement:
            raise self._deadline.monitor.damaged(peer, "a frame's length is wrong")
        frame = bytes(state.inbox[_HEADER.size : _HEADER.size + length])
        if length > len(frame):
            rest = host_bytes(length - len(frame))
            self._wait([(peer, self._shared.irecv(rest, peer, self._rest_tag))])
            frame += rest.numpy().data
        if checksum(frame) != expected:
            raise self._deadline.monitor.damaged(peer, "a frame's checksum is wrong")
        try:
            state.arrival = _torch.unrecorded(self._shared.group.recv, [view_bytes(state.inbox)], peer, self._frame_tag)
        except RuntimeError as error:  # the peer has left: that is an error only if it is waited for again
            state.arrival = None
            raise_if_interruption(error)
        self.moved += length
        return frame

    def _wait(self, works: Works, is_counted: bool = False) -> None:
        """All in one job, since each hand-over between threads costs as much as a small message."""
        if self._thread.ident is None:
            with without_preempting():
                self._thread.start()
        succeeded: list[dist.Work] = []

        def wait_in_turn() -> None:
            with contextlib.suppress(RuntimeError):  # or its traceback would keep the connections open
                for peer, work in works:
                    began = perf_counter()
                    work.wait()
                    succeeded.append(work)
                    if is_counted:
                        self._waits[peer] = perf_counter() - began + self._waits.pop(peer, 0.0)

        job = self._thread.submit(wait_in_turn)
        done = 0
        while not job.wait():
            if len(succeeded) > done:
                done = len(succeeded)
                self._deadline.since = None
            if done < len(works):
                self._deadline.tick(works[done][0])
        if len(succeeded) < len(works):
            raise self._deadline.monitor.lost(works[len(succeeded)][0])


def _in_place(chunk: Chunk) -> Tensor | None:
    """The chunk's own memory, if gloo can use it. Its sends and receives pay no heed to dtypes or shapes."""
    tensor = chunk.pieces[0][0]
    if not (tensor.is_cpu and chunk.is_direct()):
        return None
    return tensor if chunk.nbytes == tensor.nbytes and not tensor.requires_grad else chunk.elements()
