"""`dualplane status` on real ranks. It is shown only a test's own jobs, or runs on a test host."""

import contextlib
import ctypes
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from dualplane.cli import main
from dualplane.context import communicator_of
from dualplane.health import status
from dualplane.testing._processes import run_ranks
from tests.support.failures import assert_blames, caught, logged, my_rank, results, until
from tests.support.hosts import Network
from tests.support.setups import SETUPS
from tests.support.torchrun import TORCHRUN, signal_all

KEYS = ["rank", "host", "pid", "call", "waiting_seconds", "commits", "awaited_seconds", "stack"]
NOBODY = 65534
find_addresses = status.find_addresses


class Ranks:
    """Ranks that run `fn(ctx, is_over, *args)` in the background."""

    def __init__(self, folder, setup, fn, args, opens=True):
        folder.mkdir()
        self.folder = folder
        size = len(SETUPS[setup].hosts)
        self._runner = ThreadPoolExecutor(1)
        self._outcomes = self._runner.submit(run_ranks, _run, size, folder, setup, fn, args, opens)
        until(lambda: len(list(folder.glob("rank-*"))) == size or self._outcomes.done())
        self.pids = [int(os.readlink(folder / f"rank-{rank}")) for rank in range(size)]

    def finish(self):
        """Returns the ranks' outcomes."""
        (self.folder / "over").touch()
        if not self._outcomes.done():
            signal_all(self.pids, signal.SIGCONT)
        self._runner.shutdown()
        return self._outcomes.result()


def _run(folder, setup, fn, args, opens):
    options = SETUPS[setup].prepare()
    with dp.CommContext(**options) if opens else contextlib.nullcontext() as ctx:
        (folder / f"rank-{my_rank()}").symlink_to(str(os.getpid()))
        return fn(ctx, (folder / "over").exists, *args)


@pytest.fixture
def visible(monkeypatch):
    """The processes that count as this host's."""
    pids = set()
    monkeypatch.setattr(status, "find_addresses", lambda: {each for each in find_addresses() if each.pid in pids})
    return pids


@pytest.fixture
def start(tmp_path, visible):
    with contextlib.ExitStack() as stack:

        def start(setup, fn, *args, opens=True):
            ranks = Ranks(tmp_path / str(len(visible)), setup, fn, args, opens)
            stack.callback(ranks.finish)
            visible.update(ranks.pids)
            return ranks

        yield start


@pytest.fixture
def ask(capsys):
    """Repeats the command until it shows one job that meets a condition, and returns that."""

    def ask(condition=lambda job: True, *flags):
        deadline = time.monotonic() + 30
        while True:
            code = main(["status", "--json", *flags])
            jobs = json.loads(capsys.readouterr().out)["jobs"]
            assert (code, len(jobs)) in ((0, 1), (1, 0))
            if jobs and condition(jobs[0]):
                return jobs[0]
            assert time.monotonic() < deadline, jobs
            time.sleep(0.1)

    return ask


def blames(rank):
    return lambda job: job["straggler"] == rank


def column(job, key):
    return [row[key] for row in job["ranks"]]


def idle(ctx, is_over):
    until(is_over)


def stuck(ctx, is_over, late):
    if ctx.rank == late:
        until(is_over)  # the late line
    ctx.barrier()  # the waiting line


def line_of(comment):
    with open(__file__) as file:
        return next(f"test_status.py:{n}" for n, line in enumerate(file, 1) if line.endswith(f"# {comment}\n"))


def steps(ctx, is_over, late=None, call="all_reduce"):
    while True:
        time.sleep(0.03 if ctx.rank == late else 0.02)
        if call == "gather":
            ctx.gather(ctx.rank)
        if ctx.all_reduce(torch.tensor([float(is_over())])):
            return


