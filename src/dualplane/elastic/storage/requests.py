"""One request to an object store: its time limit, its retries, and an error that cannot hold a secret."""

import asyncio
import concurrent.futures
import errno
import functools
import os
import random
import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dualplane.elastic.storage import guard
from dualplane.elastic.storage.thread import note_progress
from dualplane.errors import StateError
from dualplane.system.jobs import TICK, start_job
from dualplane.system.stopwatch import Stopwatch

T = TypeVar("T")

ATTEMPT_SECONDS = 10.0  # For an answer to a request with no body.
RETRY_SECONDS = 30.0  # After so long, a request that has had a second try gets no more.
_SLOWEST_RATE = 256 << 10  # In bytes a second: a body gets that much more time.
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 2.0

_PASSING_TYPES = re.compile("Connect|Timeout|HTTPClient|Payload|IncompleteRead|Parser|Streaming|Checksum")
_PASSING_CODES = ("RequestTimeout", "SlowDown", "InternalError", "OperationAborted", "BadDigest")
_CREDENTIAL_CODES = re.compile("Token|Credential|Authoriz")
_CHECK_CREDENTIALS = "Check the credentials in the environment or in fsspec's configuration, and their rights."


class StoreError(StateError):
    """The error for a store that refuses a request, or does not answer. It says nothing of what the store holds.

    It is no OSError, so that code which takes an unreadable file for a damaged or absent one lets it through.
    """

    is_denied = False


def send(subject: object, call: Callable[[], T], *, nbytes: int = 0, changes: bool = False, once: bool = False) -> T:
    """The result of a client's call. Raises FileNotFoundError or StoreError, with none of the client's text or frames.

    Args:
        subject: The URL that the call is about.
        call: It runs on a thread of its own, since clients have waits and retries that last for minutes.
        nbytes: The size of the request's or the reply's body.
        changes: Whether it changes what readers see, and so needs the writer's guard.
        once: Whether to try no second time.
    """
    stopwatch = Stopwatch()
    pause = _FIRST_PAUSE
    while True:
        if changes:
            guard.confirm()
        job = start_job(call)
        deadline = stopwatch.read() + time_limit(nbytes)
        while not job.wait() and stopwatch.read() < deadline:
            pass
        error = job.error if job.is_done else TimeoutError()
        if error is None:
            note_progress(subject)
            return job.result()
        is_last = once or (pause > _FIRST_PAUSE and stopwatch.read() > RETRY_SECONDS)
        if is_last or not _may_pass(error):
            raise _translate(subject, error) from None
        resume = stopwatch.read() + pause * random.SystemRandom().uniform(0.5, 1)
        while stopwatch.read() < resume:
            time.sleep(TICK)
        pause = min(2 * pause, _LONGEST_PAUSE)


def time_limit(nbytes: int) -> float:
    return ATTEMPT_SECONDS + nbytes / _SLOWEST_RATE


def _reply_of(error: BaseException) -> tuple[int, str]:
    """The HTTP status and the error code behind a client's exception, or 0 and nothing."""
    reply = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    if isinstance(reply, dict):
        code = str(reply.get("Error", {}).get("Code"))
        is_word = re.fullmatch(r"([A-Z]{1,4}[a-z]+){1,8}", code)
        return reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), code if is_word else ""
    statuses = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), 0), ""


def _may_pass(error: Exception) -> bool:
    status, code = _reply_of(error)
    if status:
        return status in (408, 429) or (status >= 500 and status != 501) or code in _PASSING_CODES
    return any(_PASSING_TYPES.search(kind.__name__) for kind in type(error).__mro__)


def _translate(subject: object, error: Exception) -> Exception:
    """A client's messages quote keys, signatures and signed URLs, so only the kind of failure is passed on."""
    status, code = _reply_of(error)
    kind = f"HTTP {status} {code}".strip() if status else type(error).__name__
    if code == "NoSuchBucket":
        return StoreError(f"the bucket of {subject} does not exist. Create it, or correct the URL or the endpoint.")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(subject))
    if isinstance(error, PermissionError) or status in (401, 403) or _CREDENTIAL_CODES.search(kind):
        denied = StoreError(f"access to {subject} is denied ({kind}). {_CHECK_CREDENTIALS}")
        denied.is_denied = True
        return denied
    if _may_pass(error):
        return StoreError(f"the store of {subject} keeps failing ({kind}). Check the endpoint and the network.")
    return StoreError(f"a request for {subject} has failed ({kind}). Check the URL and fsspec's configuration.")


class _LateExecutor(concurrent.futures.ThreadPoolExecutor):
    """An executor that still takes work while Python shuts down, when the last commit may need a name resolved."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except Exception as error:
                    future.set_exception(error)

        start_job(run)
        return future


@functools.cache
def event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """The loop of a process's clients. A forked child needs another, and the program's own reads may crowd fsspec's."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_LateExecutor())
    loop.set_exception_handler(lambda *_: None)  # It would log what an abandoned request has raised.
    threading.Thread(target=loop.run_forever, name="dualplane-storage", daemon=True).start()
    return loop
