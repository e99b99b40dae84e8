"""The plane between hosts: gloo's sends and receives.

A wait inside gloo cannot be interrupted, and ends the connection if it times out. So a helper thread does the
waiting, while the caller waits for the helper and keeps the time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import queue
import struct
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial

import torch.distributed as dist
from torch import Tensor
from xxhash import xxh3_64_intdigest as checksum

from dualplane.config import LONGEST_TIMEOUT, SIZES
from dualplane.errors import ignoring, raise_if_interruption
from dualplane.health.deadline import Deadline
from dualplane.health.monitor import Monitor
from dualplane.memory.buffer_pool import BufferPool
from dualplane.memory.chunks import Chunk, host_bytes, view_bytes
from dualplane.system.jobs import TICK
from dualplane.system.stopwatch import Stopwatch
from dualplane.system.threads import is_over, set_going, without_preempting
from dualplane.world.groups import break_gloo

_HEADER = struct.Struct("<QqQ")  # a frame's length, the length's complement, and its checksum
_FAREWELL_TAG = 0
_EXIT_SECONDS = 0.25  # gloo never releases a wait for a message that was cut halfway, so that thread is left asleep
_KEPT_FRAMES = 8  # frames are answered, so one that is this far back has been delivered
_IN_FLIGHT = 512  # chunks: enough to keep gloo busy while Python waits for a core
_STAGED_IN_FLIGHT = 9  # those of them that are copies, and so cost memory
_log = logging.getLogger("dualplane")

Works = Sequence[tuple[int, dist.Work]]  # each with its peer


class Connections:
    """A gloo group, shared by the planes of all lanes, and its orderly end.

    gloo resets a socket when it closes, which drops what is still on the way. So each rank offers its peers one
    byte, which gloo hands over unasked by Python. Once a leaver has fetched it, the peer has read all before it.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.written: set[int] = set()  # the peers that were sent anything
        self._farewells: dict[int, dist.Work] = {}
        self._lock = threading.Lock()

    def open(self, peer: int) -> None:
        if peer in self._farewells:
            return
        with self._lock:
            if peer not in self._farewells:
                self._farewells[peer] = self.group.send([host_bytes(1)], peer, _FAREWELL_TAG)

    def close(self, unfinished: Mapping[int, Sequence[dist.Work]], monitor: Monitor, timeout: float) -> None:
        """Stay until the peers have all that was written to them, or have no more use for it."""
        stopwatch = Stopwatch()
        threads = []
        try:
            for peer in sorted(self.written.difference(list(monitor.left))):
                leave = partial(self._take_leave, peer, unfinished.get(peer, ()))
                # Where no thread can be started, only gloo can keep the time, though its clock never stands still.
                threads.append(set_going(partial(leave, LONGEST_TIMEOUT), instead=partial(leave, timeout)))
                while stopwatch.read() <= timeout:
                    if is_over(threads[-1], TICK / 10) or peer in monitor.left or monitor.is_past_hope():
                        break
                else:
                    _log.warning("rank %d leaves, though rank %d has not read its last message", monitor.rank, peer)
                    break
        finally:
            self.cut()
            for thread in threads:
                is_over(thread, _EXIT_SECONDS)

    def cut(self) -> None:
        break_gloo(self.group)

    def _take_leave(self, peer: int, unfinished: Sequence[dist.Work], seconds: float) -> None:
        patience = timedelta(seconds=seconds)
        with ignoring(RuntimeError):  # the peer has gone first, or the time is up
            for work in unfinished:
                work.wait(patience)
            self.group.recv([host_bytes(1)], peer, _FAREWELL_TAG).wait(patience)


@dataclasses.dataclass
class _Peer:
    inbox: bytearray
    arrival: dist.Work  # always posted, so that a frame crosses in one trip
    frames: deque[dist.Work] = dataclasses.field(default_factory=deque)
    expected: deque[tuple[dist.Work, Tensor, Tensor | None]] = dataclasses.field(default_factory=deque)
    staged: int = 0  # how many of those arrive in a spare buffer, which is the third item
    arrived: int = 0  # how many of those have been waited for
    lent: Tensor | None = None  # the spare buffer that is being read