def test_no_job(visible, capsys):
    assert main(["status"]) == 1
    assert "no job" in capsys.readouterr().err
    assert main(["status", "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == {"jobs": []}


def test_the_command_does_not_import_torch():
    program = "import sys, dualplane.cli.status; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


@pytest.mark.parametrize(("setup", "late"), [("shm-2", 0), ("gloo-2", 1), ("two-hosts", 4)])
def test_a_stuck_rank(start, ask, visible, capsys, setup, late):
    ranks = start(setup, stuck, late)
    visible.intersection_update(ranks.pids[:1])
    others = [rank for rank in range(len(ranks.pids)) if rank != late]
    job = ask(lambda job: all(column(job, "waiting_seconds")[rank] > 0.3 for rank in others), "--stacks")
    assert (list(job), job["straggler"]) == (["ranks", "straggler"], late)
    assert (column(job, "rank"), column(job, "pid")) == (list(range(len(ranks.pids))), ranks.pids)
    for rank, row in enumerate(job["ranks"]):
        assert list(row) == KEYS
        assert (row["host"], row["commits"]) == (socket.gethostname(), None)
        assert row["call"] == (None if rank == late else f"barrier at {line_of('the waiting line')}")
        assert (row["awaited_seconds"] > 0.2) == (rank == late)
        assert ("the late line" if rank == late else "the waiting line") in row["stack"]
    assert column(ask(), "stack") == [None] * len(ranks.pids)

    assert main(["status", "--stacks"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["rank", "host", "pid", "call", "waiting", "commits", "awaited"]
    assert "(none) at failures.py:" in lines[1 + late]
    assert f"straggler: rank {late}" in lines and f"rank {late}:" in lines
    results(ranks.finish())


@pytest.mark.parametrize(("setup", "stopped"), [("shm-3", 0), pytest.param("three-levels", 2, marks=pytest.mark.long)])
def test_a_stopped_rank(start, ask, visible, capsys, setup, stopped):
    ranks = start(setup, steps)
    os.kill(ranks.pids[stopped], signal.SIGSTOP)
    job = ask(lambda job: job["ranks"][stopped]["waiting_seconds"] is None and job["straggler"] is not None)
    assert (job["straggler"], column(job, "pid")) == (stopped, ranks.pids)
    assert [call is None for call in column(job, "call")] == [pid == ranks.pids[stopped] for pid in ranks.pids]

    visible.intersection_update([ranks.pids[stopped]])  # as on a host with no other rank
    assert main(["status"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1 + stopped].split()[:4] == [str(stopped), socket.gethostname(), str(ranks.pids[stopped]), "(stopped)"]
    assert lines[1 + len(ranks.pids) :] == [f"straggler: rank {stopped}"]
    results(ranks.finish())


@pytest.mark.long
def test_a_stopped_rank_stays_listed_when_its_queue_of_callers_is_full(start, ask):
    ranks = start("alone", idle)
    os.kill(ranks.pids[0], signal.SIGSTOP)
    [address] = status.find_addresses()
    failure = 0
    while not failure:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.setblocking(False)
            failure = sock.connect_ex(address.encode())
    job = ask()
    assert (column(job, "pid"), job["straggler"]) == (ranks.pids, None)
    os.kill(ranks.pids[0], signal.SIGKILL)


def hold_the_gil(ctx, is_over, fifo):
    if ctx.rank == 1:
        ctypes.PyDLL(None).open(bytes(fifo), os.O_RDONLY)
    ctx.barrier()


def test_a_rank_that_holds_the_gil(start, ask, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    ranks = start("shm-2", hold_the_gil, tmp_path / "fifo")
    try:
        job = ask(blames(1))
    finally:
        open(tmp_path / "fifo", "w").close()
    assert column(job, "pid") == ranks.pids
    assert job["ranks"][0]["call"].startswith("barrier") and job["ranks"][1]["waiting_seconds"] is None


@pytest.mark.parametrize(
    ("setup", "late", "call"),
    [
        ("shm-2", 1, "all_reduce"),
        pytest.param("shm-3", 0, "gather", marks=pytest.mark.long),
        pytest.param("gloo-2", 0, "all_reduce", marks=pytest.mark.long),
        ("two-hosts", 4, "all_reduce"),
    ],
)
def test_a_rank_that_is_slower_at_every_step(start, ask, setup, late, call):
    start(setup, steps, late, call)
    awaited = column(ask(blames(late)), "awaited_seconds")
    assert awaited[late] == max(awaited) > 0.1


@pytest.mark.long
@pytest.mark.parametrize("setup", ["shm-2", "two-hosts"])
def test_a_balanced_job_has_no_straggler(start, ask, setup):
    start(setup, steps)

    def has_enough_history():
        [job] = status.survey_jobs(with_stacks=False)
        return all(report.periods[3].seconds for report in job.reports.values())

    until(has_enough_history)
    ask(blames(None))


def in_subgroups(ctx, is_over):
    """Rank 3 is late for rank 1, in a context where they are ranks 0 and 1. Rank 0 waits for rank 1 in turn."""
    half = ctx.split(ctx.rank % 2, key=-ctx.rank)
    with dp.CommContext(device="cpu"):
        state = dp.State(half, {"step": 0})
        for _ in range(3 + ctx.rank % 2):
            state.commit()
        if ctx.rank == 3:
            until(is_over)
        half.all_gather("x")
        if ctx.rank < 2:
            ctx.send("x", dst=0) if ctx.rank else ctx.recv(src=1)
        ctx.barrier()


def test_a_process_has_one_row_for_all_its_contexts(start, ask):
    ranks = start("three-levels", in_subgroups)
    calls = ["recv", "all_gather", "barrier", ""]
    job = ask(lambda job: [(call or "").split(" ")[0] for call in column(job, "call")] == calls and blames(3)(job))
    assert (column(job, "pid"), column(job, "commits")) == (ranks.pids, [3, 4, 3, 4])
    results(ranks.finish())


def stock_script(_, is_over):
    """Rank 2 holds up rank 1 in a subgroup, and so rank 0, in an async call. Rank 3 waits for anybody."""
    importlib.import_module("dualplane.backend")
    dist.init_process_group("dualplane")
    pair = dist.new_group([1, 2])
    rank = dist.get_rank()
    with dp.CommContext(device="cpu") as adopter:
        dp.State(adopter, {"step": 0}).commit()
        if rank == 2:
            until(is_over)
            dist.send(torch.ones(2), 3)
        if rank == 3:
            dist.recv(torch.ones(2))  # the recv line
        elif rank:
            dist.all_reduce(torch.ones(2), group=pair)  # the subgroup line
        work = dist.broadcast(torch.ones(2), 0, async_op=True)  # the async line
        work.wait()
    dist.destroy_process_group()


def test_the_groups_of_the_backend_are_one_job(start, ask):
    ranks = start("three-levels", stock_script, opens=False)
    calls = [f"broadcast at {line_of('the async line')}", f"all_reduce at {line_of('the subgroup line')}", None]
    calls.append(f"recv(src=any, tag=0) at {line_of('the recv line')}")
    job = ask(lambda job: column(job, "call") == calls and blames(2)(job))
    assert (column(job, "pid"), column(job, "commits")) == (ranks.pids, [1, 1, 1, 1])
    results(ranks.finish())


def post_ahead(ctx, is_over):
    handle = ctx.recv(src=1, async_op=True) if ctx.rank == 0 else None
    time.sleep(0.4)
    dp.State(ctx, {"step": 0}).commit()
    until(is_over)
    return handle.wait() if handle else ctx.send("x", dst=0)


def test_a_recv_that_nobody_waits_for_is_no_wait(start, ask):
    start("shm-2", post_ahead)
    job = ask(lambda job: column(job, "commits") == [1, 1] and column(job, "call") == [None, None])
    assert job["straggler"] is None


def leave_early(ctx, is_over):
    if ctx.rank:
        until(is_over)


def test_jobs_are_listed_apart_with_the_ranks_that_have_left(start, capsys):
    first = start("shm-3", leave_early)
    second = start("alone", idle)

    def read_tables():
        assert main(["status"]) == 0
        return [table.splitlines() for table in capsys.readouterr().out.split("\n\n")]

    until(lambda: "(has left)" in str(read_tables()))
    pids = [[int(line.split()[2]) for line in table[1:-1]] for table in read_tables()]
    assert sorted(pids) == sorted([first.pids, second.pids])


def fork_and_wait(ctx, is_over, ready):
    if (child := os.fork()) == 0:
        ready.touch()
        until(is_over)
        os._exit(0)
    os.waitpid(child, 0)


def test_a_forked_worker_does_not_keep_a_killed_job_listed(start, ask, tmp_path):
    ranks = start("alone", fork_and_wait, tmp_path / "ready")
    until((tmp_path / "ready").exists)
    assert column(ask(), "pid") == ranks.pids
    os.kill(ranks.pids[0], signal.SIGKILL)
    until(lambda: not status.find_addresses(), timeout=15)
    assert main(["status"]) == 1


@contextlib.contextmanager
def as_another_user():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_reads_nothing_and_lists_nothing(start, ask, visible):
    start("alone", idle)
    [address] = status.find_addresses()
    name = address.encode()
    lookalike = address._replace(job="another").encode()
    with as_another_user(), socket.socket(socket.AF_UNIX) as caller:
        assert main(["status"]) == 1
        caller.settimeout(15)
        caller.connect(name)
        assert caller.recv(100) == b""
        listener = socket.create_server(lookalike, family=socket.AF_UNIX)
    with listener:
        assert len(status.find_addresses()) == 2
        ask()


def time_out(ctx, is_over):
    if ctx.rank == 2:
        return until(lambda: communicator_of(ctx).monitor.fault)
    with logged() as messages:
        return caught(ctx.barrier, timeout=1.5), messages


def test_surveys_leave_warnings_and_timeouts_as_they_are(start):
    ranks = start("shm-3", time_out)
    complete = []

    def keep_asking():
        while jobs := status.survey_jobs(with_stacks=True):
            complete.append(len(jobs[0].reports) == 3)

    threads = [threading.Thread(target=keep_asking) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    errors, messages = zip(*results(ranks.finish())[:2], strict=True)
    for error in errors:
        assert_blames(error, dp.CommTimeoutError, [2], "in time_out")
    [warning] = messages[0] + messages[1]
    assert "for rank 2 in barrier" in warning
    assert any(complete)


SCRIPT = """
import os, sys, time
import dualplane as dp

def train(ctx):
    state = dp.State(ctx, {"step": 0})
    state.sync()
    while True:
        time.sleep(0.03 if ctx.rank == 3 else 0.01)
        state.step += 1
        state.commit()

if __name__ == "__main__":
    dp.run_elastic(train)
"""


def ask_on(host):
    done = subprocess.run(
        host.command([sys.executable, "-m", "dualplane", "status", "--json"]), capture_output=True, timeout=60
    )
    jobs = json.loads(done.stdout)["jobs"]
    assert done.returncode == (0 if jobs else 1)
    return jobs


@pytest.mark.long
@pytest.mark.netns
def test_an_elastic_job_on_two_hosts_across_a_restart(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    with Network(2) as net, contextlib.ExitStack() as stack:
        flags = ["--nnodes=2", "--nproc-per-node=2", f"--master-addr={net[0].address}", "--master-port=29500"]
        jobs = [stack.enter_context(net[n].start([*TORCHRUN, *flags, f"--node-rank={n}", script])) for n in range(2)]

        def find(condition):
            return jobs[0].until(lambda: next(filter(condition, ask_on(net[0])), None), timeout=90)

        before = find(lambda job: job["straggler"] == 3 and all(column(job, "commits")))
        assert column(before, "host") == ["host0", "host0", "host1", "host1"]
        assert [column(job, "pid") for job in ask_on(net[1])] == [column(before, "pid")]
        os.kill(before["ranks"][2]["pid"], signal.SIGKILL)
        after = find(lambda job: job["straggler"] == 3 and not set(column(job, "pid")) & set(column(before, "pid")))
        assert min(column(after, "commits")) >= min(column(before, "commits"))
        assert len(ask_on(net[0])) == 1
        stack.close()
        assert ask_on(net[0]) == ask_on(net[1]) == []
