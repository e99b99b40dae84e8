"""Where in the user's program a call comes from."""

import contextlib
import inspect
import os
import sys
import traceback

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__)
_STACK_DEPTH = 12


def call_site() -> str:
    """The innermost line of this thread that is outside dualplane and torch, as `train.py:88`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "a background thread"


def call_path() -> int:
    """A number that is equal for two calls that the user's program makes through the same lines."""
    lines: list[object] = []
    frame = inspect.currentframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES):
            lines += file, frame.f_lineno
        frame = frame.f_back
    return hash(tuple(lines))


def stack_of(thread: int) -> str:
    """The innermost lines of another thread, down to where it entered dualplane."""
    frame = sys._current_frames().get(thread)  # noqa: SLF001, RUF100 (Python has no public way)
    if frame is None:
        return "  (the thread that opened the context has ended)"
    frames = traceback.extract_stack(frame)
    while len(frames) > 1 and all(inner.filename.startswith(_PACKAGE) for inner in frames[-2:]):
        frames.pop()
    return "".join(traceback.format_list(frames[-_STACK_DEPTH:]))
