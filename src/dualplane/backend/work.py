"""The Work that a backend call returns, and the queue that keeps a group's calls in order."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from dualplane import _torch
from dualplane.backend.operands import flatten
from dualplane.collectives.executor import Executor
from dualplane.config import to_seconds
from dualplane.errors import CommTimeoutError, DualplaneError, UsageError, is_interruption
from dualplane.health import faults
from dualplane.health.call_sites import call_site
from dualplane.system.jobs import TICK
from dualplane.system.stopwatch import Stopwatch

_NAP_SECONDS = 0.001
_IN_A_HANDLER = (
    "a signal handler made a call while this rank was inside another on the same group. Ranks match calls by their "
    "order, so let the handler set a flag, and make the call in the training loop."
)
_REWORDED = {
    faults.CLOSED.text: "this process group has been destroyed. Make the call before destroy_process_group().",
    faults.FORKED.text: "this process group belongs to the process that this one was forked from. Make the call there.",
}
_napping: set[CallQueue] = set()  # those whose background thread has not seen their latest call
with_futures: set[QueuedWork] = set()  # those whose callbacks may yet make calls, on any group
_log = logging.getLogger("dualplane")


class FinishedWork(dist.Work):
    """The Work of a call that has succeeded. `results` are the tensors that it has written."""

    is_done = True
    error: BaseException | None = None
    source = -1  # of a receive

    def __init__(self, results: Sequence[Any]) -> None:
        super().__init__()
        self.results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        return _torch.finished_future(self.result())

    def result(self) -> list[torch.Tensor]:
        return flatten(self.results)

    def is_completed(self) -> bool:
        return self.is_done

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> Any:
        return self.error

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize


class QueuedWork(FinishedWork):
    """The Work of an async call.

    Args:
        name: What errors call it.
        results: The tensors that it writes.
        queue: The one whose calls lead to its end, if only one's can.
        step: What that queue runs for it. With none, somebody else calls `finish`.
        site: The user's line, by default this thread's.
    """

    patience: float | None = None  # the longest wait, if no call keeps the time

    def __init__(
        self,
        name: str,
        results: Sequence[Any],
        queue: CallQueue | None,
        step: Callable[[], Any] | None = None,
        site: str = "",
    ) -> None:
        super().__init__(results)
        self.name = name
        self.site = site or call_site()
        self.step = step
        self.is_done = False
        self.was_seen = False  # the program has asked how it ended
        self.queue = queue
        self.monitor = None if queue is None else queue.executor.deadline.monitor
        self._futures: list[torch.futures.Future[Any]] = []
        self._latch = threading.Lock()
        self._latch.acquire()

    def finish(self, error: BaseException | None = None) -> None:
        """Release the waiters, and run the futures' callbacks on this thread."""
        self.error = error
        self.is_done = True
        self._latch.release()
        self._complete_futures()

    @_torch.not_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        self.was_seen = True
        if not self.is_done:
            self.join(to_seconds(timeout) if timeout else self.patience)
        if self.error is not None:
            if self.monitor is not None:
                self.monitor.note_raising()
            raise self.error
        return True

    def join(self, seconds: float | None = None) -> None:
        """Block until it is done. With no limit, this thread takes over calls that the background has not begun."""
        waiters = [] if self.queue is None else self.queue.waiters
        waiters.append(self)
        try:
            if self.queue is not None and seconds is None:
                _wake_all(but=self.queue)
                self.queue.advance(self, blocking=False)
            if self.is_done:
                return
            _wake_all()
            stopwatch = Stopwatch()
            while not self.is_done:
                if self._latch.acquire(timeout=min(TICK, seconds or TICK)):
                    self._latch.release()
                elif seconds is not None and stopwatch.read() >= seconds:
                    raise self._unfinished(seconds)
        except BaseException as error:
            if self.queue is not None and is_interruption(error):  # or closing the group would wait for the call
                self.queue.executor.abandon(error)
            raise
        finally:
            waiters.remove(self)

    @_torch.not_compiled
    def get_future(self) -> torch.futures.Future[Any]:
        self.was_seen = True
        future = self.new_future()
        if _torch.backward_id() < 0:
            return future
        # DDP waits in C++, which no signal interrupts, and which sees only the errors of callbacks, as plain text.
        _torch.before_ddp_waits(lambda: self.synchronize())
        return torch.futures.Future.then(future, torch.futures.Future.value)

    def new_future(self) -> _WorkFuture:
        future = _WorkFuture(self)
        self._futures.append(future)
        with_futures.add(self)
        if self.is_done:
            self._complete_futures()
        return future

    def _complete_futures(self) -> None:
        error = self.error
        while self._futures:
            try:
                future = self._futures.pop(0)
            except IndexError:  # another thread is at it too
                break
            if error is None:
                future.set_result(self.result())
            else:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))
        with_futures.discard(self)

    def _unfinished(self, seconds: float) -> CommTimeoutError:
        deadline = None if self.queue is None else self.queue.executor.deadline
        peer = None if deadline is None else deadline.stalled_on()
        late = [] if deadline is None or peer is None else [deadline.monitor.numbers[peer]]
        who = f" for rank {late[0]}" if late else ""
        return CommTimeoutError(f"waited {seconds:g} s{who} in {self.name} at {self.site}. The call goes on.", late)


