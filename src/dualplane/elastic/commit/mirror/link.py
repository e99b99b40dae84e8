"""Copying a sealed slot to another host, byte for byte, over a gloo group of two ranks that nothing else uses."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from dualplane import _torch
from dualplane.elastic.commit.memory.slots import Slot
from dualplane.elastic.snapshot import Commit
from dualplane.errors import StateError
from dualplane.memory.chunks import host_bytes, view_bytes
from dualplane.system.jobs import Job, JobThread, without_preempting
from dualplane.world.groups import break_gloo

CHUNK_BYTES = 2 << 20
_IN_FLIGHT = 16  # Chunks: enough to keep gloo busy while this thread waits for the GIL.
_EXIT_SECONDS = 0.1  # gloo does not release a wait for a message that was cut halfway until its time is up.
_ANSWER_BYTES = 512
_SENDER = 0
_RECEIVER = 1


class MirrorLink:
    """One end of a one-way connection, and the thread that works it. A chunk that takes `timeout` fails its job.

    After a job has failed at either end, both ends must be closed.
    """

    def __init__(self, *, is_sender: bool, timeout: float) -> None:
        self._rank = _SENDER if is_sender else _RECEIVER
        self._timeout = timedelta(seconds=timeout)
        self._group: dist.ProcessGroup | None = None
        self._is_closed = False
        self._lock = threading.Lock()  # Once `close` has had it, the thread leaves all slots alone.
        self._thread = JobThread("mirror")
        with without_preempting():
            self._thread.start()

    def connect(self, store: dist.Store) -> Job[None]:
        return self._thread.submit(functools.partial(self._connect, store))

    def send(self, slot: Slot, commit: Commit, sealing: Job[bool] | None) -> Job[None]:
        """The slot must be left as it is until the job is done, or the link closed."""
        return self._thread.submit(functools.partial(self._send, slot, commit, sealing))

    def receive(self, slot: Slot, commit: Commit, ranks_here: int) -> Job[None]:
        """The slot is sealed once its last byte has come."""
        return self._thread.submit(functools.partial(self._receive, slot, commit, ranks_here))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            group = self._group
            self._group = None
        if group is not None:
            break_gloo(group)
        self._thread.close(_EXIT_SECONDS)

    def _connect(self, store: dist.Store) -> None:
        # A store serves one call at a time, and this rank's other links block in theirs.
        group = _torch.make_gloo_group(store.clone(), self._rank, 2, self._timeout.total_seconds())
        with self._lock:
            self._require_open()
            self._group = group

    def _send(self, slot: Slot, commit: Commit, sealing: Job[bool] | None) -> None:
        while sealing is not None and not sealing.wait():
            self._require_open()
        with self._lock:
            group = self._require_group()
            start, end, body = slot.export(commit)
        self._move(group.send, torch.tensor([start, end], device="cpu"))
        answer = bytearray(_ANSWER_BYTES)
        self._move(group.recv, view_bytes(answer))
        if refusal := answer.rstrip(b"\0"):
            raise StateError(f"the other host has no room: {refusal.decode(errors='ignore')}")
        self._move(group.send, *body.split(CHUNK_BYTES))
        self._move(group.recv, host_bytes(1))

    def _receive(self, slot: Slot, commit: Commit, ranks_here: int) -> None:
        group = self._require_group()
        bounds = torch.zeros(2, dtype=torch.int64, device="cpu")
        self._move(group.recv, bounds)
        start, end = bounds.tolist()
        try:
            with self._lock:
                self._require_open()
                body = slot.open_for_copy(end, ranks_here)
        except (OSError, StateError) as error:
            self._answer(group, str(error))
            raise
        self._answer(group, "")
        self._move(group.recv, *body.split(CHUNK_BYTES))
        with self._lock:
            self._require_open()
            slot.seal_copy(commit, start, end)
        self._move(group.send, host_bytes(1))

    def _answer(self, group: dist.ProcessGroup, refusal: str) -> None:
        self._move(group.send, view_bytes(bytearray(refusal.encode()[:_ANSWER_BYTES].ljust(_ANSWER_BYTES, b"\0"))))

    def _move(self, operation: Callable[..., dist.Work], *chunks: Tensor) -> None:
        works: deque[dist.Work] = deque()
        for chunk in chunks:
            works.append(_torch.unrecorded(operation, [chunk], 1 - self._rank, 0))
            if len(works) == _IN_FLIGHT:
                works.popleft().wait(self._timeout)
        while works:
            works.popleft().wait(self._timeout)

    def _require_open(self) -> None:
        if self._is_closed:
            raise StateError("the copy was cancelled")

    def _require_group(self) -> dist.ProcessGroup:
        if (group := self._group) is None:
            raise StateError("the copy was cancelled")
        return group
