"""The process groups of a context."""

import threading
import time
from datetime import timedelta
from unittest.mock import Mock

import torch.distributed as dist

from dualplane import _torch
from dualplane.world.groups import Groups
from dualplane.world.job_spec import JobSpec


def test_a_communicator_that_waits_in_the_store_does_not_hold_up_another(monkeypatch):
    """In a ring, each rank fetches one communicator's id while it posts another's."""
    monkeypatch.setattr(_torch, "make_nccl_group", lambda store, *rest: store)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=timedelta(seconds=20))
    groups = Groups(JobSpec(server.clone(), 0, range(2)), "ring", 20, Mock())
    incoming, outgoing = groups.make_private_nccl("1-0", 1, 2), groups.make_private_nccl("0-1", 0, 2)
    fetched = []
    fetcher = threading.Thread(target=lambda: fetched.append(incoming.get("id")))
    fetcher.start()
    time.sleep(0.1)
    outgoing.set("id", "mine")
    server.set("ring/private-nccl/1-0/id", "theirs")
    fetcher.join()
    assert fetched == [b"theirs"]
