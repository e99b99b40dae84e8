"""The rules of CONTRIBUTING.md that no linter checks."""

import ast
from collections import Counter

from tests.conftest import GPU_PARTS
from tests.support.torchrun import ROOT

MOST_FILES = 16
SOURCES = sorted(ROOT.glob("src/**/*.py"))
CLASSES = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)]


def test_every_class_has_a_docstring_that_starts_with_no_argument():
    assert [node.name for node in CLASSES if not (ast.get_docstring(node) or "`")[0].isalpha()] == []


def test_a_class_name_has_one_meaning():
    counts = Counter(node.name.lstrip("_") for node in CLASSES)
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in (*SOURCES, *ROOT.glob("tests/**/*.py")))
    assert [folder for folder, count in counts.items() if count > MOST_FILES] == []


def test_the_parts_of_the_gpu_tests_exist():
    assert [place for places in GPU_PARTS.values() for place in places if not (ROOT / "tests" / place).exists()] == []


def test_the_tests_mirror_the_source():
    folders = {str(path.parent.relative_to(ROOT / "tests")) for path in ROOT.glob("tests/*/**/test_*.py")}
    assert {folder for folder in folders if not (ROOT / "src/dualplane" / folder).is_dir()} == {"examples", "stacks"}
