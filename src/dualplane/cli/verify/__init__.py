"""`dualplane verify`: run a script undisturbed and then with kills, and compare the bits of every commit."""

import argparse
import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import Container, Sequence
from pathlib import Path

from torch.distributed import run as torchrun

from dualplane.cli import run as run_command
from dualplane.cli.verify.comparison import Divergence, RunComparison
from dualplane.cli.verify.local_job import CommitFingerprints, LocalJob, ScriptError
from dualplane.elastic.items.names import GLOBAL_GENERATORS
from dualplane.errors import UsageError
from dualplane.launch.common import linux
from dualplane.launch.supervisor.waiting import first_of
from dualplane.launch.worker.script import LoggedScript

_QUIET_SECONDS = 120
_EARLY_COMMITS = 2  # That of sync(), and the first step's. A resume from there may go wrong only much later.
_NO_COMMIT = """\
The script ended with no commit to compare.
It must make a dp.State, call its sync(), and then call commit() after its steps."""
_NOT_DETERMINISTIC = """\
The script is not deterministic: two undisturbed runs differ, so no resume can be compared with one.
Seed each generator that it draws from (torch.manual_seed, random.seed, numpy.random.seed, and its own), keep clock
times and process ids out of its items, and sort sets and file listings. On a GPU, also call
torch.use_deterministic_algorithms(True)."""
_UNDECLARED = """\
The script has undeclared state: undisturbed runs agree, but a resumed one does not.
Look for what changes from step to step and is not an item: a counter, a scheduler, a generator, an iterator, a running
mean. Declare it in dp.State's items, read it after sync(), and change it before the step's commit(), not after."""
_NO_RESUME = """\
The script does not resume. A State is found again by its checkpoint directory, or without one by its items' names, so
every start must give the same. Take a name with the time in it from the command line."""
_EXTRA_DRAW = """
A global generator also differs if the script seeds it or draws from it after sync(), as iter() of a plain DataLoader
does. Move that before sync(), or give it a generator of its own."""


def main(words: Sequence[str]) -> int:
    """Exit with 0 only if every commit has the same bits."""
    parser = torchrun.get_args_parser()
    parser.prog = "dualplane verify"
    parser.description = "Check that a script resumes with the same bits. The other arguments are `dualplane run`'s."
    parser.add_argument("--commits", type=_count, default=10, metavar="N", help="how many commits to compare (10)")
    settings = run_command.parse(words, parser)
    world_size = _world_size(settings.nproc_per_node)
    if torchrun.parse_min_max_nnodes(settings.nnodes) != (1, 1):
        _say(f"Only this host takes part, so the world size is {world_size}.")
    for name, value in (run_command.ENVIRONMENT | ({"OMP_NUM_THREADS": "1"} if world_size > 1 else {})).items():
        os.environ.setdefault(name, value)
    with tempfile.TemporaryDirectory(prefix="dp-verify-") as scratch:
        script = LoggedScript(run_command.find_script(settings), Path(scratch).resolve(), settings.drop_in)
        return asyncio.run(_until_signalled(LocalJob(script, world_size), settings.commits))


