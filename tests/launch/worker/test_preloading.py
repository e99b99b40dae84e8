"""Which imports a worker reports, and which of those a fork server makes."""

import subprocess
import sys

import pytest

SETUP = """\
import logging, os, random, sys
from dualplane.launch.common.messages import Libraries, ScriptRequest
from dualplane.launch.worker.import_watcher import ImportWatcher
from dualplane.launch.worker.preloading import Preloader

def try_in_a_copy(request):
    if pid := os.fork():
        return os.waitpid(pid, 0)
    try:
        Preloader().load(request)
        print(request.statement.module, flush=True)
    finally:
        os._exit(0)

folder = os.path.abspath("site")
sys.path.append(folder)
libraries = Libraries((folder, sys.base_prefix, sys.prefix, *sys.modules["dualplane"].__path__), "app", "lazy")
ImportWatcher([], ScriptRequest(None, {}, libraries, True), try_in_a_copy).start()
"""
FILES = {
    "own.py": "import plain",
    "site/app.py": "import plain",
    "site/plain.py": "",
    "site/other.py": "import plain",
    "site/lazy.py": "",
    "site/eager.py": "def step():\n    import lazy",
    "site/draws.py": "import random; random.random()",
    "site/logs.py": "import logging; logging.basicConfig()",
}


@pytest.mark.parametrize(
    ("script", "preloaded"),
    [
        ("import json, own, other, plain", "plain other"),
        ("import app", "plain"),
        ("import importlib; importlib.import_module('other')", "other"),
        ("import eager; eager.step()", "eager lazy"),
        ("import eager; os.environ['OTHER'] = '1'; eager.step()", "eager lazy"),
        ("import eager; os.environ['TORCHDYNAMO_DISABLE'] = '1'; eager.step()", "eager"),
        ("import draws", "draws"),
        ("random.seed(0); import plain, draws", "plain"),
        ("import logs", ""),
        ("import plain; plain.load = lambda: 0; import other", "plain"),
        ("import plain; sys.modules['blocked'] = None; import other", "plain"),
    ],
)
def test_what_is_preloaded(script, preloaded, tmp_path):
    (tmp_path / "site").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    result = subprocess.run(
        [sys.executable, "-c", SETUP + script], cwd=tmp_path, capture_output=True, text=True, timeout=30, check=False
    )
    assert (result.returncode, result.stdout.split()) == (0, preloaded.split()), result.stderr
