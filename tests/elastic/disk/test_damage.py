"""Bad bytes in a checkpoint give StateError, or change nothing."""

import json
import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dualplane as dp
from dualplane.elastic.disk import manifest
from tests.elastic.damage import Victim
from tests.elastic.support import assert_same

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(scope="module")
def victim(tmp_path_factory):
    made = Victim(tmp_path_factory.mktemp("damage"))
    made.expected = made.read()
    assert made.expected is not None
    return made


@SEEDED
@given(data=st.data())
def test_no_changed_or_missing_byte_goes_unnoticed(victim, data):
    victim.restore()
    path = data.draw(st.sampled_from(list(victim.files)))
    whole = victim.files[path]
    at = data.draw(st.integers(0, len(whole) - 1))
    changed = bytes([whole[at] ^ data.draw(st.integers(1, 255))])
    path.write_bytes(whole[:at] if data.draw(st.booleans()) else whole[:at] + changed + whole[at + 1 :])
    if (found := victim.read()) is not None:  # Only JSON's white space can change without harm.
        assert path.name == "manifest.json"
        assert_same(found, victim.expected)


@SEEDED
@given(chance=st.randoms(use_true_random=True))
def test_damage_behind_valid_checksums_is_survived(victim, chance):
    modules = set(sys.modules)
    victim.mutate(chance.randrange)
    victim.read()
    assert set(sys.modules) == modules


@pytest.mark.parametrize(
    "text", [b"", b"[]", b"\xff", b"[" * 100_000, b'{"format": "dualplane-checkpoint", "version": "1"}'], ids=len
)
def test_a_manifest_that_is_none(text):
    with pytest.raises(dp.StateError):
        manifest.Manifest.parse(text)


def _edit(victim, change):
    victim.restore()
    path = victim.folder / "manifest.json"
    content = json.loads(path.read_bytes())["content"]
    change(content)
    path.write_bytes(manifest.wrap(content))


def _sharded(content):
    return next(item["sharded"][0] for item in content["state"]["items"] if item["sharded"])


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content["state"].update(name="../../outside.safetensors"),
        lambda content: _sharded(content).update(shape=[2**40, 2**20]),
        lambda content: _sharded(content).update(dtype="load"),
        lambda content: _sharded(content).update(path="value['nowhere']"),
        lambda content: content["shards"].pop(),
        lambda content: content.update(time=1e300),
    ],
)
def test_a_manifest_is_not_taken_on_trust(victim, change):
    _edit(victim, change)
    assert victim.read() is None


@pytest.mark.parametrize("pattern", ["manifest.json", "state-*"])
def test_a_pipe_in_a_file_s_place_is_no_hang(tmp_path, pattern):
    folder = Victim(tmp_path).folder
    path = next(folder.glob(pattern))
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(dp.StateError, match=path.name):
        dp.load_checkpoint(tmp_path)
