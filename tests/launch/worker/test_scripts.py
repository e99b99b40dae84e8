"""Whole scripts under plain `python`: the main module is imported again, whatever it does on the way."""

import sys

import pytest

from tests.support.torchrun import Job

pytestmark = pytest.mark.long

THREADED = """
import concurrent.futures, dataclasses, logging, os, random, sys
import numpy, torch
import dualplane as dp
from tests.launch.support import Journal, skip_warm_imports
from . import NAME

random.seed(5)
torch.set_num_threads(2)
SQUARE = torch.ones(300, 300) @ torch.ones(300, 300)  # starts OpenMP's threads, which no fork survives
POOL = concurrent.futures.ThreadPoolExecutor(1)
POOL.submit(int).result()

@dataclasses.dataclass
class Answer:
    value: float

def train(ctx, journal, answer):
    attempt = journal.begin(ctx)
    journal.write(seeded=random.random(), unseeded=[numpy.random.rand(), torch.rand(()).item()])
    print("attempt", attempt, "of", NAME, sys.argv[2])
    logging.getLogger("mine").info("hello from %d", attempt)
    answer.value += POOL.submit(float, (SQUARE @ SQUARE)[0, 0]).result()
    if attempt < 2:
        os.kill(os.getpid(), 9)
    return ctx.all_gather(answer)[0]

if __name__ == "__main__":
    import pathlib
    skip_warm_imports()
    logging.basicConfig(level=logging.INFO, format="[%(name)s] %(message)s")
    answer = dp.run_elastic(train, Journal(pathlib.Path(sys.argv[1])), Answer(1))
    print("right:", answer == Answer(1 + 300**3))
"""


def test_a_package_whose_main_module_starts_threads(journal, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").write_text("NAME = 'app'")
    (tmp_path / "app/__main__.py").write_text(THREADED)
    with Job([sys.executable, "-m", "app", tmp_path, "--flag"], cwd=tmp_path, env={"PYTHONUNBUFFERED": ""}) as job:
        code, output = job.wait()
        assert job.pids() == []
    assert code == 0, output
    expected = ["right: True", "attempt 0 of app --flag", "[mine] hello from 1", "starts threads", "restart 2 of 3"]
    assert all(text in output for text in expected), output
    draws = journal.read(seeded=...)
    assert [draw["seeded"] for draw in draws] == [0.6229016948897019] * 3
    assert len({value for draw in draws for value in draw["unseeded"]}) == 6


def test_a_script_with_no_guard_is_told_so(tmp_path):
    lines = ["import dualplane as dp, tests.launch.support as support", "support.skip_warm_imports()"]
    (tmp_path / "train.py").write_text("\n".join([*lines, "def train(ctx): pass", "dp.run_elastic(train)"]))
    with Job([sys.executable, tmp_path / "train.py"]) as job:
        code, output = job.wait()
        assert job.pids() == []
    assert code == 1 and 'put the call under `if __name__ == "__main__":`' in output


UNFLUSHED = """
import sys
import dualplane as dp
from tests.launch.support import skip_warm_imports

class Log:
    def __init__(self):
        self.lines = []
        self.itself = self  # so only the collector can end it

    def __del__(self):
        sys.stdout.writelines(self.lines)

LOG = Log()

def train(ctx):
    LOG.lines.append("written at exit")

if __name__ == "__main__":
    skip_warm_imports()
    dp.run_elastic(train)
"""


def test_a_worker_finalises_what_its_module_made(tmp_path):
    (tmp_path / "train.py").write_text(UNFLUSHED)
    with Job([sys.executable, tmp_path / "train.py"]) as job:
        assert job.wait() == (0, "written at exit")


ON_GPU = """
import os, pathlib, sys, torch
import dualplane as dp
from tests.launch.support import Journal

TOUCHED = {touch}
IMPORTED_BY = os.getpid()

def train(ctx, journal):
    attempt = journal.begin(ctx)
    state = dp.State(ctx, {{"weights": torch.zeros(1000, device=ctx.device)}})
    state.sync()
    state.weights.add_(ctx.all_reduce(torch.ones(1000, device=ctx.device)))
    state.commit()
    state.rollback()  # waits until the commit has left the GPU
    if attempt < 1:
        os.kill(os.getpid(), 9)
    return state.weights.device.type, state.weights.sum().item(), IMPORTED_BY != os.getpid()

if __name__ == "__main__":
    print(dp.run_elastic(train, Journal(pathlib.Path(sys.argv[1]))))
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("touch", "forks"), [("torch.cuda.is_available()", True), ("torch.ones(1).cuda()", False)])
def test_a_module_that_touches_cuda(touch, forks, journal, tmp_path):
    (tmp_path / "train.py").write_text(ON_GPU.format(touch=touch))
    with Job([sys.executable, tmp_path / "train.py", tmp_path]) as job:
        code, output = job.wait(110)
    assert code == 0 and f"('cuda', 2000.0, {forks})" in output, output
