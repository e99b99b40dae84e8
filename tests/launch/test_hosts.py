"""The test hosts really are apart, since every multi-host test relies on that."""

import socket
import subprocess
import sys

import pytest

from tests.support.hosts import Host, Network

pytestmark = [pytest.mark.long, pytest.mark.netns]

KNOCK = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], 9), timeout=0.3)
except OSError as error:
    print(type(error).__name__, end="")
"""


def knock(source: Host, target: Host) -> str:
    """How a connection to a closed port fails: refused by a live host, timed out by a silent one."""
    command = source.command([sys.executable, "-S", "-c", KNOCK, target.name])
    return subprocess.run(command, capture_output=True, text=True, timeout=20).stdout


def test_hosts_have_their_own_name_and_memory():
    with Network(2) as net:
        with net[0].start(["sh", "-c", "uname -n > /dev/shm/name"]) as job:
            assert job.wait().returncode == 0
        assert (net[0].shm / "name").read_text() == "host0\n"
        assert list(net[1].shm.iterdir()) == []
    assert socket.gethostname() != "host0"


def test_partitions_and_lost_hosts_are_silent():
    with Network(3) as net:
        net.partition([0], [1, 2])
        assert knock(net[0], net[1]) == "TimeoutError"
        assert knock(net[1], net[2]) == "ConnectionRefusedError"
        net.heal()
        before = net[0].traffic()
        assert knock(net[0], net[1]) == "ConnectionRefusedError"
        assert net[0].traffic().sent > before.sent
        with net[1].start(["sleep", "60"]) as job:
            job.until(net[1].pids)
            net.vanish(1)
            assert job.wait().returncode == -9
        assert knock(net[0], net[1]) == "TimeoutError"
