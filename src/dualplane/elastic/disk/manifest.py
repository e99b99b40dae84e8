"""A checkpoint's manifest: everything but the tensors, as checksummed JSON. Nothing in one is taken on trust."""

from __future__ import annotations

import base64
import json
from typing import Annotated, Any, Literal

import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dualplane._version import __version__
from dualplane.codec import format_of
from dualplane.elastic.items.references.merging import NO_MOVES
from dualplane.elastic.snapshot import Commit, Entry, Sharded
from dualplane.errors import StateError, raise_if_interruption

FORMAT = "dualplane-checkpoint"
VERSION = 2  # The newest that can be read. A checkpoint is written in the oldest that can hold it.
FILE_NAME = r"(state|shards-\d+)-[0-9a-f]{16}\.safetensors"

Count = Annotated[int, Field(ge=0, lt=2**63)]


class NewerFormatError(StateError):
    """The error for a later release's checkpoint. An older one must not take its place: pruning would lose it."""


class _StrictModel(BaseModel):
    """The base of a manifest's sections."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class ShardedInfo(_StrictModel):
    """A `Sharded`, as it is stored."""

    path: str
    dtype: str
    shape: tuple[Count, ...]
    placements: tuple[Count | None, ...]


class ItemInfo(_StrictModel):
    """An `Entry`, as it is stored."""

    name: str
    rank: Count | None
    kind: Literal["value", "generator", "object", "module", "optimizer", "shards"]
    fit: str
    skeleton: str  # In base64.
    tensors: list[str]  # The key in the safetensors file of each tensor that the skeleton describes.
    sharded: list[ShardedInfo]
    spread: Literal["", "varies", "partition"] = ""
    common: str = ""
    stage: Count | None = None
    moves: str = ""

    @classmethod
    def of(cls, entry: Entry, tensors: list[str]) -> ItemInfo:
        sharded = [ShardedInfo(**one._asdict()) for one in entry.sharded]
        skeleton = base64.b64encode(entry.skeleton).decode()
        return cls(**{**entry._asdict(), "skeleton": skeleton, "tensors": tensors, "sharded": sharded})

    def entry(self) -> Entry:
        sharded = tuple(Sharded(**dict(one)) for one in self.sharded)
        skeleton = base64.b64decode(self.skeleton, validate=True)
        return Entry(**{**self.model_dump(exclude={"tensors"}), "skeleton": skeleton, "sharded": sharded})

    @property
    def version(self) -> int:
        """The oldest format that can hold it."""
        is_old = self.name.isidentifier() and not self.spread and self.moves in ("", NO_MOVES) and self.stage is None
        return format_of(base64.b64decode(self.skeleton[:4])) if is_old else 2


class FileInfo(_StrictModel):
    """One safetensors file, and the items in it."""

    name: Annotated[str, Field(pattern=f"^{FILE_NAME}$")]
    size: Count
    checksum: str
    author: Count
    items: list[ItemInfo]
    tensor_checksums: dict[str, str] = {}  # By key, for a reader in a store that needs only some.


class Manifest(_StrictModel):
    """A checkpoint's commit and files."""

    commits: Count
    time: Annotated[float, Field(ge=0, lt=2**37)]
    id: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    world_size: Annotated[int, Field(ge=1, le=2**24)]
    saved_as: str | None
    written_by: str
    run: str | None = None
    state: FileInfo
    shards: list[FileInfo]

    @classmethod
    def of(cls, commit: Commit, state: FileInfo, shards: list[FileInfo], run: str) -> Manifest:
        return cls(
            commits=commit.number,
            time=commit.time,
            id=commit.id,
            world_size=commit.world_size,
            saved_as=commit.name,
            written_by=f"dualplane {__version__}",
            run=run,
            state=state,
            shards=shards,
        )

    @property
    def commit(self) -> Commit:
        return Commit(self.commits, self.time, self.id, self.world_size, self.saved_as)

    def dump(self) -> bytes:
        version = max((item.version for file in (self.state, *self.shards) for item in file.items), default=1)
        return wrap(self.model_dump(mode="json", exclude_defaults=True), version)

    @classmethod
    def parse(cls, data: bytes) -> Manifest:
        """Raises StateError, whose text goes on from the name of the file."""
        try:
            outer = json.loads(data)
            if not isinstance(outer, dict) or outer.get("format") != FORMAT or type(outer.get("version")) is not int:
                raise StateError("is not a dualplane manifest")
            if outer["version"] > VERSION:
                raise NewerFormatError(
                    f"has format version {outer['version']}, which is newer than dualplane {__version__} can read "
                    f"(version {VERSION}). Upgrade dualplane."
                )
            content = _canonical(outer.get("content"))
            if outer["version"] < 1 or outer.get("checksum") != xxhash.xxh3_128_hexdigest(content):
                raise StateError("does not match its checksum")
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            raise StateError(f"is malformed at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        except (ValueError, RecursionError) as error:
            raise_if_interruption(error)
            raise StateError(f"is not valid JSON: {error!s:.200}") from None


def wrap(content: Any, version: int = 1) -> bytes:
    checksum = xxhash.xxh3_128_hexdigest(_canonical(content))
    return json.dumps({"format": FORMAT, "version": version, "checksum": checksum, "content": content}).encode()


def _canonical(content: Any) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()
