"""`dualplane inspect`: list checkpoints and their items, and verify them, without the user's classes."""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

from dualplane.cli import COMMANDS
from dualplane.codec.specs import DTYPE_NAMES, dtype_named
from dualplane.elastic.disk import directory
from dualplane.elastic.disk.listings import READ_ATTEMPTS
from dualplane.elastic.disk.tensorfile import dotted
from dualplane.elastic.items.names import GLOBAL_GENERATORS
from dualplane.elastic.restore.reading import read_whole
from dualplane.elastic.snapshot import HOST_CODEC, Record
from dualplane.elastic.storage import files, url
from dualplane.elastic.storage.requests import StoreError
from dualplane.elastic.storage.url import Location
from dualplane.errors import DualplaneError, StateError
from dualplane.formatting import format_bytes, table

_SHOWN = 8


def main(words: Sequence[str]) -> int:
    """Exit with 1 if any checkpoint is unusable."""
    parser = argparse.ArgumentParser("dualplane inspect", description=COMMANDS["inspect"])
    parser.add_argument("path", help="the path or URL of a checkpoint, or of a directory of them")
    parser.add_argument("--all", action="store_true", help=f"list every tensor, not the first {_SHOWN} of the newest")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    args = parser.parse_args(words)
    path = url.parse(args.path)
    reports = _report_on_all(path)
    ok = all(report["ok"] for report in reports)
    if args.json:
        print(json.dumps({"path": str(path), "ok": ok, "checkpoints": reports}, indent=2))
    else:
        newest = next((report for report in reports if report["ok"]), None)
        for report in reports:
            most = _SHOWN if report is newest else 0
            print(*_lines(report, None if args.all else most), sep="\n")
    return 0 if ok else 1


def _report_on_all(path: Location) -> list[dict[str, Any]]:
    """A checkpoint is unusable if it fails twice in the same way. A live job may just have replaced or pruned it."""
    reports: dict[Location, dict[str, Any]] = {}
    for _ in range(READ_ATTEMPTS):
        earlier = reports
        sound = {folder: report for folder, report in earlier.items() if report["ok"]}
        reports = {folder: sound.get(folder) or _report(folder) for folder in _find(path)}
        if reports == earlier or all(report["ok"] for report in reports.values()):
            break
    return list(reports.values())


def _find(path: Location) -> list[Location]:
    if not path.exists():
        raise StateError(f"{path} does not exist")
    if not path.is_dir():
        raise StateError(f"{path} is not a checkpoint's folder or a directory of them")
    if directory.is_checkpoint(path):
        return [path]
    found = [*directory.rotating(path).values(), *directory.named(path)]
    if not found:
        raise StateError(f"{path} holds no checkpoint")
    return found


def _report(folder: Location) -> dict[str, Any]:
    report: dict[str, Any] = {"name": folder.name, "path": str(folder), "ok": False, "error": None}
    try:
        manifest = directory.read_manifest(folder)
        report.update(
            commits=manifest.commits,
            world_size=manifest.world_size,
            time=datetime.fromtimestamp(manifest.time, timezone.utc).isoformat(timespec="seconds"),
            bytes=files.size_of(folder / directory.MANIFEST)
            + sum(file.size for file in (manifest.state, *manifest.shards)),
        )
        records = read_whole(folder)[0].records
        report.update(items=[_item(record) for record in records if record.entry.name != GLOBAL_GENERATORS], ok=True)
    except StoreError:
        raise
    except (DualplaneError, OSError) as error:
        report["error"] = str(error)
    return report


def _item(record: Record) -> dict[str, Any]:
    entry = record.entry
    sharded = {saved.path: saved for saved in entry.sharded}
    tensors = []
    seen = set()
    for path, index in HOST_CODEC.outline(entry.skeleton):
        if index is not None:
            dtype = record.specs[index].dtype
            shape = record.specs[index].shape
        elif path in sharded:
            dtype = dtype_named(sharded[path].dtype)
            shape = sharded[path].shape
        else:
            continue
        tensors.append(
            {
                "name": dotted(entry.name, path),
                "dtype": DTYPE_NAMES[dtype],
                "shape": list(shape),
                "bytes": 0 if index in seen else math.prod(shape) * dtype.itemsize,  # A tied tensor is stored once.
                "sharded": index is None,
            }
        )
        seen |= {index} - {None}
    size = len(entry.skeleton) + sum(tensor["bytes"] for tensor in tensors)  # type: ignore[misc]
    return {"name": entry.name, "kind": entry.kind, "rank": entry.rank, "bytes": size, "tensors": tensors}


def _lines(report: dict[str, Any], most: int | None) -> Iterator[str]:
    if not report["ok"]:
        yield f"{report['name']}: UNUSABLE: {report['error']}"
        return
    yield (
        f"{report['name']}: commit {report['commits']}, world size {report['world_size']}, "
        f"{format_bytes(report['bytes'])}, {report['time']}, checksums ok"
    )
    for item in report["items"] if most != 0 else ():
        tensors = item["tensors"]
        owner = "" if item["rank"] is None else f" of rank {item['rank']}"
        count = f", {len(tensors)} tensor{'s' * (len(tensors) > 1)}" if tensors else ""
        yield f"  {item['name']}{owner}: {item['kind']}{count}, {format_bytes(item['bytes'])}"
        yield from table([_row(tensor) for tensor in tensors[:most]])
        if most is not None and len(tensors) > most:
            yield f"    and {len(tensors) - most} more (--all lists them)"


def _row(tensor: dict[str, Any]) -> tuple[str, str]:
    note = "  sharded" if tensor["sharded"] else ""
    return f"    {tensor['name']}", f"{tensor['dtype']}{tensor['shape']}  {format_bytes(tensor['bytes'])}{note}"
