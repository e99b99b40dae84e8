"""The rules of CONTRIBUTING.md that no linter checks."""

import ast
from collections import Counter

from tests.support.torchrun import ROOT

MOST_FILES = 16
SOURCES = sorted(ROOT.glob("src/**/*.py"))
CLASSES = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)]


def test_every_class_says_what_it_is():
    assert [node.name for node in CLASSES if not (ast.get_docstring(node) or "`")[0].isalpha()] == []


def test_a_class_name_has_one_meaning():
    counts = Counter(node.name.lstrip("_") for node in CLASSES)
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in (*SOURCES, *ROOT.glob("tests/**/*.py")))
    assert [folder for folder, count in counts.items() if count > MOST_FILES] == []
