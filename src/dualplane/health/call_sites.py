"""Where in the user's program a call comes from."""

import functools
import inspect
import os
import re
import sys
import threading
import traceback
from types import FrameType

import torch

from dualplane import _torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RUNNER = f"{_PACKAGE}launch/worker/script.py"  # It calls a script, whose stack so begins there.
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYTHON = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_COMPILED = re.compile(r"<eval_with_key>|.*/c[a-z0-9]{51}\.py$")  # what FX and Inductor write
_STACK_DEPTH = 12


def call_site() -> str:
    """The `site_of` this thread. For a thread of autograd's, it is that of the main thread's `backward()`."""
    site = site_of(inspect.currentframe())
    if not site and _torch.backward_id() >= 0:
        site = site_of_thread(threading.main_thread().ident)
    return site or "a background thread"


def site_of(frame: FrameType | None) -> str:
    """The user's innermost line, as `train.py:88`, with that of any framework between it and torch. It may be empty."""
    through = ""
    while frame is not None and frame.f_code.co_filename != _RUNNER:
        name, is_own = _describe(frame.f_code.co_filename)
        if is_own:
            return f"{name}:{frame.f_lineno}{through and f', through {through}'}"
        if name and not through:
            through = f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return through


def site_of_thread(thread: int | None) -> str:
    return site_of(_frame_of(thread))


def is_in_a_call(thread: int | None) -> bool:
    """Whether another thread is inside dualplane, and not in code of the program's that dualplane has called."""
    frame = _frame_of(thread)
    while frame is not None and not _describe(frame.f_code.co_filename)[0]:
        if frame.f_code.co_filename.startswith(_PACKAGE):
            return True
        frame = frame.f_back
    return False


def call_path() -> int:
    """A number that is equal for two calls that the user's program makes through the same lines."""
    lines: list[object] = []
    frame = inspect.currentframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if _describe(file)[0]:
            lines += file, frame.f_lineno
        frame = frame.f_back
    return hash(tuple(lines))


def stack_of(thread: int) -> str:
    """The innermost lines of another thread, down to where it entered dualplane, and the user's own last one."""
    frame = _frame_of(thread)
    if frame is None:
        return "  (the thread that opened the context has ended)"
    frames = traceback.extract_stack(frame)
    while len(frames) > 1 and all(inner.filename.startswith(_PACKAGE) for inner in frames[-2:]):
        frames.pop()
    del frames[: max((n + 1 for n, each in enumerate(frames[:-1]) if each.filename == _RUNNER), default=0)]
    shown = frames[-_STACK_DEPTH:]
    own = [each for each in frames if _describe(each.filename)[1]]
    return "".join(traceback.format_list(shown if not own or own[-1] in shown else [own[-1], *shown]))


def _frame_of(thread: int | None) -> FrameType | None:
    return sys._current_frames().get(thread or 0)  # noqa: SLF001, RUF100 (Python has no public way)


@functools.cache
def _describe(file: str) -> tuple[str, bool]:
    """What messages call a file, and whether it is the user's own. Those of dualplane, torch and Python go unnamed."""
    installed = _INSTALLED.match(file)
    if file.startswith((_PACKAGE, _TORCH)) or file.endswith("/typing_extensions.py") or _COMPILED.match(file):
        return "", False
    if installed:
        return installed[1], False
    return ("", False) if file.startswith(_PYTHON) else (os.path.basename(file), True)
