"""How `dualplane run --drop-in` starts, restarts and ends a script. Each job holds many checks, as it takes seconds."""

import os
import re
import signal
import site
import sysconfig
import textwrap
from pathlib import Path

import pytest

from dualplane.cli import main
from tests.launch.support import start_drop_in
from tests.support.torchrun import free_port

pytestmark = pytest.mark.long

PRELUDE = """\
import json, os, signal, sys, time
RANK, COUNT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def note(**entry):
    with open({journal!r}, "a") as file:
        file.write(json.dumps({{"pid": os.getpid(), "rank": RANK, "count": COUNT, **entry}}) + "\\n")
"""


@pytest.fixture
def write(journal):
    """Write a file of the user's that can `note` in the journal, and return its path."""

    def write(text, name="train.py"):
        path = journal.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PRELUDE.format(journal=str(journal.directory / "journal")) + textwrap.dedent(text))
        return path

    return write


def run(*arguments, **options):
    with start_drop_in(*arguments, **options) as job:
        finished = job.wait()
        assert job.pids() == []
        return finished


def column(journal, key, **wanted):
    return [entry[key] for entry in journal.read(**{key: ...}, **wanted)]


def line_of(script, text):
    return f"{script.name}:{next(n for n, line in enumerate(script.read_text().splitlines(), 1) if text in line)}"


def test_a_script_has_the_same_surroundings_cold_and_warm(write, journal):
    write("note(helper=True)\nimport numpy", "helper.py")
    script = write("""
        is_warm = {"torch._dynamo", "huggingface_hub"} <= sys.modules.keys()
        os.environ["OMP_NUM_THREADS"] = "2"
        import atexit, multiprocessing, random, subprocess, threading
        import helper
        import torch
        if __name__ == "__main__":
            torch._dynamo.config.suppress_errors = False  # an import with no statement, which sets a variable
        os.environ["HF_HOME"] = "/nowhere/hf"
        from huggingface_hub import constants
        import torch.distributed as dist

        class Sample:
            home = None

        def home():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            return type(dist.group.WORLD).__module__.partition(".")[0]

        def collate(_):
            sample = Sample()
            sample.home = home()
            return sample

        if __name__ == "__main__":
            note(is_warm=is_warm, draws=[random.random(), helper.numpy.random.rand(), torch.rand(1).item()])
            note(facts=[torch.get_num_threads(), constants.HF_HOME, sys.argv, sys.path[0], sys.stdout.write_through])
            if COUNT == 2:
                for method in ("fork", "spawn", "forkserver"):
                    options = {"num_workers": 1, "collate_fn": collate, "multiprocessing_context": method}
                    (sample,) = torch.utils.data.DataLoader([0], **options)
                    note(child=[type(sample) is Sample, sample.home])
                ask = "import json, os, sys; print(json.dumps([dict(os.environ), 'dualplane' in sys.modules]))"
                note(other=json.loads(subprocess.check_output([sys.executable, "-c", ask])))
            note(home=home())
            atexit.register(note, end="atexit")
            threading.Timer(0.3, note, kwargs={"end": "thread"}).start()
            unclosed = open(f"{__file__}.{COUNT}", "w")
            unclosed.write("flushed")
            sys.exit(COUNT < 2 and "failed")
    """)
    code, output = run(script, "--nnodes", "${local_rank}", nproc=1, max_restarts=2)
    assert code == 0, output
    assert column(journal, "is_warm") == [False, True, True]
    threads = min(2, os.cpu_count())
    facts = [threads, "/nowhere/hf", [str(script), "--nnodes", "0"], str(script.parent), True]
    assert column(journal, "facts") == [facts] * 3
    assert len({draw for draws in column(journal, "draws") for draw in draws}) == 9
    assert set(column(journal, "pid", home="dualplane")) <= set(column(journal, "pid", helper=True))
    assert column(journal, "home") == ["dualplane"] * 3
    assert column(journal, "child") == [[True, "torch"]] * 3
    ((environment, has_dualplane),) = column(journal, "other")
    assert not has_dualplane and "dualplane" not in environment["PYTHONPATH"].replace(os.getcwd(), "")
    assert column(journal, "end") == ["thread", "atexit"] * 3
    assert [Path(f"{script}.{count}").read_text() for count in range(3)] == ["flushed"] * 3


def make_site(base):
    """A folder whose modules count as libraries, and the variables that make it so."""
    libraries = Path(sysconfig.get_path("purelib", sysconfig.get_preferred_scheme("user"), {"userbase": str(base)}))
    user_site = [site.USER_SITE] if site.ENABLE_USER_SITE else []
    return libraries, {"PYTHONUSERBASE": str(base), "PYTHONPATH": os.pathsep.join([str(libraries), *user_site])}


