"""`dualplane export`: write one module of a checkpoint as the safetensors files that `from_pretrained` opens.

A tied tensor is written under each of its names. Only the model's class knows which names it would tie again, and a
name that is missing there gets random weights, with no error.
"""

import argparse
import contextlib
import fcntl
import functools
import json
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch

from dualplane.cli import COMMANDS
from dualplane.elastic.items.names import root_of
from dualplane.elastic.restore.reading import read_newest
from dualplane.elastic.restore.weights import SavedModules, SavedWeight
from dualplane.elastic.snapshot import raw_bytes
from dualplane.errors import StateError, UsageError, ignoring, raise_if_interruption
from dualplane.formatting import first_few, format_bytes
from dualplane.memory.pages import MappedFiles

Weights = Mapping[str, SavedWeight]

BLOCK_BYTES = 16 << 20  # How much of a tensor is in memory at a time.
_SINGLE = "model.safetensors"
_ADAPTER = "adapter_model.safetensors"  # peft reads no index.
_INDEX = "model.safetensors.index.json"
_DRAFT = ".dualplane-export-"
_WEIGHTS = re.compile(r".*\.safetensors(\.index\.json)?|(pytorch|adapter)_model.*\.bin(\.index\.json)?", re.DOTALL)
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("dualplane export", description=COMMANDS["export"])
    parser.add_argument("checkpoint", help="a checkpoint, or a directory of them for its newest; a path or a URL")
    parser.add_argument("out", help="a local folder with no weights in it, which is made if need be")
    parser.add_argument("--item", default="model", help="a module (model), a part of one (model.net), a rank's (net@1)")
    parser.add_argument("--max-shard-size", type=_size, default="5GB", metavar="SIZE", help="of one file (5GB)")
    args = parser.parse_args(words)
    if not args.out or "://" in args.out:
        raise UsageError("OUT must be a local folder, not a URL or an empty name. Export to one, and then copy it.")
    out = Path(args.out).expanduser()
    try:
        _require_no_weights(out)
        folder, whole, pieces = read_newest(args.checkpoint, [root_of(args.item.partition("@")[0])])
        weights, is_adapter = SavedModules(str(folder), whole, pieces).weights(args.item)
        _require_known_dtypes(weights)
        files = {_ADAPTER: weights} if is_adapter else _split(weights, args.max_shard_size)
        with _ExitOnSignal(), _ExportDraft(out) as draft:
            draft.publish(_write_all(draft.folder, files))
    except OSError as error:
        raise_if_interruption(error)
        raise StateError(f"nothing was exported to {out}: {error}") from error
    size = format_bytes(sum(weight.nbytes for weight in weights.values()))
    where = out / next(iter(files)) if len(files) == 1 else f"{len(files)} files in {out}"
    print(f"Wrote {args.item!r} of commit {whole.commit.number} ({folder}) to {where}: {len(weights)} tensors, {size}.")
    if is_adapter:
        print("It is a LoRA adapter: PeftModel.from_pretrained opens it beside its adapter_config.json.")
    elif note := _note_on_keys(args.item, weights):
        print(note)
    return 0


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?([KMGT]I?|)B?", text.upper())
    if not match or (nbytes := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise argparse.ArgumentTypeError(f"must be a size above 0, such as 500MB or 2GiB, not {text!r}")
    return nbytes


def _note_on_keys(item: str, weights: Weights) -> str | None:
    """`from_pretrained` only warns of keys that it does not know, and then gives a random model."""
    if any(".base_layer." in key for key in weights):
        return (
            "It has PEFT's adapters, so its keys are not the base model's. Load it into the same PEFT model. A run "
            "that commits dp.TrainableOnly(model) gives an adapter file."
        )
    first = next(iter(weights)).partition(".")[0]
    if not all(key.startswith(f"{first}.") for key in weights):
        return None
    part = shlex.quote(re.sub(r"(@[0-9]+)?$", lambda rank: f".{first}{rank[0]}", item, count=1))
    return f"Every key begins with '{first}.'. If that submodule is the model to open, export it with --item {part}."


def _require_no_weights(out: Path) -> None:
    """Others would be overwritten, or a loader would take them in place of the new ones, or mix the two."""
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{out} is not a folder. OUT is the folder that {_SINGLE} is written into.")
    if found := sorted(filter(_WEIGHTS.fullmatch, os.listdir(out) if out.is_dir() else ())):
        raise UsageError(
            f"{out} already holds weights ({first_few(found, 3)}), and export replaces none. Give another folder, or "
            "move those out of it."
        )


def _require_known_dtypes(weights: Weights) -> None:
    for key, weight in weights.items():
        if _name_of(weight.dtype) is None:
            raise StateError(
                f"{key!r} has the dtype {weight.dtype}, which safetensors {safetensors.__version__} cannot hold. Use "
                "load_checkpoint."
            )


@functools.cache
def _name_of(dtype: torch.dtype) -> str | None:
    """What the installed safetensors calls a dtype, if it stores it element for element."""
    with ignoring(KeyError, ValueError, safetensors.SafetensorError):
        sample = torch.zeros(dtype.itemsize, dtype=torch.uint8).view(dtype)
        [(_, stored)] = safetensors.deserialize(safetensors.torch.save({"sample": sample}))
        return str(stored["dtype"]) if stored["shape"] == [1] else None
    return None


def _split(weights: Weights, most: int) -> dict[str, Weights]:
    """The weights by file. One that is larger than `most` bytes has a file to itself."""
    groups: list[dict[str, SavedWeight]] = []
    room = 0
    for key, weight in weights.items():
        if not groups or weight.nbytes > room:
            groups.append({})
            room = most
        groups[-1][key] = weight
        room -= weight.nbytes
    if len(groups) == 1:
        return {_SINGLE: groups[0]}
    return {f"model-{at:05}-of-{len(groups):05}.safetensors": group for at, group in enumerate(groups, start=1)}


def _write_all(folder: Path, files: Mapping[str, Weights]) -> list[str]:
    """Returns the names of the files. A loader finds the others only through the last."""
    buffer = torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu")  # A new one for each block would pile up.
    for name, weights in files.items():
        _write_weights(folder / name, weights, buffer)
    if len(files) == 1:
        return list(files)
    size = sum(weight.nbytes for weights in files.values() for weight in weights.values())
    index = {"metadata": {"total_size": size}, "weight_map": {key: name for name in files for key in files[name]}}
    with (folder / _INDEX).open("w") as file:
        print(json.dumps(index, indent=2), file=file, flush=True)
        os.fsync(file.fileno())
    return [*files, _INDEX]


def _write_weights(path: Path, weights: Weights, buffer: torch.Tensor) -> None:
    """A block at a time. The library's own writer would need every tensor whole."""
    ordered = sorted(weights.items(), key=lambda one: -one[1].dtype.itemsize)  # So that each is aligned.
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for key, weight in ordered:
        offsets = [size, size + weight.nbytes]
        table[key] = {"dtype": _name_of(weight.dtype), "shape": weight.shape, "data_offsets": offsets}
        size += weight.nbytes
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    sources = MappedFiles(piece for weight in weights.values() for piece in weight.pieces.values())
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, weight in ordered:
            for block in weight.blocks(buffer.nbytes):
                file.write(raw_bytes(weight.read(block, buffer)))
                sources.release()
        file.flush()
        os.fsync(file.fileno())


class _ExportDraft(contextlib.ExitStack):
    """A hidden folder in `out`, whose files move up once all are whole. After a failure, `out` is as it was."""

    def __init__(self, out: Path) -> None:
        super().__init__()
        self._out = out
        with contextlib.ExitStack() as stack:
            if not out.is_dir():
                out.mkdir(parents=True)
                stack.callback(self._remove_if_empty)
            self._descriptor = os.open(out, os.O_RDONLY)
            stack.callback(os.close, self._descriptor)
            self._lock()
            for dead in out.glob(f"{_DRAFT}*"):  # A killed export's. A live one that has no lock fails without it.
                shutil.rmtree(dead, ignore_errors=True)
            self.folder = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=out))
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self.push(stack.pop_all())

    def publish(self, names: Sequence[str]) -> None:
        _require_no_weights(self._out)  # Some may have come meanwhile.
        with contextlib.ExitStack() as undo:
            for name in names:
                if name == names[-1]:
                    self._flush()
                (self.folder / name).rename(self._out / name)
                undo.callback((self._out / name).unlink)
            undo.pop_all()
        self._flush()

    def _lock(self) -> None:
        with ignoring(OSError):  # Some file systems have no locks.
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another export is writing to {self._out}. Give this one its own folder.") from None

    def _flush(self) -> None:
        with ignoring(OSError):  # Some cannot flush a folder.
            os.fsync(self._descriptor)

    def _remove_if_empty(self) -> None:
        with ignoring(OSError):
            self._out.rmdir()


class _ExitOnSignal(contextlib.ExitStack):
    """A block that SIGTERM and SIGHUP end as Ctrl-C does, with its cleaning up."""

    def __init__(self) -> None:
        super().__init__()
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                self.callback(signal.signal, number, signal.SIG_DFL)