async def _until_signalled(job: LocalJob, count: int) -> int:
    """A signal ends the runs, but never cuts the cleaning up short."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in linux.ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    signalled = asyncio.create_task(signals.get())
    async with job:
        verdict = asyncio.create_task(_Verifier(job, count).run())
        await first_of(verdict, signalled)
        verdict.cancel()
        await first_of(verdict)
    return 128 + signalled.result() if signalled.done() else verdict.result()


class _Verifier:
    """The runs of one `dualplane verify`, and its verdict."""

    def __init__(self, job: LocalJob, count: int) -> None:
        self._job = job
        self._count = count
        self._reference: list[CommitFingerprints] = []
        self._has_ended = False  # Whether the undisturbed script ended after those commits.
        self._kills = 0  # in the present run
        self._has_used_disk = False

    async def run(self) -> int:
        """Print the verdict, and return the exit code."""
        try:
            failure = await self._verify()
        except ScriptError as error:
            failure = f"The script failed {'after a kill' if self._kills else 'with no kill'}: {error}"
        if failure is not None:
            _say(f"FAILED. {failure}")
        return 0 if failure is None else 1

    async def _verify(self) -> str | None:
        _say(f"Running {_plural(self._count, 'commit')} undisturbed, on {_plural(self._job.world_size, 'rank')}.")
        if not (count := await self._record()):
            return f"{_NO_COMMIT} {self._job.last_output(0)}"
        if self._has_ended:
            _say(f"The script ended after {_plural(count, 'commit')}.")
        _say("Running again, with a kill and a resume after each commit.")
        divergence = await self._replay(kills_after=range(1, sys.maxsize))
        kills = self._kills
        if divergence is None and count > _EARLY_COMMITS:
            _say("Running again, with one early kill, and from there to the end.")
            divergence = await self._replay(kills_after=[_EARLY_COMMITS])
        if divergence is None:
            resumes = _plural(kills, "resume") + (", one of them from disk" if self._has_used_disk else "")
            _say(f"OK. {_plural(count, 'commit')} had the same bits on every rank, through {resumes}.")
            return None
        if not self._kills:
            return f"{divergence.text}\n{_NOT_DETERMINISTIC}"
        _say("That run differs. Running undisturbed once more, to find the cause.")
        if (drift := await self._replay(kills_after=())) is not None:
            return f"{drift.text}\n{_NOT_DETERMINISTIC}"
        undeclared = _UNDECLARED + _EXTRA_DRAW * (GLOBAL_GENERATORS in divergence.items)
        return f"{divergence.text}\n{_NO_RESUME if divergence.is_fresh_start else undeclared}"

    async def _record(self) -> int:
        """Run undisturbed. Returns the number of commits, less each State's first, which is usually that of sync()."""
        count = 0
        while count < self._count and (commit := await self._next_commit()) is not None:
            count += any(earlier.state == commit.state for earlier in self._reference)
            self._reference.append(commit)
        self._has_ended = count < self._count
        return count

    async def _replay(self, *, kills_after: Container[int]) -> Divergence | None:
        """Run again, with a resume from each commit in `kills_after`, counted from 1.

        Each kill comes as late as it can: when the next commit is due, so that a whole step is lost.
        """
        await self._job.start_over()
        self._kills = 0
        comparison = RunComparison(self._reference, self._has_ended)
        halfway = (comparison.remaining - 1) // 2
        is_kill_due = False
        made = 0
        while not comparison.is_complete:
            if (commit := await self._next_commit()) is None:
                return comparison.end()
            if is_kill_due:
                is_disks_turn = comparison.remaining <= halfway and not self._has_used_disk
                self._has_used_disk |= await self._job.kill(to_disk=is_disks_turn)
                self._kills += 1
                is_kill_due = False
            elif (divergence := comparison.take(commit)) is not None:
                return divergence
            else:
                made += comparison.has_advanced
                is_kill_due = comparison.has_advanced and made in kills_after
        return None

    async def _next_commit(self) -> CommitFingerprints | None:
        """The script's output is hidden, so show where it is if it takes long."""
        notice = asyncio.get_running_loop().call_later(
            _QUIET_SECONDS, lambda: _say(f"No commit for {_QUIET_SECONDS} s; still waiting. {self._job.last_output(0)}")
        )
        try:
            return await self._job.next_commit()
        finally:
            notice.cancel()


def _world_size(nproc_per_node: str) -> int:
    try:
        size: int = torchrun.determine_local_world_size(nproc_per_node)
    except ValueError as error:
        raise UsageError(f"--nproc-per-node={nproc_per_node} is not valid here: {error}") from None
    if size < 1:
        raise UsageError(f"--nproc-per-node must be at least 1, not {nproc_per_node}.")
    return size


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _say(text: str) -> None:
    print(text, flush=True)
