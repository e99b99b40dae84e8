"""Only a process that can be forked safely serves as a fork server."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.long

PROBE = """
import os, sys
from dualplane.launch.common.forking import find_hazard
{code}
print(find_hazard(-1), end="", flush=True)
os._exit(0)
"""


def hazard_after(code: str, directory) -> str:
    command = [sys.executable, "-c", PROBE.format(code=code)]
    return subprocess.run(command, capture_output=True, text=True, cwd=directory, timeout=60, check=True).stdout


@pytest.mark.parametrize(
    ("code", "hazard"),
    [
        ("log = open('log', 'a')", "None"),
        ("os.environ.pop('OMP_NUM_THREADS', 0); import numpy as np; np.ones((300, 300)) @ np.ones((300, 300))", "None"),
        ("import threading, time; threading.Thread(target=time.sleep, args=[99]).start()", "starts threads"),
        ("import _thread, time; _thread.start_new_thread(time.sleep, (99,))", "starts threads"),
        ("data = open('data', 'w+')", "/data open"),
        ("import socket; connection = socket.socket()", "keeps socket"),
    ],
)
def test_hazards(code, hazard, tmp_path):
    assert hazard in hazard_after(code, tmp_path)


@pytest.mark.gpu(real_only="it asks what torch does to the driver")
@pytest.mark.parametrize(
    ("code", "hazard"),
    [
        ("import torch; torch.cuda.init()", "initialises CUDA"),
        ("import torch; torch.cuda.is_available()", "initialises CUDA"),
        ("os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'; import torch._dynamo; torch.cuda.is_available()", "None"),
    ],
)
def test_cuda_hazards(code, hazard, tmp_path):
    assert hazard_after(code, tmp_path) == hazard
