"""`Script` and `print_uncaught` do what `python` does, which each case asks too."""

import py_compile
import subprocess
import sys
import zipapp

import pytest

PROGRAM = """\
import pickle, sys, __main__
class Point: pass
print(sorted(globals()), __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
print(sys.argv, sys.orig_argv[1:], sys.path[0], vars(__main__) is globals(), pickle.loads(pickle.dumps(Point)))
def fail():
    raise ValueError("bad")
fail()
"""
RUNNER = """\
import sys
from dualplane.launch.worker.script import Script, print_uncaught
def run(script, sys=sys, print_uncaught=print_uncaught):
    script.enter()
    try:
        script.execute()
    except Exception as error:
        error.__traceback__ = error.__traceback__.tb_next
        print_uncaught(error)
        sys.exit(1)
run(Script(sys.argv[1], sys.argv[2:]))
"""


@pytest.mark.parametrize(
    "target",
    ["app/train.py", "./link.py", "train.pyc", "app", "app.pyz", "broken.py", "-m app.train", "-m app", "-m no"],
)
def test_a_script_runs_as_under_python(target, tmp_path):
    (tmp_path / "app").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(PROGRAM)
    (tmp_path / "link.py").symlink_to("app/train.py")
    (tmp_path / "broken.py").write_text("print(1)\nif x = 1: pass\n")
    py_compile.compile(tmp_path / "app/train.py", tmp_path / "train.pyc")
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")

    def run(*words):
        command = [sys.executable, "-u", *words, "--flag", "a b"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30, check=False)
        return result.returncode, result.stdout, result.stderr

    *flag, name = target.split()
    assert run("-c", RUNNER, "module" if flag else "file", name) == run(*flag, name)
