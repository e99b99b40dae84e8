"""`dualplane run`: torchrun, with the settings under which hosts can come and go."""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record

from dualplane import _torch
from dualplane.elastic.commit.saving import rescue
from dualplane.errors import UsageError
from dualplane.launch.agent.agent import JobOverError, resizing
from dualplane.launch.agent.rendezvous import BACKEND
from dualplane.launch.coordinator.causes import Cause
from dualplane.launch.worker.script import Script
from dualplane.system import lifetime

ENVIRONMENT = {
    # With a shared store, old and new agents disagree on where it is, and a join hangs or ends the job.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "DUALPLANE_HOST_TIMEOUT": "5",
}
RENDEZVOUS = {"keep_alive_interval": "1", "keep_alive_max_attempt": "5", "last_call_timeout": "3"}
_RESTARTS = 3
_RESTARTS_WHEN_RESIZING = 20


def main(words: Sequence[str]) -> int:
    settings = parse(words)
    script = settings.training_script
    _set_environment(settings)
    try:
        with _choosing_agent(settings):
            record(torchrun.run)(settings)
    except ChildFailedError as error:
        print(ChildFailedError(script, error.failures) if settings.drop_in else error, file=sys.stderr)
        return Cause.of_scripts(error.failures).exit_code or 1
    except JobOverError as error:
        print(f"dualplane run: {error}", file=sys.stderr)
        return error.exit_code
    except SignalException as error:
        return 128 + error.sigval
    finally:
        is_written = _release_commits()
    return 0 if is_written else 1


def parse(words: Sequence[str], parser: argparse.ArgumentParser | None = None) -> argparse.Namespace:
    """torchrun's settings, with our defaults wherever neither a flag nor a PET_ variable gives one."""
    parser = parser or _own_parser()
    parser.add_argument(
        "--drop-in",
        action="store_true",
        help="give an unchanged script dualplane's backend for its gloo and NCCL groups, and warm restarts",
    )
    open_choices = ("max_restarts", "rdzv_backend", "node_rank")
    parser.set_defaults(**{name: None for name in open_choices if f"PET_{name.upper()}" not in os.environ})
    settings: argparse.Namespace = parser.parse_args(words)
    resizes = _can_resize(settings.nnodes)
    if settings.max_restarts is None:
        settings.max_restarts = _RESTARTS_WHEN_RESIZING if resizes else _RESTARTS
    if settings.rdzv_backend is None:
        settings.rdzv_backend = (
            "c10d" if settings.rdzv_endpoint and (resizes or settings.node_rank is None) else "static"
        )
    if resizes and settings.rdzv_backend == "static" and not settings.standalone:
        raise UsageError(
            f"--nnodes={settings.nnodes} needs a place where hosts meet. Give every host the same "
            "--rdzv-endpoint=HOST:PORT, with a --rdzv-backend other than static."
        )
    settings.node_rank = settings.node_rank or 0
    if settings.rdzv_backend == "c10d":
        settings.rdzv_conf = ",".join(filter(None, [_join(RENDEZVOUS), settings.rdzv_conf]))  # The last value counts.
    return settings


def find_script(settings: argparse.Namespace) -> Script:
    """What the settings ask each rank to run."""
    target = settings.training_script
    argv = [target, *settings.training_script_args]
    if settings.no_python and settings.module:
        raise UsageError("give --no-python or --module, not both.")
    if settings.module:
        return Script("module", argv)
    if not (shutil.which(target) if settings.no_python else os.path.exists(target)):
        raise UsageError(f"there is no {'program' if settings.no_python else 'script'} {target!r}.")
    return Script("executable" if settings.no_python else "file", argv)


@contextlib.contextmanager
def _choosing_agent(settings: argparse.Namespace) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        read_restarts = stack.enter_context(_dropping_in(settings)) if settings.drop_in else lambda: 0
        if ":" in settings.nnodes and settings.rdzv_backend == "c10d" and not settings.standalone:
            settings.rdzv_backend = BACKEND
            stack.enter_context(resizing(read_restarts))
        elif settings.drop_in:
            stack.enter_context(_torch.counting_restarts(read_restarts))
        yield


@contextlib.contextmanager
def _dropping_in(settings: argparse.Namespace) -> Iterator[Callable[[], int]]:
    """Have torchrun start a supervisor in the script's place. Yields a reader of that one's count of restarts."""
    if settings.run_path:  # torchrun ignores these two then.
        settings.no_python = settings.module = settings.run_path = False
    if settings.no_python:
        raise UsageError(
            "--drop-in runs a Python script in a process of its own, so it cannot take --no-python. "
            "Give the script itself, or -m and a module."
        )
    script = find_script(settings)
    with tempfile.TemporaryDirectory(prefix="dualplane-run-") as folder:
        count = Path(folder, "restarts")
        settings.module = True
        settings.training_script = "dualplane.launch"
        settings.training_script_args = [str(count), script.kind, *script.argv]
        yield lambda: int(lifetime.read_link(count) or 0)


def _own_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = torchrun.get_args_parser()
    parser.prog = "dualplane run"
    parser.description = (
        f"torchrun, with other defaults: --max-restarts={_RESTARTS} ({_RESTARTS_WHEN_RESIZING} with --nnodes=MIN:MAX), "
        f"--rdzv-backend=c10d with --rdzv-endpoint, --rdzv-conf={_join(RENDEZVOUS)}, and {_join(ENVIRONMENT)}."
    )
    return parser


def _release_commits() -> bool:
    """This process is the agent, so no worker can come back for them. Returns whether all are on disk."""
    failures = rescue.release_own()
    for failure in failures:
        print(f"Memory is kept, since {failure}", file=sys.stderr)
    return not failures


def _set_environment(settings: argparse.Namespace) -> None:
    """A host timeout that is given in torchrun's terms holds too."""
    options = dict(option.strip().partition("=")[::2] for option in settings.rdzv_conf.split(","))
    with contextlib.suppress(KeyError, ValueError):
        seconds = int(options["keep_alive_interval"]) * int(options["keep_alive_max_attempt"])
        os.environ.setdefault("DUALPLANE_HOST_TIMEOUT", str(seconds))
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def _can_resize(nnodes: str) -> bool:
    try:
        least, most = torchrun.parse_min_max_nnodes(nnodes)
    except (RuntimeError, ValueError):
        raise UsageError(f"--nnodes must be a number or MIN:MAX, not {nnodes!r}.") from None
    if not 0 < least <= most:
        raise UsageError(f"--nnodes=MIN:MAX needs 1 <= MIN <= MAX, not {nnodes!r}.")
    return bool(least < most)


def _join(settings: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in settings.items())