class _WorkFuture(torch.futures.Future[Any]):
    """The future of a QueuedWork, whose `wait` is the Work's, and so can be interrupted.

    A callback runs behind all calls that were made before it was added, as it does where the future is complete.
    """

    def __init__(self, work: QueuedWork) -> None:
        super().__init__()
        self._work = work

    def wait(self) -> Any:
        self._work.wait()
        return self._work.result()

    def then(self, callback: Callable[[Any], Any]) -> torch.futures.Future[Any]:
        last, trigger = self._find_trigger()
        return _CallbackFuture(last, torch.futures.Future.then(trigger, lambda _: callback(self)))

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        torch.futures.Future.add_done_callback(self._find_trigger()[1], lambda _: callback(self))

    def _find_trigger(self) -> tuple[QueuedWork, _WorkFuture]:
        last = None if self._work.queue is None else self._work.queue.last_collective()
        return (self._work, self) if last is None or last is self._work else (last, last.new_future())


class _CallbackFuture(_WorkFuture):
    """The future of a callback that runs once `work` is done. It ends as torch's own, `outcome`, does."""

    def __init__(self, work: QueuedWork, outcome: torch.futures.Future[Any]) -> None:
        super().__init__(work)
        outcome.add_done_callback(self._end_as)

    def wait(self) -> Any:
        self._work.join(self._work.patience)
        return torch.futures.Future.wait(self)

    def _end_as(self, outcome: torch.futures.Future[Any]) -> None:
        try:
            value = outcome.value()
        except RuntimeError as error:
            self.set_exception(error)
        else:
            self.set_result(value)


class JoinedWork(FinishedWork):
    """The Work of several calls that were coalesced."""

    def __init__(self, works: Sequence[Any]) -> None:
        super().__init__([work.result() for work in works])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout or timedelta()) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> torch.futures.Future[Any]:
        if any(tensor.is_cuda for tensor in self.result()):  # the future that `then` makes would order no stream
            self.wait()
            return super().get_future()
        every = torch.futures.collect_all([work.get_future() for work in self._works])
        return every.then(lambda _: self.wait() and self.result())


