"""A worker's output reaches its files, whether it returns, fails, or is ended for another rank's failure."""

import contextlib
import ctypes
import itertools
import os
import signal
import sys
import time

import pytest

import dualplane as dp
from dualplane.launch.common import linux
from tests.launch.support import supervise
from tests.support.torchrun import Job

pytestmark = pytest.mark.long

LOGGING = """
import atexit, logging, os, pathlib, sys, threading, time
import dualplane as dp
from tests.launch.support import skip_warm_imports

NEW, ADDED = open("new", "w"), pathlib.Path("added").open("a")
logging.basicConfig(filename="logged", filemode="w", level=logging.WARNING, format="%(message).9s")
if sys.argv[1] == "imported by each spare":
    threading.Thread(target=time.sleep, args=[100], daemon=True).start()

def write(line):
    print(line, file=NEW)
    print(line, file=ADDED)

write("header")
os.fsync(NEW.fileno())
atexit.register(write, f"exit of {__name__}")
with open("imports", "a") as imports:
    imports.write("x")

def train(ctx):
    threading.Thread(target=lambda: time.sleep(100), daemon=True).start()  # It keeps the module's globals alive.
    is_first = "DUALPLANE_RESTART_CAUSE" not in os.environ
    write("first try" if is_first else "second try")
    logging.warning("training")
    if is_first:
        NEW.flush()
        while sys.argv[1] == "imported by each spare" and os.path.getsize("imports") < 3:
            time.sleep(0.01)
        raise ValueError

if __name__ == "__main__":
    skip_warm_imports()
    write("before")
    dp.run_elastic(train)
    write("after")
"""


@pytest.mark.parametrize("module", ["forked", "imported by each spare"])
def test_files_that_the_module_opens_read_as_if_one_process_had_written_them(module, tmp_path):
    (tmp_path / "train.py").write_text(LOGGING)
    (tmp_path / "new").write_text("yesterday\n")
    (tmp_path / "added").write_text("yesterday\n")
    with Job([sys.executable, "train.py", module], cwd=tmp_path) as job:
        assert job.wait() == (0, "")
    lines = ["header", "before", "first try", "second try", "exit of __mp_main__", "after", "exit of __main__"]
    assert (tmp_path / "new").read_text().splitlines() == lines
    assert (tmp_path / "added").read_text().splitlines() == ["yesterday", *lines]
    logged = (tmp_path / "logged").read_text().splitlines()
    assert sorted(logged) == ["Starting ", "training", "training"]


def spin(_):
    for _ in itertools.count():
        pass


def retry_for_ever(_):
    while True:
        with contextlib.suppress(Exception):
            time.sleep(100)


def swallow_once(_):
    with contextlib.suppress(BaseException):
        time.sleep(100)
    time.sleep(100)


class SlowToDelete:
    def __del__(self):
        time.sleep(0.3)


def delete_then_sleep(_):
    SlowToDelete()
    time.sleep(100)


def sleep(_):
    time.sleep(100)


PASTIMES = [dp.CommContext.barrier, sleep, spin, retry_for_ever, swallow_once, delete_then_sleep]
UNCLOSED = []


def die_when_told(journal, attempt):
    while not journal.read(busy=attempt):
        time.sleep(0.01)
    time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def survive(ctx, journal, pastimes):
    attempt = journal.begin(ctx)
    journal.write(alive=[e["pid"] for e in journal.read(attempt=attempt - 1) if not linux.is_ending(e["pid"])])
    if attempt == len(pastimes):
        return os.environ["DUALPLANE_SUPERVISED"]
    if ctx.rank == 1:
        die_when_told(journal, attempt)
    UNCLOSED.append(open(journal.directory / "unclosed", "a"))  # noqa: SIM115
    print(attempt, file=UNCLOSED[0])
    with open(journal.directory / "log", "a") as log:
        try:
            print("began", attempt, file=log)
            journal.write(busy=attempt)
            pastimes[attempt](ctx)
        finally:
            time.sleep(0.15)  # Long enough for further interrupts to come.
            print("ended", attempt, file=log)


def assert_unwound(journal, attempts):
    expected = [f"{word} {attempt}" for attempt in range(attempts) for word in ("began", "ended")]
    assert (journal.directory / "log").read_text().splitlines() == expected
    assert (journal.directory / "unclosed").read_text().split() == list(map(str, range(attempts)))


def test_a_survivor_unwinds_wherever_it_is_and_is_gone_before_the_next_try(journal):
    outcomes = supervise(survive, 2, journal, PASTIMES, max_retries=len(PASTIMES))
    assert [outcome.result for outcome in outcomes] == ["1", "1"]
    assert_unwound(journal, len(PASTIMES))
    assert {entry["cause"] for entry in journal.read(cause=...)} == {None, "rank 1 was killed by SIGKILL"}
    assert not any(entry["alive"] for entry in journal.read(alive=...))


def test_a_survivor_unwinds_when_the_job_gives_up(journal):
    for outcome in supervise(survive, 2, journal, [sleep], max_retries=0):
        assert outcome.exitcode == 128 + signal.SIGKILL
    assert_unwound(journal, 1)


def never_unwind(ctx, journal):
    attempt = journal.begin(ctx)
    if attempt == 2:
        return attempt
    if ctx.rank == 1:
        die_when_told(journal, attempt)
    if attempt == 0:
        with open(journal.directory / "log", "a") as log:
            try:
                log.write("began")
                journal.write(busy=attempt)
                ctx.barrier()
            finally:
                time.sleep(1000)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    journal.write(busy=attempt)
    ctypes.PyDLL(None).sleep(1000)  # It holds the GIL.


def test_a_survivor_that_does_not_unwind_is_killed(journal):
    assert [outcome.result for outcome in supervise(never_unwind, 2, journal)] == [2, 2]
    assert (journal.directory / "log").read_text() == "began"
    assert journal.survivors() == []
