"""One part of a commit as a safetensors file."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import safetensors
import torch
import xxhash
from torch import Tensor

from dualplane.codec import Spec
from dualplane.codec.paths import describe_tensor
from dualplane.codec.pool import FEW_TENSORS
from dualplane.elastic.disk.manifest import FileInfo, ItemInfo
from dualplane.elastic.snapshot import HOST_CODEC, Commit, CommitPart, Record, raw_bytes
from dualplane.elastic.storage import files
from dualplane.elastic.storage.requests import StoreError
from dualplane.elastic.storage.thread import note_progress
from dualplane.elastic.storage.url import Location, Url
from dualplane.errors import StateError, raise_if_interruption

CHUNK_BYTES = 1 << 20
_PIECE_BYTES = 16 << 20
_LONGEST_HEADER = 100_000_000  # That safetensors opens.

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


def write(path: Location, part: CommitPart) -> FileInfo:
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
    if len(header) > _LONGEST_HEADER:
        raise StateError(f"its {len(ordered)} tensors make a file that could not be read again. Stack them into fewer")
    hasher = xxhash.xxh3_128()
    checksums: dict[str, str] = {}

    def hashed(piece: memoryview) -> memoryview:
        hasher.update(piece)
        return piece

    def pieces_of(key: str, tensor: Tensor) -> list[memoryview]:
        data = raw_bytes(tensor)
        if isinstance(path, Url):
            checksums[key] = xxhash.xxh3_64_hexdigest(data)
        return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]

    body = itertools.chain.from_iterable(pieces_of(key, tensor) for key, _, tensor in ordered)
    files.stream(path, len(header) + size, map(hashed, itertools.chain([memoryview(header)], body)))
    if isinstance(path, Path):
        with _reading(path):  # A file that does not open must not replace a good one.
            safetensors.safe_open(path, framework="numpy")
    return FileInfo(
        name=path.name,
        size=len(header) + size,
        checksum=hasher.hexdigest(),
        author=part.author,
        items=[ItemInfo.of(record.entry, names) for record, names in zip(part.records, keys, strict=True)],
        tensor_checksums=checksums,
    )


def verify(folder: Location, info: FileInfo) -> None:
    """Compare a file with its size and checksum, which in a store is left to `read`'s download. Raises StateError."""
    path = folder / info.name
    with _reading(path):
        if (size := files.size_of(path)) != info.size or (isinstance(path, Path) and not path.is_file()):
            raise ValueError(f"it has {size} bytes, not {info.size}")
        if isinstance(path, Path):
            _require_checksum(path, xxhash.xxh3_128(), 0, size, info.checksum)


def read(folder: Location, info: FileInfo, commit: Commit, unneeded: Collection[str] = ()) -> CommitPart:
    """Map the tensors of `info`'s items, in a file that has been verified. Raises StateError.

    The tensors whose keys are `unneeded` may not be downloaded, and must not be looked at.
    """
    path = folder / info.name
    with _reading(path), contextlib.ExitStack() as stack:
        if isinstance(path, Url):
            path = _download(path, info, unneeded, stack.enter_context(files.scratch_file(info.size)))
        file = stack.enter_context(safetensors.safe_open(path, framework="pt"))
        records = []
        for item in info.items:
            entry = item.entry()
            specs = HOST_CODEC.specs(entry.skeleton)
            tensors = [_typed(file.get_tensor(key), spec) for key, spec in zip(item.tensors, specs, strict=True)]
            records.append(Record(entry, specs, tensors))
    return CommitPart(commit, info.author, records, is_shards=info.name.startswith("shards"))


def _download(url: Url, info: FileInfo, unneeded: Collection[str], copy: Path) -> Path:
    """Make a verified copy of a file, with holes for the tensors that are not needed."""
    wanted = {key for item in info.items for key in item.tensors}.difference(unneeded)
    if not wanted < info.tensor_checksums.keys():
        files.download(url, [(0, info.size)], copy)
        _require_checksum(copy, xxhash.xxh3_128(), 0, info.size, info.checksum)
        return copy
    start = 8 + int.from_bytes(url.read_range(0, 8), "little")
    if start > min(info.size, _LONGEST_HEADER):
        raise ValueError("its header is too long")
    files.download(url, [(0, start)], copy)
    table = json.loads(copy.read_bytes()[8:])
    spans = {key: (start + table[key]["data_offsets"][0], start + table[key]["data_offsets"][1]) for key in wanted}
    if any(end > info.size for _, end in spans.values()):
        raise ValueError("a tensor lies beyond its end")
    os.truncate(copy, info.size)
    files.download(url, spans.values(), copy)
    for key, span in spans.items():
        _require_checksum(copy, xxhash.xxh3_64(), *span, info.tensor_checksums[key])
    return copy


def _require_checksum(
    path: Path, hasher: xxhash.xxh3_64 | xxhash.xxh3_128, start: int, end: int, expected: str
) -> None:
    chunk = memoryview(bytearray(min(CHUNK_BYTES, end - start)))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while count := file.readinto(chunk[: end - file.tell()]):
            hasher.update(chunk[:count])
            note_progress(path)
    if hasher.hexdigest() != expected:
        raise ValueError("it does not match its checksum")


@contextlib.contextmanager
def _reading(path: Location) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except OSError as error:
        raise_if_interruption(error)
        raise StateError(f"{path} cannot be read: {error.strerror or error}") from error
    except Exception as error:
        raise_if_interruption(error)
        raise StateError(f"{path} is damaged: {error!s:.300}") from error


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