class CallQueue:
    """The calls that wait for one Executor. Any thread may add to it, and they run one at a time, oldest first.

    A background thread runs async calls, unless a thread that needs one gets to it first. Calls that a future's
    callback makes run at once, ahead of the queue. That is their place too on a rank where the future was already
    complete, so they keep one order on all ranks.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.pending: deque[QueuedWork] = deque()  # the first may be running
        self.waiters: list[QueuedWork] = []  # one for each thread that is blocked on this queue
        self._monitor = executor.deadline.monitor
        self._turn = threading.RLock()
        self._runner: int | None = None  # the thread that runs pending calls, or their callbacks
        self._failed: list[QueuedWork] = []
        self._has_news = False  # a call has come since the background thread last looked
        self._is_napping = False  # it is about to look again
        self._alarm: SimpleQueue[None] = SimpleQueue()

    def run(self, name: str, step: Callable[..., Any], *args: Any) -> None:
        """Make a blocking call, behind those that are pending."""
        if _napping:
            _wake_all(but=self)
        try:
            self._monitor.check()  # in a forked child, a thread that is gone may hold the turn
            with self._turn:
                if self.pending and self._runner is None:
                    self.advance(self.pending[-1])
                if self._failed:
                    self._log_unseen()
                step(*args)
        except BaseException as error:
            if is_interruption(error):  # perhaps while the background thread has the turn
                self.executor.abandon(error)
            else:
                locate(error, self._monitor.number, name, call_site())
            raise

    def run_if_idle(self, step: Callable[[], Any]) -> None:
        """Make a call that is not the program's, unless one of those is running or pending."""
        if self._turn.acquire(blocking=False):
            try:
                if not self.pending:
                    step()
            finally:
                self._turn.release()

    def submit(self, work: QueuedWork) -> QueuedWork:
        """Make an async call."""
        if self._runner == threading.get_ident() and self.executor.deadline.partner is None:
            self.pending.appendleft(work)
            self.advance(work)
        else:
            self.pending.append(work)
            self._has_news = True
            if self._is_napping:
                _napping.add(self)
            else:
                self.executor.thread.submit(self._tend)
        return work

    def advance(self, until: QueuedWork, blocking: bool = True) -> None:
        """Run pending calls on this thread until that one is done, or there are none."""
        if until.is_done or not self._turn.acquire(blocking):
            return
        outer = self._runner
        try:
            self._runner = threading.get_ident()
            while self.pending and not until.is_done and (step := self.pending[0].step):
                self._run_first(step)
        except BaseException as error:  # from a signal handler
            self.executor.abandon(error)
            raise
        finally:
            self._runner = outer
            self._turn.release()

    def last_collective(self) -> QueuedWork | None:
        """The one that a call of this thread's would now have to wait for."""
        is_in_line = self._runner != threading.get_ident() and self.executor.deadline.partner is None
        return next(reversed(self.pending.copy()), None) if is_in_line else None

    def wake(self) -> None:
        self._alarm.put(None)

    def is_at_rest(self) -> bool:
        """Whether no call is pending, but for one that the program is blocked in."""
        return not self.pending or (self.executor.running is not None and bool(self.waiters))

    def drain(self) -> None:
        if self._runner != threading.get_ident():
            for work in list(self.pending):
                work.join()
        self._log_unseen()

    def _tend(self) -> None:
        """Most async calls are waited for at once, and waking this thread for each would cost more than the call."""
        while self._has_news:
            self._has_news = False
            for work in list(self.pending):
                if work.step is not None:
                    self.advance(work)
            if not self._has_news:
                self._is_napping = True
                with contextlib.suppress(Empty):
                    self._alarm.get(timeout=_NAP_SECONDS)
                self._is_napping = False
                _napping.discard(self)

    def _run_first(self, step: Callable[[], Any]) -> None:
        work = self.pending[0]
        work.step = None  # a signal handler that waits must not run it again
        failure = None
        self.executor.queued_at = work.site
        try:
            step()
        except BaseException as error:
            failure = locate(error, self._monitor.number, work.name, work.site)
            self._failed = [each for each in (*self._failed, work) if not each.was_seen]  # each holds its tensors
            if is_interruption(error):
                raise
        finally:
            self.executor.queued_at = None
            self.pending.popleft()
            work.finish(failure)

    def _log_unseen(self) -> None:
        """A fault is raised by the next call too. Any other error would be lost with a Work that nobody waits for."""
        while self._failed:
            work = self._failed.pop(0)
            if not work.was_seen and self._monitor.fault in (None, faults.CLOSED):
                _log.error(
                    "the async %s at %s has failed, and was not waited for: %s", work.name, work.site, work.error
                )


def _wake_all(but: CallQueue | None = None) -> None:
    """This thread is about to block, perhaps on something that needs another queue's call."""
    for queue in _napping - {but}:
        _napping.discard(queue)
        queue.wake()


def locate(error: BaseException, rank: int, name: str, site: str) -> BaseException:
    """Put an error of dualplane's in torch.distributed's words, and make it name the user's line."""
    text = str(error)
    if isinstance(error, UsageError):
        error.args = (_IN_A_HANDLER if "signal handler" in text else _REWORDED.get(text, text),)
    elif isinstance(error, DualplaneError) and site not in text:
        error.args = (f"{text}\nRank {rank} was in {name} at {site}.",)
    return error
