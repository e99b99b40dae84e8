"""The subreaper: a bare interpreter that is the parent of all of a supervisor's other processes.

It reports their exits, and kills every one of them, with all that they started, when its pipe closes. So nothing
is orphaned, however the supervisor ends.
"""

import contextlib
import io
import os
import selectors
import signal
import sys
from collections.abc import Iterator

from dualplane.launch.common import files, linux
from dualplane.launch.common.forking import fork_for
from dualplane.launch.common.messages import StatusChange
from dualplane.launch.common.pipes import BlockingPipe


def main(descriptor: int, output_files: list[int]) -> None:
    """Fork and reap until the supervisor is gone. Forked copies come back here too, and go on to their own work."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A worker that is killed must not take its output with it.
    linux.adopt_orphans()
    files.inherit(output_files)
    subreaper = os.getpid()
    pipe = BlockingPipe(descriptor)
    with pipe.socket, _signals_as_input() as signals:
        copy = _serve_supervisor(pipe, signals)
        if copy is None:
            _kill_descendants()
            os._exit(0)

    from dualplane.launch.worker.fork_server import serve

    serve(copy, subreaper)


def _serve_supervisor(pipe: BlockingPipe, signals: int) -> int | None:
    """Returns None when the supervisor is gone. A forked copy gets the descriptor of its pipe."""
    # select() stops at descriptor 1023, and copies would share an epoll.
    with contextlib.suppress(ConnectionError), selectors.PollSelector() as selector:
        selector.register(pipe.socket, selectors.EVENT_READ)
        selector.register(signals, selectors.EVENT_READ)
        while True:
            if any(key.fd == signals for key, _ in selector.select()):
                os.read(signals, 4096)
                for change in _changes():
                    pipe.send(change)
                continue
            request, descriptors = pipe.receive()
            if request is None:
                break
            if fork_for(os.getpid(), descriptors[0]):
                return descriptors[0]
    return None


@contextlib.contextmanager
def _signals_as_input() -> Iterator[int]:
    """Turn SIGCHLD into a readable pipe, and outlive the signals that a scheduler sends to a whole job."""
    readable, writable = os.pipe2(os.O_NONBLOCK)
    numbers = (signal.SIGCHLD, *linux.ENDING_SIGNALS, *linux.LIMIT_SIGNALS, *linux.USER_SIGNALS)
    with linux.handling_signals(numbers, lambda *_: None):
        signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        yield readable
        signal.set_wakeup_fd(-1)
    os.close(readable)
    os.close(writable)


def _changes() -> Iterator[StatusChange]:
    with contextlib.suppress(ChildProcessError):
        while (change := StatusChange(*os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))).pid:
            yield change


def _kill_descendants() -> None:
    """Kill generation after generation: as each dies, the next is adopted."""
    while pids := linux.children():
        for pid in pids:
            with contextlib.suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)
