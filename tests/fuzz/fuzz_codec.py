"""Coverage-guided fuzzing of the decoder. Not part of the suite: it needs `pip install atheris`.

    python -m tests.fuzz.fuzz_codec -max_total_time=120 -timeout=5 -len_control=0 -max_len=128

Keep each find as a test in tests/codec/test_damage.py.
"""

import sys
import warnings

import atheris

with atheris.instrument_imports(include=["dualplane.codec"]):
    from tests.codec.damage import decode_bytes, decode_garbled, decode_garbled_plain, decode_mutant


def decode_one(data: bytes) -> None:
    loaded = len(sys.modules)
    if data[:1] < b"\x40":
        decode_bytes(data[1:])
    else:
        provider = atheris.FuzzedDataProvider(data[1:])
        damage = (decode_mutant, decode_garbled, decode_garbled_plain)[data[0] % 3]
        damage(lambda count: provider.ConsumeIntInRange(0, count - 1))
    if len(sys.modules) > loaded:
        raise RuntimeError(f"decoding imported {list(sys.modules)[loaded:]}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    atheris.Setup(sys.argv, decode_one)
    atheris.Fuzz()
