"""How much more memory this process can take before the kernel kills something."""

from pathlib import Path

import psutil

from dualplane.errors import ignoring

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# By controller, which version 2 leaves blank: the files of the limit and the usage, and the statistics' prefix.
_NAMES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_bytes() -> int:
    """On the host, and under the limit of each cgroup around the process, as in a container or a SLURM job."""
    rooms = [int(psutil.virtual_memory().available)]
    with ignoring(OSError, ValueError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents) if controllers in _NAMES else ():
                with ignoring(OSError, ValueError, KeyError):  # It is out of sight, or its limit is "max".
                    rooms.append(_room_in(CGROUPS / controllers / group, *_NAMES[controllers]))
    return max(min(rooms), 0)


def _room_in(group: Path, limit: str, usage: str, prefix: str) -> int:
    """The page cache gives way. Shared memory is no part of it."""
    room = int((group / limit).read_text()) - int((group / usage).read_text())
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return room + int(statistics[f"{prefix}active_file"]) + int(statistics[f"{prefix}inactive_file"])
