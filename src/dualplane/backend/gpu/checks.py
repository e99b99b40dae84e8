"""Comparing the ranks' collectives after NCCL has been given them.

A launch only leaves a record. In a round, the ranks shake hands on their oldest records, and bring the signatures of
all that they have. They drop as many as all have alike, so a difference is at the front in the next round, where it is
an ordinary conflict. A rank that never comes is named by the ordinary timeout.
"""

from __future__ import annotations

import functools
import itertools
import operator
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dualplane.backend.calls import AllToAllCall
from dualplane.backend.gpu.launches import Plan
from dualplane.backend.work import CallQueue
from dualplane.collectives import mismatch
from dualplane.collectives.communicator import Communicator
from dualplane.collectives.handshake import CONFLICT
from dualplane.health.call_sites import call_site

_WORD = 8  # bytes of a signature, and of a balance
_MOST_IN_A_ROUND = 1024


class LaunchRecord(NamedTuple):
    """A collective that is yet to be checked."""

    plan: Plan
    site: str
    timeout: float
    sizes: AllToAllCall | None  # of an all-to-all, without its tensors


class Checks:
    """A group's unchecked launches. They keep their places among its calls on the control plane."""

    def __init__(self, comm: Communicator, queue: CallQueue) -> None:
        self.launched = 0
        self.checked = 0
        self.is_in_background = False  # a round runs that the program is not blocked in
        self._records: deque[LaunchRecord] = deque()
        self._comm = comm
        self._queue = queue

    def add(self, plan: Plan, call: object, timeout: float) -> None:
        sizes = None
        if isinstance(call, AllToAllCall):
            sizes = AllToAllCall([], [])
            sizes.sent = call.sent
            sizes.received = call.received
        self._records.append(LaunchRecord(plan, call_site(), timeout, sizes))
        self.launched += 1

    def ahead_of(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """The step of a call that is being made, behind the check of all that has been launched until now."""
        if (mark := self.launched) == self.checked:
            return step

        def check_and_step(*args: Any) -> Any:
            while self.checked < mark:
                self._make_round(mark)
            return step(*args)

        return check_and_step

    def make_progress(self) -> None:
        """Make one round, or more if they are full. A call that is running or queued makes them itself."""
        mark = self.launched  # first: a call that is queued later comes after these

        def make_rounds() -> None:
            self.is_in_background = True
            try:
                while self.checked < mark and self._make_round(mark) == _MOST_IN_A_ROUND:
                    pass
            finally:
                self.is_in_background = False

        if self.checked < mark:
            self._queue.run_if_idle(make_rounds)

    def _make_round(self, mark: int) -> int:
        """Returns how many records have passed."""
        executor = self._comm.executor
        records = list(itertools.islice(self._records.copy(), min(mark - self.checked, _MOST_IN_A_ROUND)))
        first = records[0]
        outer = executor.queued_at
        executor.queued_at = first.site
        try:
            count: int = executor.run(first.plan.text, "", first.timeout, self._compare, (records,))
        finally:
            executor.queued_at = outer
        for _ in range(count):
            self._records.popleft()
        self.checked += count
        return count

    def _compare(self, records: list[LaunchRecord]) -> int:
        comm = self._comm
        first = records[0]
        words = [record.plan.signature for record in records]
        for record in records:
            balance = 0 if record.sizes is None else record.sizes.balance(comm.rank)
            words.append(balance.to_bytes(_WORD, "little", signed=True))
        flags, shares = comm.handshakes.reduce(first.plan.signature, 0, b"".join(words), _merge)
        if flags & CONFLICT:
            raise comm.explain(comm.compare(comm.executor.report(first.plan.text)._replace(stage=mismatch.LAUNCHED)))
        _, balances = _halves(_merge(shares))
        count = (len(balances) - len(balances.lstrip(b"\0"))) // _WORD
        if first.sizes is not None and not count:
            raise comm.fail_launches(first.sizes.explain_sizes(comm, first.plan.text))
        return count


def _merge(shares: Sequence[bytes]) -> bytes:
    """The signatures that all shares begin with, and the xor of their balances."""
    signatures, balances = zip(*map(_halves, shares), strict=True)
    length = len(os.path.commonprefix(signatures)) // _WORD * _WORD  # noqa: RUF071 (they are no paths)
    balance = functools.reduce(operator.xor, (int.from_bytes(each[:length], "little") for each in balances))
    return bytes(signatures[0][:length]) + balance.to_bytes(length, "little")


def _halves(share: bytes) -> tuple[bytes, bytes]:
    return bytes(share[: len(share) // 2]), bytes(share[len(share) // 2 :])
