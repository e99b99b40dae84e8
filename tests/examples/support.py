"""Find the examples, and make small image folders for them."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import signal
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from tests.support.torchrun import ROOT, Job

EXAMPLES = ROOT / "examples"


@cache
def import_example(folder: str, module: str = "main") -> ModuleType:
    """Import a script as its neighbours would. Each folder has a `main`, so those get the folder's name."""
    name = folder if module == "main" else module
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, EXAMPLES / folder / f"{module}.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(EXAMPLES / folder)
            spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def write_folders(root: Path, train: int, val: int, classes: tuple[str, ...] = ("red", "green", "blue")) -> Path:
    """Noisy pictures, each strongest in the colour channel of its class."""
    from PIL import Image

    generator = np.random.default_rng(0)
    for split, count in [("train", train), ("val", val)]:
        for number in range(count):
            label = number % len(classes)
            pixels = generator.integers(0, 100, (20, 24, 3), dtype=np.uint8)
            pixels[..., label % 3] += 150
            (root / split / classes[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / split / classes[label] / f"{number}.png")
    return root


def kill_worker(job: Job, rank: int) -> None:
    os.kill(json.loads(re.findall(r"worker pids (\[.*\])", job.output)[-1])[rank], signal.SIGKILL)
