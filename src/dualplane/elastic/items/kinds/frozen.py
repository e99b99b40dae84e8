"""TrainableOnly: a commit holds a fingerprint in place of each frozen weight that is still as the script built it."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from dualplane import _torch, accelerator
from dualplane.elastic.items.extras import steps
from dualplane.elastic.items.extras.weight_hashes import DeviceSample, ShardHash, hash_of, host_runs, parts_of
from dualplane.errors import StateError, UsageError
from dualplane.formatting import first_few

M = TypeVar("M", bound=nn.Module)

_EARLY_LOOKS = 4  # An average that is updated through `.data` shows by then, so these looks wait for the GPU.
_HEAD_SHARE = 50  # A head is at most one part in this many of the frozen weights.

_log = logging.getLogger("dualplane")


class TrainableOnly(Generic[M]):
    """A mark on a State's module that leaves its frozen parameters out of commits and checkpoints, as for LoRA.

    A restart must build the same frozen weights, or its `sync` is refused. One that the run unfreezes or changes is
    saved from then on. The State's attribute is the module itself.

    Args:
        module: The module, with or without DDP, FSDP2 and `torch.compile`.

    Raises:
        ValueError: `module` is not a `torch.nn.Module`.
    """

    def __init__(self, module: M) -> None:
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"TrainableOnly takes a torch.nn.Module, not a {type(module).__name__}. For a module that is each "
                "rank's own, write PerRank(TrainableOnly(module))."
            )
        self._module = module

    def __repr__(self) -> str:
        return f"TrainableOnly({type(self._module).__name__})"


class FrozenWeights:
    """The tracker of the entries that one module's commits leave out. A module without the mark has none.

    Each commit takes a cheap `look`, which may make suspects. The ranks then `hash` those, and `settle` which stay out.
    """

    def __init__(self, state: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> None:
        self._owners = _frozen_entries(state, parameters)  # For each entry's key, its parameter's.
        self.fingerprints = dict.fromkeys(self._owners, "")  # Of those that are left out. Empty until they are hashed.
        self.is_suspect = bool(self._owners)
        self._hashes: dict[str, ShardHash | None] = {}  # None for an entry that cannot stay out.
        self._waiting_looks = _EARLY_LOOKS
        self._changed_attributes: Collection[Any] = ()
        self._has_warned = False
        self._in_place: Mapping[str, Tensor] | None = None  # The last look's parameters, if their marks held.
        self._pending: DeviceSample | None = None
        self._start_watching(parameters)
        if self._owners:
            steps.observers.add(self)

    def look(self, parameters: Mapping[str, Tensor], changed_attributes: Collection[Any]) -> None:
        """Make a suspect of each weight whose mark has changed.

        A GPU's sample is read at the next look, so that the host does not wait. But a merged adapter must be saved
        together with the attribute that says so.

        Args:
            parameters: The same mapping as before only if a Memo has seen that none of them has moved.
        """
        if not self.fingerprints:
            return
        marks = self._marks
        suspects = set()
        if parameters is not self._in_place or not marks.still_hold():
            marks = _Marks(marks.by_key, parameters)
            suspects = {key for key, mark in marks.by_key.items() if not mark or mark != self._marks.by_key[key]}
            self._in_place = None if suspects else parameters
        samples = [self._pending] if self._pending else []
        self._pending = DeviceSample(marks.on_device.values()) if marks.on_device else None
        if self._pending and (self._waiting_looks or changed_attributes != self._changed_attributes):
            samples.append(self._pending)
        self._waiting_looks = max(self._waiting_looks - 1, 0)
        self._changed_attributes = changed_attributes
        if any(sample.read() != self._sample for sample in samples):
            suspects.update(marks.by_key)
        for key in [key for key in self.fingerprints if self._owners[key] in suspects] if suspects else ():
            self.is_suspect = True
            self._hashes.pop(key, None)
            if not self.fingerprints[key] or marks.by_key[self._owners[key]] is None:
                self._hashes[key] = None  # Its first value was never hashed, or it is no longer frozen.

    def note_step(self, _optimizer: object) -> None:
        """A fused optimizer leaves the version counters alone, and the weight may be frozen again by the commit."""
        if self._marks.on_device and any(one.grad is not None for one in self._marks.parameters):
            self.wait_at_next_look()

    def wait_at_next_look(self) -> None:
        self._waiting_looks = max(self._waiting_looks, 1)

    def suspect_all(self) -> None:
        """A restore does not rely on marks."""
        self.is_suspect = bool(self.fingerprints)
        self._hashes = {key: None for key, one in self._hashes.items() if one is None}

    def hash(self, state: Mapping[str, Any], keys: Collection[str]) -> dict[str, ShardHash | None]:
        """This rank's hashes of these entries. One that is left out and is no suspect is not read again."""
        self._hashes = {key: one for key, one in self._hashes.items() if key in self.fingerprints}
        self._hashes.update({key: hash_of(state.get(key)) for key in keys if key not in self._hashes})
        return {key: self._hashes[key] for key in keys}

    def settle(self, found: Mapping[str, str], parameters: Mapping[str, Tensor], label: str | None) -> None:
        """Leave out only the entries whose fingerprints, as `found` by all ranks, are what they were.

        Args:
            label: The item's name, on the rank that is to warn.
        """
        same = {key: found[key] for key, old in self.fingerprints.items() if key in found and old in ("", found[key])}
        owners = [parameters.get(self._owners[key]) for key in self.fingerprints if key not in same]
        kept = [key for key in self.fingerprints if key not in same]
        kept = [key for key, one in zip(kept, owners, strict=True) if one is not None and not one.requires_grad]
        if kept and label and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Commits of %r now hold the frozen %s: a restart could not build what has changed since sync(), or "
                "differs between ranks, as weights made without a seed do. Later ones are not logged.",
                *(label, first_few(list(map(repr, kept)), 2)),
            )
        self.fingerprints = same
        self.is_suspect = False
        self._start_watching(parameters)

    def resume(self, saved: Mapping[str, str] | None, parameters: Mapping[str, Tensor]) -> None:
        """Leave out what a commit that has just been loaded did. One made without the mark has overwritten them all."""
        if saved is not None:
            self.fingerprints = {key: one for key, one in saved.items() if key in self._owners}
        self._start_watching(parameters)
        self.is_suspect = False
        if saved is None:
            self.suspect_all()

    def _start_watching(self, parameters: Mapping[str, Tensor]) -> None:
        self._marks = _Marks([self._owners[key] for key in self.fingerprints], parameters)
        self._sample = DeviceSample(self._marks.on_device.values()).read()
        self._in_place = None
        self._pending = None