def test_what_cannot_be_preloaded_is_imported_by_the_script(write, journal, tmp_path):
    libraries, env = make_site(tmp_path / "base")
    write("SETTING = os.environ['SETTING']", libraries / "reader.py")
    write("import plugin", libraries / "host.py")
    write("os.environ['WRITTEN'] = 'yes'", libraries / "writer.py")
    write("note(plugin=True)", "plugin.py")
    script = write("""
        note(loaded=[name for name in ("torch", "writer", "reader", "host") if name in sys.modules])
        before = os.environ.get("WRITTEN")
        import torch, writer
        os.environ["SETTING"] = str(COUNT // 2)
        import reader, host
        note(seen=[before, os.environ["WRITTEN"], reader.SETTING])
        sys.exit(COUNT < 2)
    """)
    code, output = run(script, nproc=1, max_restarts=2, env=env)
    assert code == 0, output
    assert column(journal, "loaded") == [[], *[["torch", "writer", "reader"]] * 2, ["torch", "writer"]]
    assert column(journal, "seen") == [[None, "yes", "0"], [None, "yes", "0"], [None, "yes", "1"]]
    assert column(journal, "pid", plugin=True) == column(journal, "pid", seen=...)
    assert "reader was preloaded, but this start has changed SETTING" in output


def test_a_library_s_seed_holds_at_each_start(write, journal, tmp_path):
    libraries, env = make_site(tmp_path / "base")
    write("import torch\ntorch.manual_seed(1)", libraries / "library_0.py")
    write("import numpy\nnumpy.random.seed(1)", libraries / "library_1.py")
    write("import random\nrandom.seed(1)", libraries / "library_2.py")
    script = write("""
        __import__(f"library_{RANK}")
        import numpy, random, torch
        note(draw=[torch.rand(1).item(), numpy.random.rand(), random.random()][RANK])
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        sys.exit(COUNT < 1)
    """)
    code, output = run(script, nproc=3, max_restarts=1, env=env)
    assert code == 0, output
    cold, warm = ([column(journal, "draw", rank=rank, count=count) for rank in range(3)] for count in range(2))
    assert all(cold) and warm == cold


def test_a_library_logs_to_the_stream_that_the_script_has_set(write, tmp_path):
    libraries, env = make_site(tmp_path / "base")
    write("STREAM = sys.stderr", libraries / "logger.py")
    script = write("""
        sys.stderr = open(f"{__file__}.log", "a")
        import logger
        print(COUNT, file=logger.STREAM)
        sys.exit(COUNT < 1)
    """)
    code, output = run(script, nproc=1, max_restarts=1, env=env)
    assert code == 0 and Path(f"{script}.log").read_text().split() == ["0", "1"], output


