"""Jobs that are killed and started again, in forks of a process that has imported the trainer's package.

As torchrun does, the launcher kills all ranks when one dies, and starts them again within the same launch.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import secrets
import signal
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from dualplane.elastic.commit.saving import rescue
from dualplane.system import lifetime
from tests.support.torchrun import free_port

FLAGS = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")  # For a real launcher.
RUN = (sys.executable, "-m", "dualplane", "run")

# What the trainers, and these tests' scripts, would import anew in each rank.
_IMPORTED_ON_THE_WAY = ("encodings.idna", "omegaconf", "peft", "s3fs", "torchdata.stateful_dataloader")

_start = None  # In a rank: its Start, and its job's folder.
_folder = None


class Start(NamedTuple):
    """One start of a job, and the point at which one of its ranks is killed."""

    world_size: int
    kill_at: str | None = None
    victim: int = -1
    options: dict = {}  # noqa: RUF012 - the script's, for this start alone
    hosts: str = ""  # A letter for each rank: those with the same one share their commit memory.


class Outcome(NamedTuple):
    results: list  # What each rank of the last start returned.
    notes: list  # What rank 0 has given to `note`, over all starts.
    errors: list  # The tracebacks of the last start.
    output: str


def begin(start, folder):
    global _start, _folder
    _start = start
    _folder = folder


def point(name):
    """A place in the script at which it may be killed."""
    if _start.kill_at == name and int(os.environ["RANK"]) == _start.victim % _start.world_size:
        (_folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def note(*entry):
    """Write to a log that outlives the process."""
    if os.environ["RANK"] == "0":
        with open(_folder / "notes", "a") as file:
            print(json.dumps(entry), file=file)


class Launcher:
    def __init__(self, *modules):
        spawn = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, spawn, _prepare, (modules,))

    def run(self, script, folder, starts, *, may_fail=False, **options):
        """Call `script(folder, **options)` on the ranks of each start in turn. Every kill must take place."""
        outcome = self._pool.submit(_run_job, script, Path(folder), starts, options).result()
        assert may_fail or not outcome.errors, outcome.errors[0]
        return outcome

    def close(self):
        for process in self._pool._processes.values():
            process.kill()
        self._pool.shutdown()


def logs_of(outcome):
    return [entry for entry in outcome.notes if entry[0] == "log"]


def repeated_steps(outcome):
    counts = Counter(entry[1] for entry in outcome.notes if entry[0] == "step")
    return sorted((counts - Counter(counts.keys())).elements())


def assert_same_bits(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)


def _prepare(modules):
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    torch.set_num_threads(1)
    for module in modules:
        importlib.import_module(module)
    for module in _IMPORTED_ON_THE_WAY:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    gc.collect()
    gc.freeze()  # Or each collection in a rank would go through all of those modules, and copy their pages.


def _run_job(script, folder, starts, options):
    folder.mkdir(parents=True, exist_ok=True)
    launch = f"{lifetime.launch_name(os.getpid())}-{secrets.token_hex(4)}"
    try:
        for start in starts:
            for stale in (*folder.glob("result-*"), *folder.glob("error-*"), *folder.glob("killed")):
                stale.unlink()
            _run_start(script, folder, start, launch, options | start.options)
            errors = [path.read_text() for path in sorted(folder.glob("error-*"))]
            if start.kill_at is not None and not (folder / "killed").exists():
                errors = errors or [f"the job never came to {start.kill_at!r}"]
            if errors and not (folder / "killed").exists():
                break
            errors = []
    finally:
        launches = [launch, *{f"{launch}-{host}" for start in starts for host in start.hosts}]
        _in_a_fork(lambda: list(map(rescue.release, launches)))  # It starts threads, which this process must not have.
    results = [torch.load(path, weights_only=False) for path in sorted(folder.glob("result-*"))]
    notes = folder / "notes"
    entries = list(map(json.loads, notes.read_text().splitlines())) if notes.exists() else []
    return Outcome(results, entries, errors, (folder / "output").read_text())


def _run_start(script, folder, start, launch, options):
    size = str(start.world_size)
    env = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"DUALPLANE_LAUNCH": launch, "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "DUALPLANE_TIMEOUT": "40"}
    forks = multiprocessing.get_context("fork")
    ranks = []
    for rank in map(str, range(start.world_size)):
        own = env | {"RANK": rank, "LOCAL_RANK": rank}
        if start.hosts:
            own["DUALPLANE_LAUNCH"] = f"{launch}-{start.hosts[int(rank)]}"
        ranks.append(forks.Process(target=_run_rank, args=(script, folder, start, own, options)))
        ranks[-1].start()
    for _ in range(90 * 100):
        codes = [process.exitcode for process in ranks]
        if None not in codes or -signal.SIGKILL in codes:
            break
        ranks[codes.index(None)].join(0.01)
    else:
        (folder / "error-hang").write_text(f"the job hangs. Its output:\n{(folder / 'output').read_text()}")
    for process in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _run_rank(script, folder, start, env, options):
    begin(start, folder)
    os.setpgid(0, 0)
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    try:
        torch.save(script(folder, **options), folder / f"result-{env['RANK']}")
    except BaseException:
        (folder / f"error-{env['RANK']}").write_text(traceback.format_exc())
        raise


def _in_a_fork(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