class _Marks:
    """What most writes to some parameters would change, as of one moment. One that is not frozen has None."""

    def __init__(self, keys: Collection[str], parameters: Mapping[str, Tensor]) -> None:
        frozen = {key: parameters[key] for key in keys if key in parameters and not parameters[key].requires_grad}
        self.parameters = list(frozen.values())
        self.by_key: dict[str, Any] = dict.fromkeys(keys)
        self.on_device: defaultdict[Any, list[Tensor]] = defaultdict(list)  # The parts on GPUs, by device and dtype.
        self._versions = _torch.versions(self.parameters)
        self._runs: list[memoryview] = []
        for (key, parameter), version in zip(frozen.items(), self._versions, strict=True):
            self.by_key[key] = [id(parameter), version]
            for part in parts_of(parameter):
                runs = host_runs(part) if part.is_cpu else []
                self._runs += runs
                self.by_key[key] += (part.data_ptr(), part.dtype, part.shape, part.stride(), b"".join(runs))
                if accelerator.is_gpu(part.device):
                    self.on_device[part.device, part.dtype].append(part)
        self._sample = b"".join(self._runs)

    def still_hold(self) -> bool:
        """Only for parameters that are known to lie where they did."""
        return _torch.versions(self.parameters) == self._versions and b"".join(self._runs) == self._sample


def require_same_weights(saved: Mapping[str, str], found: Mapping[str, str], *, is_own: bool) -> None:
    """Raise StateError unless the module has the frozen weights that a commit left out. An empty one fits any."""
    odd = [key for key, one in saved.items() if key not in found or one not in ("", found[key])]
    if not odd:
        return
    first = odd[0]
    what = f"its frozen weight {first!r} was {saved[first]}, and is now {found.get(first, 'missing')}"
    if len(odd) > 1:
        what += f" ({len(odd) - 1} more differ)"
    remedy = (
        "Load the same base model, in the same dtype, and seed whatever is made at random. To put the trained weights "
        "on another base, give load_checkpoint's result to load_state_dict(strict=False)."
    )
    if is_own:
        remedy = "Restart the script, which builds it again. Commit right after unfreezing or changing a frozen weight."
    raise StateError(f"{what}. TrainableOnly keeps no copy of it, so nothing was loaded. {remedy}")


def _frozen_entries(state: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> dict[str, str]:
    """An entry is a parameter's if it has its name or its memory, or lies under its name, as its scales may."""
    frozen = {key: one for key, one in parameters.items() if not one.requires_grad and parts_of(one)}
    total = sum(one.numel() for one in frozen.values())
    # peft freezes the original of a head that it trains a copy of. Scripts seldom seed that, so it is saved.
    heads = {key for key, one in frozen.items() if ".original_module." in key and one.numel() * _HEAD_SHARE <= total}
    by_memory = {_memory_of(one): key for key, one in frozen.items()}
    owners = {}
    for key, entry in state.items():
        names = (key, ".".join(key.split(".")[:-1]), ".".join(key.split(".")[:-2]))
        owner = next((name for name in names if name in parameters), None)
        if owner is None and (memory := _memory_of(entry)):
            owner = by_memory.get(memory)
        if owner in frozen and owner not in heads and parts_of(entry):
            owners[key] = owner
    return owners


def _memory_of(value: Any) -> tuple[Any, ...]:
    """An empty shard has no address of its own, but its storage may."""
    places = [(part.untyped_storage().data_ptr(), part.storage_offset(), part.shape) for part in parts_of(value)]
    return tuple(place for place in places if place[0])
