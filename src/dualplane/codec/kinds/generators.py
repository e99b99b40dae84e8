"""The random generators of Python, numpy and torch. Each goes on where the sender's stood."""

import random
from typing import Any

import numpy as np
import torch
from numpy.random import MT19937, PCG64, PCG64DXSM, SFC64, Generator, Philox, RandomState, SeedSequence

from dualplane import accelerator
from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import NoneType, leaf

_BITS = (MT19937, PCG64, PCG64DXSM, Philox, SFC64)
_BIT_GENERATORS = {cls.__name__: cls for cls in _BITS}
_MAX_POOL = 1024


def _encode_python(generator: random.Random) -> list[Any]:
    version, words, gauss_next = generator.getstate()
    return [version, list(words), gauss_next]


def _decode_python(version: int, words: list[int], gauss_next: float | None) -> random.Random:
    generator = random.Random(0)
    generator.setstate((version, tuple(words), gauss_next))
    return generator


def _encode_seeds(seeds: SeedSequence) -> list[Any]:
    entropy = int(seeds.entropy) if isinstance(seeds.entropy, int | np.integer) else np.array(seeds.entropy, object)
    words = entropy if isinstance(entropy, int) else list(map(int, entropy.flat))
    return [words, list(map(int, seeds.spawn_key)), seeds.pool_size, seeds.n_children_spawned]


def _decode_seeds(entropy: int | list[int], spawn_key: list[int], pool_size: int, spawned: int) -> SeedSequence:
    words = [*spawn_key, *(entropy if isinstance(entropy, list) else [entropy])]
    if pool_size > _MAX_POOL or not all(type(word) is int and word.bit_length() <= 32 * _MAX_POOL for word in words):
        raise ValueError("its entropy is not a few integers")
    return SeedSequence(entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=spawned)


def _encode_legacy(generator: RandomState) -> list[Any]:
    state: Any = generator.get_state(legacy=False)
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise Unsendable(f"its bit generator, {state['bit_generator']}, is not one of numpy's own")
    return [state]


def _decode_bits(state: Any, seeds: SeedSequence | None) -> Any:
    bits = _BIT_GENERATORS[state["bit_generator"]](0 if seeds is None else seeds)
    if not _same_form(state, bits.state):
        raise ValueError("its state is malformed")
    # numpy takes these positions on trust, and reads its buffers there.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("its position lies outside its state")
    bits.state = state
    return bits


def _same_form(state: Any, model: Any) -> bool:
    if type(state) is dict and type(model) is dict:
        return all(_same_form(state.get(name), part) for name, part in model.items())
    return type(state) is type(model) and np.shape(state) == np.shape(model)


def _decode_legacy(state: Any) -> RandomState:
    generator = RandomState(_decode_bits(state, None))
    generator.set_state(state)
    return generator


def _encode_torch(generator: torch.Generator) -> list[Any]:
    return [generator.device.type, generator.get_state().numpy().tobytes()]


def _decode_torch(device_type: str, state: bytes) -> torch.Generator:
    device = torch.device(device_type)
    if accelerator.is_gpu(device):
        device = accelerator.current_device()
    elif device.type != "cpu":
        raise ValueError(f"it belongs to a {device.type} device")
    return torch.Generator(device).set_state(torch.from_numpy(np.frombuffer(bytearray(state), np.uint8)))


KINDS = (
    leaf(70, random.Random, (int, list, (float, NoneType)), _encode_python, _decode_python, shared=True),
    leaf(71, SeedSequence, ((int, list), list, int, int), _encode_seeds, _decode_seeds, shared=True),
    leaf(72, _BITS, (dict, (SeedSequence, NoneType)), lambda b: [b.state, b.seed_seq], _decode_bits, shared=True),
    leaf(73, Generator, (_BITS,), lambda generator: [generator.bit_generator], shared=True),
    leaf(74, RandomState, (dict,), _encode_legacy, _decode_legacy, shared=True),
    leaf(75, torch.Generator, (str, bytes), _encode_torch, _decode_torch, shared=True),
)