class GlooTransport:
    """`lane` keeps apart the traffic of planes that share a pair of ranks."""

    def __init__(self, connections: Connections, lane: int, watch: Deadline, spares: BufferPool) -> None:
        self.moved, self._spares = 0, spares
        self._connections, self._group, self._watch = connections, connections.group, watch
        self._frame_tag, self._rest_tag, self._chunk_tag = range(3 * lane + 1, 3 * lane + 4)
        self._peers: dict[int, _Peer] = {}
        self._puts: deque[Works] = deque()
        self._waiter: _Waiter | None = None

    def send(self, peer: int, frame: bytes) -> None:
        sent = self._peer(peer).frames
        data = view_bytes(bytearray(_HEADER.pack(len(frame), ~len(frame), checksum(frame))) + frame)
        first = _HEADER.size + SIZES.frame
        if len(frame) <= SIZES.frame:
            sent.append(self._start_send(data, peer, self._frame_tag))
        else:
            sent.append(self._start_send(data[:first], peer, self._frame_tag))
            sent.append(self._start_send(data[first:], peer, self._rest_tag))
        while len(sent) > _KEPT_FRAMES:
            sent.popleft()
        self.moved += len(frame)

    def recv(self, peer: int) -> bytes:
        state = self._peer(peer)
        self._wait([(peer, state.arrival)])
        length, complement, expected = _HEADER.unpack_from(state.inbox)
        if length != ~complement:
            raise self._watch.monitor.damaged(peer, "a frame's length is wrong")
        frame = bytes(state.inbox[_HEADER.size : _HEADER.size + length])
        if length > len(frame):
            rest = host_bytes(length - len(frame))
            self._wait([(peer, self._start_recv(rest, peer, self._rest_tag))])
            frame += rest.numpy().data
        if checksum(frame) != expected:
            raise self._watch.monitor.damaged(peer, "a frame's checksum is wrong")
        try:
            state.arrival = self._group.recv([view_bytes(state.inbox)], peer, self._frame_tag)
        except RuntimeError as error:  # the peer has left: that is an error only if it is waited for again
            state.arrival = _Failed()  # type: ignore[assignment]
            raise_if_interruption(error)
        self.moved += length
        return frame

    def put(self, peers: Sequence[int], chunk: Chunk) -> None:
        buffer = _in_place(chunk)
        staged = buffer is None
        if buffer is None:
            chunk.pack(buffer := host_bytes(chunk.nbytes))
        self._puts.append([(peer, self._start_send(buffer, peer, self._chunk_tag)) for peer in peers])
        self.flush(_STAGED_IN_FLIGHT if staged else _IN_FLIGHT)
        self.moved += chunk.nbytes * len(peers)

    def expect(self, peer: int, chunk: Chunk | int) -> None:
        buffer = None if isinstance(chunk, int) else _in_place(chunk)
        state, spare = self._peer(peer), None
        if buffer is None:
            nbytes = chunk if isinstance(chunk, int) else chunk.nbytes
            spare = self._spares.take(nbytes)
            buffer = spare if spare.nbytes == nbytes else spare[:nbytes]
            state.staged += 1
        state.expected.append((self._start_recv(buffer, peer, self._chunk_tag), buffer, spare))

    def has_room(self, peer: int) -> bool:
        state = self._peer(peer)
        return len(state.expected) < _IN_FLIGHT and state.staged < _STAGED_IN_FLIGHT

    def await_next(self, peers: Sequence[int], count: int) -> None:
        works = []
        for peer in peers:
            state = self._peers[peer]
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
            self.await_next([peer], 1)
        _, buffer, state.lent = state.expected.popleft()
        state.staged -= state.lent is not None
        state.arrived -= 1
        self.moved += nbytes
        self._watch.since = None
        return buffer

    def release(self, peer: int) -> None:
        state = self._peers[peer]
        if state.lent is not None:
            self._spares.give_back(state.lent)
            state.lent = None

    def flush(self, keep: int = 0) -> None:
        if old := list(itertools.islice(self._puts, max(len(self._puts) - keep, 0))):
            self._wait([send for sends in old for send in sends])
            for _ in old:
                self._puts.popleft()
            self._watch.since = None

    def unfinished(self) -> dict[int, Sequence[dist.Work]]:
        """The latest frames, which may still be on their way."""
        return {peer: state.frames for peer, state in self._peers.items()}

    def close(self) -> None:
        if self._waiter:
            self._waiter.stop()
        self._peers.clear()
        self._puts.clear()
        del self._spares, self._connections, self._group  # the group's sockets and threads end with its last user

    def _peer(self, peer: int) -> _Peer:
        if peer not in self._peers:
            inbox = bytearray(_HEADER.size + SIZES.frame)
            self._peers[peer] = _Peer(inbox, self._start_recv(view_bytes(inbox), peer, self._frame_tag))
        return self._peers[peer]

    def _start_send(self, buffer: Tensor, peer: int, tag: int) -> dist.Work:
        try:
            self._connections.open(peer)
            self._connections.written.add(peer)
            return self._group.send([buffer], peer, tag)
        except RuntimeError as error:
            raise_if_interruption(error)
            raise self._watch.monitor.lost(peer) from None

    def _start_recv(self, buffer: Tensor, peer: int, tag: int) -> dist.Work:
        try:
            self._connections.open(peer)
            return self._group.recv([buffer], peer, tag)
        except RuntimeError as error:
            raise_if_interruption(error)
            raise self._watch.monitor.lost(peer) from None

    def _wait(self, works: Works) -> None:
        """All in one job, since each hand-over between threads costs as much as a small message."""
        waiter = self._waiter = self._waiter or _Waiter()
        waiter.done = done = 0
        waiter.jobs.put(works)
        while not waiter.finished.acquire(timeout=TICK):
            if waiter.done > done:
                done, self._watch.since = waiter.done, None
            if done < len(works):
                self._watch.tick(works[done][0])
        if waiter.done < len(works):
            raise self._watch.monitor.lost(works[waiter.done][0])


def _in_place(chunk: Chunk) -> Tensor | None:
    """The chunk's own memory, if gloo can use it. Its sends and receives pay no heed to dtypes or shapes."""
    tensor = chunk.pieces[0][0]
    if not (tensor.is_cpu and chunk.is_direct()):
        return None
    return tensor if chunk.nbytes == tensor.nbytes and not tensor.requires_grad else chunk.elements()


class _Failed:
    """Stands for a receive that could not be posted."""

    def wait(self) -> None:
        raise RuntimeError("the connection is closed")


class _Waiter:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Works | None] = queue.SimpleQueue()
        self.finished = threading.Lock()
        self.finished.acquire()
        self.done = 0  # how many of the latest job's works have succeeded
        self._thread = threading.Thread(target=self._run, name="dualplane-gloo", daemon=True)
        with without_preempting():
            self._thread.start()

    def _run(self) -> None:
        while (works := self.jobs.get()) is not None:
            with contextlib.suppress(RuntimeError):
                for _, work in works:
                    work.wait()
                    self.done += 1
            self.finished.release()

    def stop(self) -> None:
        self.jobs.put(None)
        self._thread.join(_EXIT_SECONDS)