def test_a_temporary_folder_that_is_set_below_the_imports_holds_at_each_start(write, journal, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # pytest's own import of torch._dynamo sets it
    script = write("""
        import tempfile, torch
        os.mkdir(folder := f"{__file__}.{COUNT}")
        os.environ["TMPDIR"] = folder
        tempfile.tempdir = None  # torch imports dill, where that is installed, which has already chosen one
        import torch._dynamo  # as the first optimizer does
        note(folder=os.path.dirname(os.environ["TORCHINDUCTOR_CACHE_DIR"]))
        sys.exit(COUNT < 1)
    """)
    code, output = run(script, nproc=1, max_restarts=1)
    assert code == 0 and column(journal, "folder") == [f"{script}.0", f"{script}.1"], output


def test_preloading_can_be_turned_off(write, journal):
    script = write("note(is_warm='msgpack' in sys.modules)\nimport msgpack\nsys.exit(COUNT < 1)")
    code, output = run(script, nproc=1, max_restarts=1, env={"DUALPLANE_PRELOAD": "0"})
    assert code == 0 and column(journal, "is_warm") == [False, False], output


def test_failures_are_named_and_the_restarts_run_out(write, journal):
    script = write("""
        import datetime, socket, subprocess
        import torch
        import torch.distributed as dist

        port = socket.create_server(("127.0.0.1", int(sys.argv[1 + RANK])))
        subprocess.Popen(["sleep", "100"], pass_fds=[port.fileno()])
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        note(visits=store.add(f"visits of {RANK}", 1))
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=3 if COUNT == 2 else 60))
        dist.barrier()
        try:
            if RANK == 1 and COUNT == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if RANK == 1 and COUNT == 2:
                time.sleep(100)
            if RANK == 1 and COUNT == 3:
                sys.exit(7)
            dist.all_reduce(torch.ones(1 + RANK))
        except RuntimeError as error:
            note(error=[type(error).__name__, str(error)])
            raise
        finally:
            time.sleep(0.4)
            note(unwound=True)
    """)
    code, output = run(script, free_port(), free_port(), max_restarts=3)
    assert code == 7, output
    assert column(journal, "count", rank=0, visits=1) == column(journal, "count", rank=1, visits=1) == [0, 1, 2, 3]
    kinds, texts = zip(*column(journal, "error", rank=0), strict=True)
    assert kinds == ("MismatchError", "PeerLostError", "CommTimeoutError", "PeerLostError"), output
    assert all("rank 1" in text.lower() and line_of(script, "all_reduce") in text for text in texts), texts
    assert column(journal, "count", rank=0, unwound=True) == [0, 1, 2, 3]
    assert column(journal, "count", rank=1, unwound=True) == [0, 2, 3]
    assert "(restart 2 of 3): rank 1 was killed by SIGKILL" in output
    assert "rank 1 exited with code 7" in output.rpartition("Root Cause")[2]
    assert not re.search(r'File ".*(dualplane/launch|importlib|<string>)', output), output


def test_with_no_restarts_a_failure_ends_the_job_after_the_survivor_s_handler(write, journal):
    write("raise ValueError('bad setting')", "settings.py")
    script = write("""
        def save(*_):
            time.sleep(0.2)
            note(saved=True)
            sys.exit(3)
        signal.signal(signal.SIGTERM, save)
        note(started=True)
        if RANK == 1:
            import settings
        time.sleep(100)
    """)
    code, output = run("--run-path", script)
    assert code == 1, output
    assert sorted(column(journal, "rank", started=True)) == [0, 1] and column(journal, "rank", saved=True) == [0]
    files = re.findall(r'File "(.*)"', output.partition("ValueError: bad setting")[0])
    assert files == [str(script), str(script.with_name("settings.py"))]
    assert "rank 1 raised ValueError: bad setting" in output.rpartition("Root Cause")[2]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_script_s_handler(number, write, journal):
    script = write("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            note(started=True)
            time.sleep(100)
        except BaseException as error:
            time.sleep(0.2)
            note(ended=type(error).__name__)
            raise
    """)
    with start_drop_in(script, max_restarts=3) as job:
        job.until(lambda: len(journal.read(started=True)) == 2)
        os.kill(job.pid, number)
        code, output = job.wait()
        assert code == 128 + number and job.pids() == [], output
    assert column(journal, "ended") == ["SystemExit" if number == signal.SIGTERM else "KeyboardInterrupt"] * 2
    assert column(journal, "count", started=True) == [0, 0]


def test_two_agents_count_warm_and_cold_restarts_together(write, journal):
    script = write("""
        is_warm = "torch" in sys.modules
        import psutil, torch
        import torch.distributed as dist

        dist.init_process_group()
        total = torch.tensor(RANK + 1)
        dist.all_reduce(total)
        note(total=int(total), is_warm=is_warm)
        dist.barrier()
        if RANK == 1:
            if COUNT == 1:
                psutil.Process().parent().parent().kill()  # the supervisor
                time.sleep(100)
            sys.exit(5)
        dist.barrier()
    """)
    meeting = ["--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    options = {"nproc": 1, "max_restarts": 3, "meeting": meeting}
    with start_drop_in(script, **options) as first, start_drop_in(script, **options) as second:
        results = [first.wait(), second.wait()]
        assert [code for code, _ in results] == [5, 5] and first.pids() + second.pids() == [], results
    for rank in range(2):
        assert column(journal, "count", rank=rank, total=3) == [0, 1, 2, 3]
        assert column(journal, "is_warm", rank=rank) == [False, True, False, True]


def test_a_script_can_use_dualplane_itself(write, journal):
    script = write("""
        import dualplane as dp
        from dualplane.context import CommContext  # which loads torch, half-way through

        def count(ctx, last):
            state = dp.State(ctx, {f"to_{last}": 0, "step": 0})
            source = state.sync().source
            note(resumed=[last, source, state.step])
            while state.step < last:
                state.step += 1
                state.commit()
                ctx.barrier()
                if source == "fresh" and state.step == 2 and ctx.rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                ctx.barrier()
            return ctx.all_reduce(state.step)

        if __name__ == "__main__":
            with CommContext() as ctx:
                first = count(ctx, 3)
            note(totals=[first, dp.run_elastic(count, 4)])
    """)
    code, output = run(script, max_restarts=1)
    assert code == 0, output
    starts = [[3, "fresh", 0], [3, "memory", 2], [4, "fresh", 0], [4, "memory", 2]]
    assert column(journal, "resumed", rank=0) == starts
    assert column(journal, "totals") == [[6, 8]] * 2


@pytest.mark.parametrize(
    ("words", "message"), [(["--no-python", "sh"], "cannot take --no-python"), (["no.py"], "no script 'no.py'")]
)
def test_what_cannot_be_run_is_refused(words, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert main(["run", "--drop-in", *words]) == 1
    assert message in capsys.readouterr().err
