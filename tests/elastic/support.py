"""Jobs whose "hosts" are launch names, and whose memory stays between runs as it does between restarts."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import resource
import secrets
import shutil
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import dualplane as dp
from dualplane.elastic import snapshot
from dualplane.elastic.commit.memory import copier, host_memory
from dualplane.elastic.disk.directory import RUN_FILE
from dualplane.system import lifetime
from dualplane.testing._processes import run_ranks


class Cluster:
    """`run(fn, "aab")` runs ranks 0 and 1 on host a, and rank 2 on host b."""

    def __init__(self):
        self._prefix = f"{lifetime.launch_name(os.getpid())}-{secrets.token_hex(4)}"
        self._used = set()

    def launch(self, host):
        self._used.add(host)
        return f"{self._prefix}-{host}"

    def folder(self, host):
        return lifetime.folder_of(self.launch(host))

    def attempt(self, fn, hosts, *args, **options):
        """Each rank's outcome, deaths included."""
        return run_ranks(_enter, len(hosts), fn, [self.launch(host) for host in hosts], args, options)

    def run(self, fn, hosts, *args, **options):
        outcomes = self.attempt(fn, hosts, *args, **options)
        errors = [outcome.error for outcome in outcomes if outcome.error is not None]
        if errors:
            raise next((e for e in errors if not isinstance(e, dp.RemoteError | dp.PeerLostError)), errors[0])
        assert [outcome.exitcode for outcome in outcomes] == [0] * len(hosts)
        return [outcome.result for outcome in outcomes]

    def lose(self, hosts=None):
        for host in hosts or list(self._used):
            lose_memory(self.folder(host))


def lose_memory(launch_folder):
    """As when its host is lost: nothing is written first."""
    for folder in lifetime.state_folders(launch_folder):
        host_memory.free(folder)
    shutil.rmtree(launch_folder, ignore_errors=True)


def _enter(fn, launches, args, options):
    os.environ["DUALPLANE_LAUNCH"] = launches[int(os.environ["RANK"])]
    with dp.CommContext(**{"timeout": 60, **options}) as ctx:
        return fn(ctx, *args)


def memory_of(state):
    return state._runtime._committer.group.memory


def listing(path):
    """The checkpoints and drafts in a directory."""
    return sorted(name for name in os.listdir(path) if name != RUN_FILE and not name.startswith(".owner-"))


def names(*numbers):
    return [f"commit-{number:08d}" for number in numbers]


def run_alone(last, path, **settings):
    with dp.CommContext(device="cpu") as ctx:
        return count_to(ctx, last, path, settings)


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def share_small_tensors():
    """Make the ranks of a host share the copying of even a tiny state."""
    copier.BLOCK_BYTES = 512
    copier.SMALL_BYTES = 128


@contextlib.contextmanager
def logged():
    """The messages that dualplane logs in the block."""
    messages, logger = [], logging.getLogger("dualplane")
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def before_each_line(files, action):
    """Call `action` before this thread runs each line of these files."""
    for file in files:
        assert any(str(path).endswith(file) for path in Path(dp.__file__).parent.rglob("*.py")), f"{file} has moved"

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        if event == "line":
            action()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def net(seed=0, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 2))


def training(ctx, seed=0):
    model = net(seed).to(ctx.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def step(ctx, items):
    items["optimizer"].zero_grad()
    items["model"](torch.randn(6, 4, device=ctx.device)).square().mean().backward()
    items["optimizer"].step()
    items["scheduler"].step()


def states(items):
    return copy.deepcopy({name: item.state_dict() for name, item in items.items()})


def assert_same(found, expected, path="value"):
    """Equal in type and bit for bit."""
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, found.layout) == (expected.dtype, expected.shape, expected.layout), path
        assert snapshot.raw_bytes(found.to_dense()) == snapshot.raw_bytes(expected.to_dense()), path
        return
    assert type(found) is type(expected), path
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, (one, other) in enumerate(zip(found, expected, strict=True)):
            assert_same(one, other, f"{path}[{index}]")
    else:
        assert found == expected, path


def counter(ctx, directory=None, *, size=100, **settings):
    """A State whose contents say which commit they belong to."""
    items = {"n": 0, "a": torch.zeros(size), "b": torch.zeros(size), "own": dp.PerRank(None, on_resize="reset")}
    return dp.State(ctx, items, checkpoints=directory and dp.Checkpoints(directory, **settings))


def advance(ctx, state):
    state.n += 1
    state.a.fill_(state.n)
    state.b.fill_(-state.n)
    state.own = (ctx.rank, state.n)


def count_to(ctx, last, directory=None, settings=None):
    """Resume a counter, check that it is whole, and commit up to `last`. Returns where it resumed."""
    with logged() as messages:
        state = counter(ctx, directory, **(settings or {}))
        report = state.sync()
    assert state.n == report.commits == state.commits
    assert state.a.eq(state.n).all() and state.b.eq(-state.n).all()
    own = state.own
    assert own in (None, (ctx.rank, state.n))
    while state.n < last:
        advance(ctx, state)
        state.commit()
    return {"source": report.source, "commits": report.commits, "own": own, "log": messages}


def resumed(results):
    return [(result["source"], result["commits"]) for result in results]


def commit_to(ctx, path, last, **settings):
    state = counter(ctx, path, **settings)
    state.sync()
    while state.n < last:
        advance(ctx, state)
        state.commit()
    return state


def signalled(ctx, path, number):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    state = commit_to(ctx, path, 50)
    signal.raise_signal(number)  # To this thread, so that it has arrived by the next line.
    advance(ctx, state)
    state.commit()


def refusing(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


def synced(ctx, path, items, **options):
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(path))
    state.sync(**options)
    return state


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Copying:
    """Gives and takes copies, so its own code keeps no identity."""

    def __init__(self):
        self._log = []
        self.total = torch.zeros(1)

    def state_dict(self):
        return {"log": list(self._log), "total": self.total.clone()}

    def load_state_dict(self, state):
        self._log, self.total = list(state["log"]), state["total"].clone()
