import os
import signal

import pytest
import torch
from hypothesis import settings

from dualplane.testing import _processes

# Ranks are forked from one warm server, so what they all need is imported only once.
_processes.PRELOAD += [
    "pytest",
    "hypothesis",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "dualplane.autograd",
    "dualplane.ddp",
    "dualplane.elastic.state",
    "dualplane.loader",
]
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts background jobs with Ctrl-C ignored, and every process of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device and NCCL"))
