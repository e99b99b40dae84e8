"""What `dualplane doctor` learns of each rank's surroundings, and the faults that follow from that."""

import contextlib
import dataclasses
import ipaddress
import os
import platform
import shutil
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import pydantic
import torch

from dualplane import accelerator
from dualplane._native import HAS_CORE, is_complete
from dualplane._version import __version__
from dualplane.config import Options
from dualplane.context import CommContext, communicator_of
from dualplane.formatting import name_ranks, ranks_by_value
from dualplane.health import liveness
from dualplane.system import lifetime
from dualplane.world import devices

_ENOUGH_SHM = 1 << 30
_NVIDIA_DRIVER = Path("/dev/nvidiactl")


class Facts(pydantic.BaseModel):
    """One rank's surroundings. Every field has a default, since another version may know of fewer."""

    rank: int = 0
    host: str = ""
    network: str = ""  # equal where ranks share a loopback interface
    address: str | None = None  # where gloo would listen
    interfaces: list[str] = []
    nccl_interfaces: str | None = None
    device: str = "cpu"
    gpu: str | None = None
    has_driver: bool = False
    nccl_identity: str | None = None
    versions: dict[str, str | None] = {}
    shm_free: int = 0
    has_extension: bool = True
    data_backend: str = "auto"
    errors: list[str] = []
    planes: dict[str, str] | None = None  # known once a context has opened


@dataclasses.dataclass
class Finding:
    """A fault of some ranks, and its remedy."""

    severity: Literal["error", "warning"]  # with an error, the job cannot run
    check: str
    ranks: list[int]
    problem: str
    fix: str = ""


def gather_facts(rank: int, local_rank: int) -> Facts:
    facts = Facts(rank=rank, host=socket.gethostname(), has_driver=_NVIDIA_DRIVER.exists(), versions=_versions())
    facts.interfaces = [name for _, name in socket.if_nameindex()]
    facts.has_extension = is_complete()
    facts.nccl_interfaces = os.environ.get("NCCL_SOCKET_IFNAME")
    with contextlib.suppress(OSError):
        facts.network = f"{lifetime.BOOT_ID.read_text().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    with contextlib.suppress(OSError):
        facts.shm_free = shutil.disk_usage(lifetime.SHM).free if os.access(lifetime.SHM, os.W_OK) else 0
    with _noting_errors(facts):
        facts.data_backend = Options.resolve().data_backend
    with _noting_errors(facts), liveness.listen() as listener:
        facts.address = listener.getsockname()[0]
    with _noting_errors(facts):
        device = devices.choose_device(None, local_rank, None)
        facts.device = str(device)
        facts.nccl_identity = devices.nccl_identity(device)
        facts.gpu = accelerator.name_of(device) if accelerator.is_gpu(device) else None
    return facts


def planes_of(ctx: CommContext) -> dict[str, str]:
    comm = communicator_of(ctx)
    has_local_peers = any(comm.rank in host and len(host) > 1 for host in comm.hosts)
    control = "gloo"
    if has_local_peers or (comm.size == 1 and comm.options.shared_memory and HAS_CORE):
        control = "shm" if len(comm.hosts) == 1 else "shm+gloo"
    return {"control": control, "data": "gloo" if ctx.data_group is ctx.control_group else "nccl"}


def diagnose(ranks: Sequence[Facts]) -> list[Finding]:
    checks = (_check_settings, _check_versions, _check_interfaces, _check_nccl, _check_shm, _check_extension)
    return [finding for check in checks for finding in check(ranks)]


def require_gpus(ranks: Sequence[Facts]) -> Iterator[Finding]:
    if lacking := [facts.rank for facts in ranks if facts.gpu is None]:
        problem = "--gpu needs a GPU on every rank, but torch finds none."
        fix = (
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and install a CUDA build of torch that suits the driver. "
            "For a job on CPUs, leave --gpu out."
        )
        yield Finding("error", "gpu", lacking, problem, fix)


def _check_settings(ranks: Sequence[Facts]) -> Iterator[Finding]:
    for error in dict.fromkeys(error for facts in ranks for error in facts.errors):
        blamed = [facts.rank for facts in ranks if error in facts.errors]
        if "GLOO_SOCKET_IFNAME" in error:
            fix = "Set GLOO_SOCKET_IFNAME to the interface that joins the hosts."
            yield Finding("error", "interface", blamed, error, fix)
        else:
            yield Finding("error", "settings", blamed, error)


