"""What a worker does under `dualplane verify`: it keeps to scratch directories, and reports each commit's bits."""

import contextlib
import os
import pickle
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from dualplane.codec import Codec, describe, flatten
from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.names import GLOBAL_GENERATORS, Extra, item_of_record
from dualplane.elastic.snapshot import Commit, Record, raw_bytes
from dualplane.elastic.storage import url
from dualplane.elastic.storage.url import Location, Url
from dualplane.errors import EncodeError
from dualplane.system import lifetime

VARIABLE = "DUALPLANE_VERIFY"  # Names the scratch folder, which only this user can enter.
CHECKPOINTS = "checkpoints"  # In that folder: the stand-ins for the script's checkpoint directories.
BOOKKEEPING = "dualplane_"  # Begins the names of items that hold timings, which no two runs share.
_LONGEST_SHOWN = 40


class CommitReport(NamedTuple):
    """One rank's account of the commit that it is about to make."""

    commit: Commit
    memory: str  # The name of the State's memory.
    rank: int
    job_rank: str  # Tells apart the States of a job's subgroups.
    pid: int
    is_restarted_warm: bool
    fingerprints: dict[tuple[str, str], str]  # By item and key.


def is_on() -> bool:
    return bool(os.environ.get(VARIABLE))


def redirect(path: Location, *, claim: bool = False) -> Location:
    """The stand-in for a path in a checkpoint directory; any other path as it is. `claim` declares a directory."""
    if not is_on():
        return path
    root = Path(os.environ[VARIABLE], CHECKPOINTS)
    real = url.real(path)
    if isinstance(real, Path) and real.is_relative_to(root):
        return path
    parts = Path(real.address if isinstance(real, Url) else real)
    for directory in (parts, *parts.parents):
        home = root / xxhash.xxh3_64_hexdigest(os.fsencode(directory))
        if claim:
            home.mkdir(parents=True, exist_ok=True)
        if home.exists():
            return home / directory.name / parts.relative_to(directory)
    return path


@contextlib.contextmanager
def socket_address(scratch: str | Path) -> Iterator[str]:
    """Where `dualplane verify` listens. The folder's own path may be too long for a Unix socket."""
    folder = os.open(scratch, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/probe"
    finally:
        os.close(folder)


def report(commit: Commit, capture: Capture, codec: Codec, rank: int, memory: Path) -> None:
    """Tell `dualplane verify` of a commit, and wait until it lets the commit be made or kills this process."""
    if not is_on():
        return
    fingerprints = {
        (item, key.removeprefix("value")): _fingerprint(codec, leaf)
        for record in (*capture.records, capture.shards())
        if _is_compared(record, rank)
        for item, key, leaf in _leaves(codec, record)
    }
    job_rank = os.environ.get("RANK", "")
    message = CommitReport(commit, memory.name, rank, job_rank, os.getpid(), lifetime.is_restarted_warm(), fingerprints)
    with socket.socket(socket.AF_UNIX) as connection, socket_address(os.environ[VARIABLE]) as address:
        connection.settimeout(None)  # The script may have set a default.
        connection.connect(address)
        connection.sendall(pickle.dumps(message))
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


def _is_compared(record: Record, rank: int) -> bool:
    """A commit holds only the lowest rank's replica of a module, whose buffers may rightly differ on the others."""
    entry = record.entry
    is_spare = rank > 0 and entry.rank is None and entry.kind == "module"
    return not (is_spare or entry.name.startswith(BOOKKEEPING) or item_of_record(entry.name)[1] is Extra.LAYOUT)


def _leaves(codec: Codec, record: Record) -> list[tuple[str, str, Any]]:
    """Each leaf's item, key and value. Skeletons will not do: they also tell order, sharing and memory layout."""
    name = record.entry.name
    state = codec.join(record.entry.skeleton, record.tensors)
    if record.entry.kind == "shards":
        return [(item, path, piece) for (item, path, _), piece in state.items()]
    if name == GLOBAL_GENERATORS:
        return [(name, key, generator) for key, generator in state.items()]
    try:
        tree = flatten(state)
    except EncodeError:  # Its keys have no order that two runs share.
        return [(name, "", state)]
    return [(name, path, leaf) for path, leaf in zip(tree.paths(), tree.leaves, strict=True)]


def _fingerprint(codec: Codec, leaf: Any) -> str:
    """A short text that is equal for equal bits: a small value itself, else its description and a digest."""
    is_small = type(leaf) in (str, int) and len(leaf if type(leaf) is str else hex(leaf)) <= _LONGEST_SHOWN
    if is_small or leaf is None or type(leaf) in (bool, float):
        return repr(leaf)
    skeleton, tensors, _ = codec.split_canonical(leaf)
    is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and len(tensors) == 1
    digest = xxhash.xxh3_64(b"" if is_dense else skeleton)
    for tensor in tensors:
        digest.update(raw_bytes(tensor))
    return f"{describe(leaf)} #{digest.hexdigest()}"
