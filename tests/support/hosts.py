"""Test hosts: each has its own network, hostname and /dev/shm, and they meet on a bridge that leads nowhere else.

    with Network(2) as net:
        job = net[0].start([sys.executable, "script.py"])   # a command on host 0
        net[1].enter()                                      # in a forked worker, before it opens a socket
        net.partition([0], [1])

The namespaces have no names. Each is held by an idle process that ends when its owner does, so nothing can clash
or be left behind.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.torchrun import Job, kill_all, read_processes

_CLONE_FS = 0x200


class Traffic(NamedTuple):
    """What has crossed a host's interface, headers included."""

    sent: int
    received: int
    packets_sent: int
    packets_received: int


@dataclasses.dataclass(frozen=True)
class Host:
    """One test host. It can be pickled and passed to workers."""

    index: int
    holder: int  # the process that keeps its namespaces alive

    @property
    def name(self) -> str:
        return f"host{self.index}"

    @property
    def address(self) -> str:
        return _address(self.index)

    @property
    def env(self) -> dict[str, str]:
        return {"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "eth0"}

    @property
    def shm(self) -> Path:
        """The host's /dev/shm, as seen from outside it."""
        return Path(f"/proc/{self.holder}/root/dev/shm")

    def command(self, command: Sequence[object], cwd: Path | str | None = None) -> list[str]:
        """The command line that runs `command` on this host, as the same process."""
        enter = ["nsenter", f"--target={self.holder}", "--net", "--mount", "--uts", f"--wd={cwd or os.getcwd()}"]
        return [*enter, *map(str, command)]

    def start(
        self, command: Sequence[object], *, env: Mapping[str, str] | None = None, cwd: Path | str | None = None
    ) -> Job:
        return Job(self.command(command, cwd), env={**self.env, **(env or {})})

    def enter(self) -> None:
        """Move the calling thread, and those that it starts later, to this host. Open sockets stay where they were."""
        libc = ctypes.CDLL(None, use_errno=True)
        directory = os.getcwd()
        _check(libc.unshare(_CLONE_FS))
        for kind in ("net", "uts", "mnt"):
            with open(f"/proc/{self.holder}/ns/{kind}", "rb") as namespace:
                _check(libc.setns(namespace.fileno(), 0))
        os.chdir(directory)
        os.environ.update(self.env)

    def traffic(self) -> Traffic:
        lines = Path(f"/proc/{self.holder}/net/dev").read_text().splitlines()
        counts = next(line.split(":")[1].split() for line in lines if line.strip().startswith("eth0:"))
        return Traffic(int(counts[8]), int(counts[0]), int(counts[9]), int(counts[1]))

    def pids(self) -> list[int]:
        """The live processes on this host."""
        return _residents(self.holder)


class Network:
    """`count` hosts on one bridge. Skips the test where namespaces cannot be made.

    `delay_ms` delays each host's link in both directions, so a round trip between two hosts takes four times that.
    `shm_size` is the size of each /dev/shm, as `mount -o size=` takes it.
    """

    def __init__(self, count: int, *, delay_ms: float = 0, shm_size: str = "4g") -> None:
        _require("unshare", "nsenter", "ip", *(["vde_switch", "wirefilter"] if delay_ms else []))
        if subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
            pytest.skip("this user may not make network and mount namespaces")
        with contextlib.ExitStack() as cleanup:
            self._directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
            self._switch = cleanup.enter_context(_namespaces("ip link add br0 type bridge && ip link set br0 up"))
            self._write_names(count)
            self.hosts = [Host(i, cleanup.enter_context(_namespaces(self._boot(i, shm_size)))) for i in range(count)]
            for host in self.hosts:
                self._plug_in(host, delay_ms)
            self._cleanup = cleanup.pop_all()

    def partition(self, *sides: Sequence[int]) -> None:
        """Silently drop every packet between hosts of different sides."""
        _require("nft")
        for side in sides:
            others = ", ".join(_address(index) for other in sides if other is not side for index in other)
            chain = f"chain input {{ type filter hook input priority 0; ip saddr {{ {others} }} drop; }}"
            for index in side:
                _run(self[index].holder, "nft -f -", f"table ip partition {{\n{chain}\n}}\n")

    def throttle(self, index: int, rate: str) -> None:
        """Limit what a host sends, to a `rate` such as "8mbit"."""
        _require("tc")
        _run(self[index].holder, f"tc qdisc replace dev eth0 root tbf rate {rate} burst 64kb latency 10ms")

    def heal(self) -> None:
        """End every partition."""
        for host in self.hosts:
            _run(host.holder, "nft flush ruleset")

    def vanish(self, index: int) -> None:
        """Cut a host's power: its peers get no reset, and its processes and /dev/shm are gone."""
        _run(self._switch, f"ip link set port{index} down")
        kill_all(self[index].pids)
        _run(self[index].holder, "find /dev/shm -mindepth 1 -delete")

    def restore(self, index: int) -> None:
        """Plug a vanished host in again."""
        _run(self._switch, f"ip link set port{index} up")

    def close(self) -> None:
        """Kill every process on the hosts, and drop the hosts."""
        self._cleanup.close()

    def __getitem__(self, index: int) -> Host:
        return self.hosts[index]

    def __len__(self) -> int:
        return len(self.hosts)

    def __enter__(self) -> Network:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write_names(self, count: int) -> None:
        # torch's store looks callers up by their IPv4-mapped address, and warns if it finds no name.
        names = "".join(f"{_address(i)} host{i}\n::ffff:{_address(i)} mapped{i}\n" for i in range(count))
        (self._directory / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n{names}")

    def _boot(self, index: int, shm_size: str) -> str:
        return (
            f"echo host{index} > /proc/sys/kernel/hostname && mount --bind {self._directory}/hosts /etc/hosts"
            f" && mount -t tmpfs -o size={shm_size} tmpfs /dev/shm"
        )

    def _plug_in(self, host: Host, delay_ms: float) -> None:
        port = f"port{host.index}"
        cable = f"link add {port} type veth peer name eth0 address {_mac(host.index)} netns {host.holder}"
        _run(self._switch, "ip -batch -", f"{cable}\nlink set {port} master br0 up\n")
        # Fixed neighbours: with ARP, a lost host would soon be reported as unreachable instead of staying silent.
        peers = [f"neigh add {peer.address} lladdr {_mac(peer.index)} dev eth0" for peer in self.hosts if peer != host]
        setup = ["link set lo up", f"addr add {host.address}/16 dev eth0", "link set eth0 addrgenmode none"]
        _run(host.holder, "ip -batch -", "\n".join([*setup, "link set eth0 up", *peers, ""]))
        if delay_ms:
            self._delay(host.index, delay_ms)

    def _delay(self, index: int, delay_ms: float) -> None:
        """Put a wirefilter between a host's port and the bridge."""
        near, far, side, hub = f"near{index}", f"far{index}", f"side{index}", self._directory / f"hub{index}"
        quiet = "</dev/null >/dev/null 2>&1"
        script = f"""
            ip tuntap add {near} mode tap && ip tuntap add {far} mode tap && ip link add {side} up type bridge
            ip link set port{index} master {side} && ip link set {near} master {side} up
            ip link set {far} master br0 up
            vde_switch --daemon --hub --tap {near} --sock {hub} {quiet}
            timeout 10 sh -c 'until [ -S {hub}/ctl ]; do sleep 0.01; done'
            setsid -f sh -c 'sleep infinity | wirefilter -v {hub}:tap://{far} -d {delay_ms}' {quiet}
            timeout 10 sh -c 'until bridge link show dev {far} | grep -q forwarding; do sleep 0.01; done'
        """
        _run(self._switch, script)


def _address(index: int) -> str:
    return f"198.18.{(index + 1) // 256}.{(index + 1) % 256}"  # the range that RFC 2544 sets aside for tests


def _mac(index: int) -> str:
    return f"02:00:00:00:{index // 256:02x}:{index % 256:02x}"


def _require(*programs: str) -> None:
    if missing := [program for program in programs if shutil.which(program) is None]:
        pytest.skip(f"test hosts need {', '.join(missing)}")


def _check(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _run(holder: int, script: str, stdin: str = "") -> None:
    command = ["nsenter", f"--target={holder}", "--net", "--mount", "sh", "-ec", script]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise RuntimeError(f"{script!r} failed on a test host: {done.stderr}")


def _residents(holder: int) -> list[int]:
    network = os.readlink(f"/proc/{holder}/ns/net")
    return [pid for pid, link in read_processes("ns/net", os.readlink) if link == network and pid != holder]


@contextlib.contextmanager
def _namespaces(setup: str) -> Iterator[int]:
    """Make namespaces, run `setup` in them, and yield the id of the process that holds them."""
    command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", f"{setup} && echo ready && exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as holder:
        if (answer := holder.stdout.readline()) != "ready\n":
            pytest.skip(f"cannot set up a test host: {answer.strip()}")
        try:
            yield holder.pid
        finally:
            try:
                kill_all(lambda: _residents(holder.pid))
            finally:
                holder.kill()