def _check_versions(ranks: Sequence[Facts]) -> Iterator[Finding]:
    for name in ("dualplane", "nccl", "torch", "python"):
        sides = ranks_by_value(facts.versions.get(name) for facts in ranks)
        sides.pop(None, None)
        if len(sides) > 1:
            blamed = sorted(rank for side in sides.values() for rank in side)
            problem = f"Mixed {name} versions: {'; '.join(f'{v} on {name_ranks(r)}' for v, r in sides.items())}."
            fix = f"Install the same {'torch' if name == 'nccl' else name} on every host."
            yield Finding("error" if name in ("dualplane", "nccl") else "warning", "versions", blamed, problem, fix)


def _check_interfaces(ranks: Sequence[Facts]) -> Iterator[Finding]:
    hidden = [facts for facts in ranks if facts.address and ipaddress.ip_address(facts.address).is_loopback]
    if hidden and len({facts.network or facts.host for facts in ranks}) > 1:
        choices = ", ".join(name for name in hidden[0].interfaces if name != "lo")
        problem = f"gloo would listen on loopback ({hidden[0].address}), where no other host can reach it."
        fix = f"Set GLOO_SOCKET_IFNAME to the interface that joins the hosts ({hidden[0].host} has: {choices})."
        yield Finding("error", "interface", [facts.rank for facts in hidden], problem, fix)
    if lost := [facts for facts in ranks if facts.nccl_identity and not _has_nccl_interface(facts)]:
        problem = f"NCCL_SOCKET_IFNAME={lost[0].nccl_interfaces} matches no interface."
        fix = f"Set it to the one that joins the hosts ({lost[0].host} has: {', '.join(lost[0].interfaces)})."
        yield Finding("error", "interface", [facts.rank for facts in lost], problem, fix)


def _has_nccl_interface(facts: Facts) -> bool:
    """NCCL takes a list of prefixes; after `=` they are whole names, and after `^` they are left out."""
    if not (setting := facts.nccl_interfaces):
        return True
    excludes = setting.startswith("^")
    names = setting.removeprefix("^")
    matches = str.__eq__ if names.startswith("=") else str.startswith
    patterns = names.removeprefix("=").split(",")
    return any(any(matches(name, pattern) for pattern in patterns) != excludes for name in facts.interfaces)


def _check_nccl(ranks: Sequence[Facts]) -> Iterator[Finding]:
    wanted = {facts.data_backend for facts in ranks}
    if wanted == {"gloo"}:
        return
    severity: Literal["error", "warning"] = "error" if "nccl" in wanted else "warning"
    effect = "" if "nccl" in wanted else " GPU tensors go through the CPU and gloo, which is slower."
    lacking = [facts.rank for facts in ranks if facts.nccl_identity is None]
    if lacking and ("nccl" in wanted or any(facts.gpu or facts.has_driver for facts in ranks)):
        problem = f"NCCL cannot be used: torch finds no GPU, or was built without NCCL.{effect}"
        fix = "Install a CUDA build of torch that suits the driver, and check CUDA_VISIBLE_DEVICES."
        yield Finding(severity, "nccl", lacking, problem, fix)
    users = ranks_by_value(facts.nccl_identity for facts in ranks)
    if sharing := sorted(rank for gpu, side in users.items() if gpu and len(side) > 1 for rank in side):
        problem = f"Several ranks use one GPU, which NCCL does not allow.{effect}"
        fix = "Start one rank for each GPU (--nproc-per-node=gpu), and check CUDA_VISIBLE_DEVICES."
        yield Finding(severity, "gpu", sharing, problem, fix)


def _check_shm(ranks: Sequence[Facts]) -> Iterator[Finding]:
    if short := [facts for facts in ranks if facts.shm_free < _ENOUGH_SHM]:
        problem = (
            f"/dev/shm has only {min(facts.shm_free for facts in short) >> 20} MiB free. A State needs twice its size "
            "there to outlive its workers, and DataLoader workers and NCCL use it too."
        )
        fix = (
            "Enlarge it: `docker run --shm-size=8g`, an emptyDir with `medium: Memory` in Kubernetes, or "
            "`mount -o remount,size=8g /dev/shm`."
        )
        yield Finding("warning", "shm", [facts.rank for facts in short], problem, fix)


def _check_extension(ranks: Sequence[Facts]) -> Iterator[Finding]:
    if lacking := [facts.rank for facts in ranks if not facts.has_extension]:
        problem = "dualplane's C extensions are not all built, so gloo or Python does their work, much more slowly."
        fix = "Install a C compiler and Python's headers (gcc, python3-dev), and then install dualplane again."
        yield Finding("warning", "extension", lacking, problem, fix)


def _versions() -> dict[str, str | None]:
    nccl = accelerator.nccl_version()
    return {
        "dualplane": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "cuda": accelerator.cuda_version(),
        "nccl": ".".join(map(str, nccl)) if nccl else None,
    }


@contextlib.contextmanager
def _noting_errors(facts: Facts) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        facts.errors.append(str(error))
