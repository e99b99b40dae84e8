"""One part of a commit as a safetensors file."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import safetensors
import torch
import xxhash
from torch import Tensor

from dualplane.codec import Spec
from dualplane.codec.paths import describe_tensor
from dualplane.codec.pool import FEW_TENSORS
from dualplane.elastic.disk.manifest import FileInfo, ItemInfo
from dualplane.elastic.disk.thread import note_progress
from dualplane.elastic.snapshot import HOST_CODEC, Commit, CommitPart, Record, raw_bytes
from dualplane.errors import StateError, raise_if_interruption

CHUNK_BYTES = 1 << 20
_PIECE_BYTES = 16 << 20
FLUSH_BYTES = 1 << 30  # So that a long write keeps showing that it is not stuck.

# What every supported release of safetensors knows. Any other dtype is stored as bytes, with one more dimension.
_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}


def file_name(commit: Commit, shards_of: int | None) -> str:
    return f"{'state' if shards_of is None else f'shards-{shards_of}'}-{commit.id}.safetensors"


def write(path: Path, part: CommitPart) -> FileInfo:
    """Write and flush the file. The library's own writer would hold the GIL, and so training, until it was done."""
    keys = _keys(part.records)
    tensors = zip([key for record in keys for key in record], part.specs, part.tensors, strict=True)
    ordered = sorted(tensors, key=lambda one: -one[1].dtype.itemsize)  # So that each is aligned with no padding.
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for key, spec, _ in ordered:
        dtype, shape = _stored(spec)
        table[key] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [size, size + spec.nbytes]}
        size += spec.nbytes
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % 64)
    header = len(header).to_bytes(8, "little") + header
    with path.open("wb") as file:
        checksum = _stream(file, itertools.chain([memoryview(header)], (raw_bytes(one) for _, _, one in ordered)))
    _require_readable(path, len(ordered))
    items = [ItemInfo.of(record.entry, names) for record, names in zip(part.records, keys, strict=True)]
    return FileInfo(name=path.name, size=len(header) + size, checksum=checksum, author=part.author, items=items)


def verify(folder: Path, info: FileInfo) -> None:
    """Compare a file with its size and checksum. Raises StateError."""
    with _reading(folder / info.name) as path:
        size = path.stat().st_size
        if size != info.size or not path.is_file():
            raise ValueError(f"it has {size} bytes, not {info.size}")
        hasher = xxhash.xxh3_128()
        chunk = memoryview(bytearray(CHUNK_BYTES))
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(chunk):
                hasher.update(chunk[:count])
                note_progress(path)
        if hasher.hexdigest() != info.checksum:
            raise ValueError("it does not match its checksum")


def read(folder: Path, info: FileInfo, commit: Commit) -> CommitPart:
    """Map the tensors of a file that has been verified. Raises StateError."""
    with _reading(folder / info.name) as path, safetensors.safe_open(path, framework="pt") as file:
        records = []
        for item in info.items:
            entry = item.entry()
            specs = HOST_CODEC.specs(entry.skeleton)
            tensors = [_typed(file.get_tensor(key), spec) for key, spec in zip(item.tensors, specs, strict=True)]
            records.append(Record(entry, specs, tensors))
    return CommitPart(commit, info.author, records, is_shards=info.name.startswith("shards"))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise_if_interruption(error)
        raise StateError(f"{path} cannot be read: {error.strerror or error}") from error
    except Exception as error:
        raise_if_interruption(error)
        raise StateError(f"{path} is damaged: {error!s:.300}") from error


def _stream(file: BinaryIO, buffers: Iterable[memoryview]) -> str:
    """Write the buffers end to end and flush them. Returns their checksum."""
    hasher = xxhash.xxh3_128()
    unflushed = 0
    for buffer in buffers:
        for start in range(0, len(buffer), _PIECE_BYTES):
            piece = buffer[start : start + _PIECE_BYTES]
            hasher.update(piece)
            file.write(piece)
            unflushed += len(piece)
            note_progress(file.name)
            if unflushed >= FLUSH_BYTES:
                os.fsync(file.fileno())
                unflushed = 0
    file.flush()
    os.fsync(file.fileno())
    return hasher.hexdigest()


def _require_readable(path: Path, count: int) -> None:
    """safetensors limits the size of a header, and a file that it refuses must not replace a good one."""
    try:
        safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise StateError(
            f"its {count} tensors make a file that could not be read again ({error}). Stack them into fewer"
        ) from error


def _stored(spec: Spec) -> tuple[torch.dtype, tuple[int, ...]]:
    return (spec.dtype, spec.shape) if spec.dtype in _DTYPES else (torch.uint8, (*spec.shape, spec.dtype.itemsize))


def _typed(stored: Tensor, spec: Spec) -> Tensor:
    if (stored.dtype, stored.shape) != _stored(spec):
        found, expected = (describe_tensor(one.dtype, one.shape) for one in (stored, spec))
        raise ValueError(f"it holds {found} where the manifest has {expected}")
    if spec.nbytes == 0:
        return torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
    return stored if stored.dtype == spec.dtype else stored.view(spec.dtype).view(spec.shape)


def _keys(records: list[Record]) -> list[list[str]]:
    """Readable, distinct keys such as `model.fc.weight`."""
    taken: set[str] = {"__metadata__"}
    keys = []
    for entry, specs, _ in records:
        may_have_pool = len(specs) > FEW_TENSORS and specs[-1].dtype is torch.uint8  # Too many leaves to go through.
        is_named = specs and not may_have_pool
        paths = {index: path for path, index in reversed(HOST_CODEC.outline(entry.skeleton))} if is_named else {}
        owner = entry.name if entry.rank is None or entry.kind == "shards" else f"{entry.name}@{entry.rank}"
        names = []
        for index in range(len(specs)):
            name = dotted(owner, paths.get(index, ""))
            while name in taken:
                name += f"#{index}"
            taken.add(name)
            names.append(name)
        keys.append(names)
    return keys


def dotted(owner: str, path: str) -> str:
    """`model.fc.weight` for `model` and `value['fc.weight']`."""
    return ".".join([owner, *re.findall(r"[\w-]+", path.removeprefix("value"), re.ASCII)])
