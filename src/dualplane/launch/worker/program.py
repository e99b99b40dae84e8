"""What a worker of `run_elastic` runs: the call of a function, and the main module that it needs."""

from __future__ import annotations

import dataclasses
import importlib.util
import io
import logging
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from dualplane.errors import UsageError

_MAIN_ALIAS = "__mp_main__"  # multiprocessing's name for a main module that is imported again
_is_loaded_here = False


class UserCall(NamedTuple):
    """The call that `run_elastic` was asked to make."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    context_options: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Program:
    """A serialised `UserCall`, and what is needed to make sense of it."""

    call: bytes
    main_file: str | None
    main_module: str | None  # its name under `python -m`
    argv: list[str]
    log_levels: dict[str, int]

    @classmethod
    def capture(cls, call: UserCall) -> Program:
        if _is_loaded_here:
            raise UsageError(
                "run_elastic was called inside one of its own workers. Each worker imports the main module again, so "
                'put the call under `if __name__ == "__main__":`, and do not call it from `fn`.'
            )
        if not callable(call.fn):
            raise UsageError(f"run_elastic needs a function to call as fn(ctx, *args), but got {call.fn!r}.")
        main_file = _main_to_import(call.fn)
        main_module = getattr(sys.modules["__main__"].__spec__, "name", None)
        try:
            serialised = dumps(call)
        except Exception as error:
            raise UsageError(
                f"run_elastic cannot send {call.fn!r} and its arguments to a worker: {error}. `fn` must be defined at "
                "the top level of a module, and `args` must be picklable."
            ) from error
        levels = {name: logging.getLogger(name).level for name in ("", "dualplane")}
        return cls(serialised, main_file, main_module, sys.argv, levels)

    def load(self) -> UserCall:
        """Import the user's code into this process."""
        global _is_loaded_here
        _is_loaded_here = True
        sys.argv = self.argv
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        if self.main_file is not None:
            _import_main(self.main_file, self.main_module)
        call: UserCall = loads(self.call)
        return call


def dumps(value: object) -> bytes:
    """Pickle a value by way of torch, since plain pickle cannot rebuild tensors of every dtype."""
    import torch

    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_protocol=4)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    """Undo `dumps`. Such data only ever passes between a supervisor and its own processes."""
    import torch

    return torch.load(io.BytesIO(data), weights_only=False)


def find_main_file() -> str | None:
    """The main module's file. There is none in a notebook, at a prompt or with `python -c`."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    return os.path.abspath(file) if file is not None and os.path.isfile(file) else None


def _main_to_import(fn: object) -> str | None:
    """The main module's file, if workers should import it."""
    file = find_main_file()
    fn = getattr(fn, "func", fn)  # the one inside a `functools.partial`
    is_needed = getattr(fn, "__module__", None) == "__main__"
    if file is None and is_needed:
        raise UsageError(
            "run_elastic's workers cannot import a function that was defined in a notebook, at a prompt or with "
            "`python -c`. Move it to a file."
        )
    if file is not None and not is_needed and os.path.basename(file) == "__main__.py":
        return None  # By custom, a package's __main__ has no guard.
    return file


def _import_main(file: str, name: str | None) -> None:
    """`multiprocessing.spawn.prepare` would skip a package's __main__.py, and leave `__main__` a mere copy."""
    main = types.ModuleType(_MAIN_ALIAS)
    main.__file__ = file
    if name is not None:
        main.__spec__ = importlib.util.spec_from_file_location(name, file)
        main.__package__ = name.rpartition(".")[0]
    sys.modules["__main__"] = sys.modules[_MAIN_ALIAS] = main
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))
