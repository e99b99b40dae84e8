"""Coverage-guided fuzzing of the checkpoint reader. Not part of the suite: it needs `pip install atheris`.

    python -m tests.fuzz.fuzz_manifest -max_total_time=120 -timeout=5 -len_control=0 -max_len=32

Keep each find as a test in tests/elastic/disk/test_damage.py.
"""

import contextlib
import sys
import tempfile

import atheris

with atheris.instrument_imports(include=["dualplane.elastic", "dualplane.cli", "dualplane.codec"]):
    import dualplane.cli.inspect  # noqa: F401 - loaded here so that it is instrumented
    from dualplane.elastic.disk.manifest import Manifest
    from dualplane.errors import StateError
    from tests.elastic.damage import Victim


def read_one(victim: Victim, data: bytes) -> None:
    with contextlib.suppress(StateError):
        Manifest.parse(data)
    provider = atheris.FuzzedDataProvider(data)
    victim.mutate(lambda count: provider.ConsumeIntInRange(0, count - 1))
    victim.read()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = Victim(directory)
        atheris.Setup(sys.argv, lambda data: read_one(checkpoint, data))
        atheris.Fuzz()
