"""Damaging a checkpoint at will, for seeded tests and the fuzzer. Reading it must succeed or raise StateError."""

import base64
import contextlib
import copy
import io
import json
import shutil
from pathlib import Path

import xxhash

import dualplane as dp
from dualplane.cli import main
from dualplane.elastic.disk import manifest

FIXTURE = Path(__file__).parent / "version_1" / "commit-00000003"

ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**62, 2**70, 0.5, "", "..", "/dev/zero", "float64", "qint8", "shards"]
ODD_VALUES += ["module", "value['weight']", "\ud800", [], [[]], [2**40, 2**40], [0, 2**62], [None], {}, {"name": 1}]


class Victim:
    """A copy of the version-1 checkpoint, made whole again before each piece of damage."""

    def __init__(self, directory):
        self.folder = Path(shutil.copytree(FIXTURE, Path(directory) / FIXTURE.name))
        self.files = {path: path.read_bytes() for path in sorted(self.folder.iterdir())}
        self._content = json.loads(self.files[self.folder / "manifest.json"])["content"]

    def restore(self):
        for path, data in self.files.items():
            path.write_bytes(data)

    def mutate(self, choose):
        """Change the manifest or a tensor file, and mend the checksums, so that the damage gets past them."""
        self.restore()
        content = copy.deepcopy(self._content)
        if choose(4) == 0:
            info = [content["state"], *content["shards"]][choose(3)]
            data = _mutate_bytes(self.files[self.folder / info["name"]], choose, within=1200)
            (self.folder / info["name"]).write_bytes(data)
            info.update(size=len(data), checksum=xxhash.xxh3_128_hexdigest(data))
        else:
            for _ in range(1 + choose(2)):
                _mutate_json(content, choose)
        (self.folder / "manifest.json").write_bytes(manifest.wrap(content))

    def read(self):
        """The states, or None if they were refused."""
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            assert main(["inspect", "--json", str(self.folder)]) in (0, 1)
        try:
            return dp.load_checkpoint(self.folder)
        except dp.StateError:
            return None


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _mutate_json(content, choose):
    places = list(_places(content))
    (parent, key), how = places[choose(len(places))], choose(4)
    if key == "skeleton" and how and isinstance(parent[key], str):
        with contextlib.suppress(ValueError):
            parent[key] = base64.b64encode(_mutate_bytes(base64.b64decode(parent[key]), choose)).decode()
    elif how == 0:
        del parent[key]
    elif how == 1:
        other, other_key = places[choose(len(places))]
        parent[key] = copy.deepcopy(other[other_key])
    else:
        parent[key] = copy.deepcopy(ODD_VALUES[choose(len(ODD_VALUES))])


def _mutate_bytes(data, choose, within=1 << 30):
    at = choose(min(len(data), within) + 1)
    return data[:at] if choose(8) == 0 else data[:at] + bytes([choose(256)]) + data[at + 1 :]
