"""The worker: runs the user's function or script once, and tells the supervisor how that went."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

from dualplane.errors import PeerLostError, RemoteError, UsageError
from dualplane.launch.common import files, linux
from dualplane.launch.common.forking import read_generators
from dualplane.launch.common.messages import Exited, Raised, Returned, RunRequest, ScriptRequest
from dualplane.launch.common.pipes import BlockingPipe
from dualplane.launch.worker.import_watcher import ImportWatcher
from dualplane.launch.worker.preloading import Preloaded
from dualplane.launch.worker.program import UserCall, dumps
from dualplane.launch.worker.script import print_uncaught
from dualplane.system.agent_board import AgentBoard

if TYPE_CHECKING:
    from dualplane.context import CommContext


class JobFailed(BaseException):
    """The exception that unwinds a worker when the job has failed elsewhere. `except Exception` does not catch it."""


class _ResultError(UsageError):
    """The error of a function that has ended well, but whose result cannot be handed back."""


def work(call: UserCall, request: RunRequest, pipe: BlockingPipe) -> None:
    """Run the call, and report once it has unwound and its files are flushed: a restart may then kill this process.

    Only the first report counts, so a failure is sent before its context tells the peers.
    """
    from dualplane.context import CommContext

    _forward_logs(pipe)
    worker = os.getpid()

    def report(outcome: Returned | Exited | Raised) -> None:
        if os.getpid() == worker:  # A process that the function forked may come back through here.
            files.flush_output()
            files.flush_all()
            pipe.send(outcome)

    try:
        with _interruptible():
            ctx = CommContext(**call.context_options)
        with ctx:
            try:
                if request.is_restart:
                    _await_predecessors(ctx, request.predecessor)
                outcome = _call(call, ctx)
            except BaseException as error:
                report(_describe(error))
                raise
    except BaseException as error:
        report(_describe(error))
        sys.exit(1)
    else:
        report(outcome)
    finally:
        if os.getpid() == worker:
            # Exit only if no worker follows. The module's exit handlers may delete what it shares with the next one.
            with contextlib.suppress(KeyboardInterrupt):
                pipe.receive()


def work_on_script(
    request: ScriptRequest, preloaded: list[Preloaded], pipe: BlockingPipe, at_exit: contextlib.ExitStack
) -> None:
    """Run a script with the drop-in backend, and go on to exit as Python does.

    An exit code cannot tell a cause from its consequences, so a failure is also reported, after the exit handlers.
    """
    worker = os.getpid()

    def send(message: object) -> None:
        if os.getpid() == worker:
            with contextlib.suppress(OSError):  # The script may have closed every descriptor.
                pipe.send(message)

    os.environ.update(request.environment)
    for reseed in read_generators():
        reseed()
    request.script.enter()
    ImportWatcher(preloaded, request, send).start()
    try:
        with _interruptible():
            request.script.execute()
    except SystemExit as error:
        if code := error.code % 256 if isinstance(error.code, int) else int(error.code is not None):
            at_exit.callback(send, Exited(code))
        raise
    except BaseException as error:
        failure = error
    else:
        return
    if not (isinstance(failure, JobFailed | PeerLostError | RemoteError) and _is_resizing()):
        print_uncaught(failure)
    if isinstance(failure, KeyboardInterrupt):
        at_exit.callback(send, Exited(-signal.SIGINT))
        sys.exit(128 + signal.SIGINT)
    # The supervisor has none of the script's classes, and knows best why it has interrupted the script.
    at_exit.callback(
        send, Exited(0) if isinstance(failure, JobFailed) else Raised.capture(failure)._replace(pickled=b"")
    )
    at_exit.callback(logging.shutdown)
    sys.exit(1)


def _is_resizing() -> bool:
    board = AgentBoard.find()
    return board is not None and board.is_resizing()


def _await_predecessors(ctx: CommContext, predecessor: int | None) -> None:
    """Wait until the last workers' memory, locks and ports are free. The context was opened meanwhile, to save time."""
    with _interruptible():
        if predecessor is not None:
            linux.await_reaping(predecessor)
        ctx.barrier(timeout=2 * linux.KILL_SECONDS)


def _describe(error: BaseException) -> Exited | Raised:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return Exited(error.code % 256 or 1)
    return Raised.capture(error, fatal=isinstance(error, KeyboardInterrupt | _ResultError))


def _call(call: UserCall, ctx: object) -> Returned | Exited:
    try:
        with _interruptible():
            result = call.fn(ctx, *call.args)
    except SystemExit as error:
        if error.code in (0, None):
            return Exited(0)
        raise
    try:
        return Returned(dumps(result))
    except Exception as error:
        raise _ResultError(
            f"the result of {call.fn!r} must be picklable for run_elastic to return it: {error}"
        ) from error


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Let `UNWIND_SIGNAL` raise `JobFailed` in the block, so that a healthy worker runs its `finally` blocks."""
    signal.signal(linux.UNWIND_SIGNAL, _interrupt)  # The supervisor repeats it until the block has ended.
    try:
        yield
    finally:
        stop_unwinding()


def stop_unwinding() -> None:
    """Let `UNWIND_SIGNAL` interrupt nothing. A kill follows it, so files are still flushed."""
    signal.signal(linux.UNWIND_SIGNAL, lambda *_: files.flush_now_and_then())


def _interrupt(number: int, frame: FrameType | None) -> None:
    signal.signal(linux.UNWINDING_MARK, lambda *_: None)
    # In a `__del__`, Python would print the exception and drop it.
    is_in_finalizer = any(caller.f_code.co_name == "__del__" for caller, _ in traceback.walk_stack(frame))
    if sys.exc_info()[1] is None and not is_in_finalizer:
        raise JobFailed("another rank has failed")
    # The function is cleaning up already, as after a PeerLostError, and may not finish before it is killed.
    files.flush_now_and_then()


class _LogForwarder(logging.handlers.QueueHandler):
    """A log handler that sends its records to the supervisor."""

    def __init__(self, pipe: BlockingPipe) -> None:
        logging.Handler.__init__(self)
        self._pipe = pipe

    def enqueue(self, record: logging.LogRecord) -> None:
        plain = {name: value for name, value in vars(record).items() if isinstance(value, str | int | float | None)}
        with contextlib.suppress(OSError):  # The supervisor has been killed, and this process is next.
            self._pipe.send(logging.makeLogRecord(plain))


def _forward_logs(pipe: BlockingPipe) -> None:
    """Pass the records that find no handler here to the supervisor's handlers, which the main block may have set up."""
    stock = logging.lastResort

    def forget_pipe() -> None:
        logging.lastResort = stock
        pipe.socket.close()

    logging.lastResort = _LogForwarder(pipe)
    os.register_at_fork(after_in_child=forget_pipe)
