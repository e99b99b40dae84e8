"""The pytest plugin of `make test-sanitized`. It stops a run that would not test the sanitized build."""

import importlib
import re
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]


def pytest_sessionstart():
    """Goes by the sources, since an extension that fails to build is left out with no error."""
    sources = "".join(path.read_text() for path in (PROJECT / "src").rglob("*.c"))
    names = re.findall(r"PyInit_(\w+)", sources)
    if not names:
        raise pytest.UsageError("the sources define no extension")
    for name in names:
        try:
            file = Path(importlib.import_module(f"dualplane._native.{name}").__file__).resolve()
        except ImportError as error:
            raise pytest.UsageError(f"the extension {name} did not load: {error}") from error
        is_instrumented = all(symbol in file.read_bytes() for symbol in (b"__asan_report", b"__ubsan_handle"))
        if not (is_instrumented and file.is_relative_to(PROJECT / "build" / "sanitized")):
            raise pytest.UsageError(f"{file} is loaded, and it is not the sanitized build")
