"""Replicas whose fingerprints differ: finding the tensor and the rank, and telling rounding from a fault."""

import logging
import math
from collections import defaultdict
from typing import Any, NamedTuple, NoReturn

import torch
import xxhash
from torch import Tensor

from dualplane.codec import Codec, describe, flatten
from dualplane.elastic.commit.group import StateGroup, groups_of
from dualplane.elastic.disk.tensorfile import dotted
from dualplane.elastic.items.capture import Capture
from dualplane.elastic.items.inventory import Inventory
from dualplane.elastic.items.kinds.optimizers import OptimizerItem
from dualplane.elastic.items.memos import Rule
from dualplane.elastic.items.names import root_of
from dualplane.elastic.items.references.containers import address_of
from dualplane.elastic.snapshot import batches, encode, raw_bytes
from dualplane.errors import ReplicaError
from dualplane.formatting import name_ranks
from dualplane.memory.chunks import copy_across

_BATCH_BYTES = 64 << 20
_OUTLIER = 100  # Times the median. A larger element, such as a mask's -1e9, says nothing of the others' rounding.
_ROUNDINGS = 64  # Units in the last place that count as rounding; in dtypes of 16 bits or fewer, one.

_log = logging.getLogger("dualplane")


class _LeafKey(NamedTuple):
    """The place of one value in a State."""

    record: str
    path: str
    offset: tuple[int, ...] | None = None  # Of a shard, which only some ranks have.


class _DivergedLeaf(NamedTuple):
    """A value that the `odd` ranks do not have as the majority has it."""

    place: _LeafKey
    odd: list[int]


def repair_or_raise(group: StateGroup, inventory: Inventory, capture: Capture, *, warn: bool) -> bool:
    """Collective. Give every rank the majority's value where the others' differ by rounding. Returns whether any do."""
    leaves = group.attempt_everywhere(lambda: _leaves(capture))
    codec = inventory.codec
    own = group.attempt_everywhere(lambda: {tuple(place): _summary(codec, leaf) for place, leaf in leaves.items()})
    found: list[dict[Any, tuple[str, str, int]]] = group.ctx.all_gather(own)
    by_source: defaultdict[int, list[_DivergedLeaf]] = defaultdict(list)
    for key in dict.fromkeys(key for own in found for key in own):
        place = _LeafKey(*key)
        holders = [rank for rank, own in enumerate(found) if key in own or place.offset is None]
        summaries = [found[rank].get(key, ("none", "", 0)) for rank in holders]
        if len(set(summaries)) > 1:
            majority = tuple(holders[at] for at in max(groups_of(summaries), key=len))
            difference = _DivergedLeaf(place, [rank for rank in holders if rank not in majority])
            kinds = {rank: summary[0] for rank, summary in zip(holders, summaries, strict=True)}
            if odd := [rank for rank in holders if kinds[rank] != kinds[majority[0]]]:
                _refuse(place, odd, f"{kinds[odd[0]]:.80} there, and {kinds[majority[0]]:.80} on rank {majority[0]}")
            by_source[majority[0]].append(difference)
    for source, differences in by_source.items():
        sizes = [found[source][tuple(one.place)][2] for one in differences]
        for batch in batches(differences, sizes, _BATCH_BYTES):
            _repair(group, inventory, leaves, source, batch)
    if by_source and warn and group.rank == 0:
        source, (first, *_) = next(iter(by_source.items()))
        _log.warning(
            "%s on %s differed from rank %d's by rounding, and was made the same. Later repairs are not logged.",
            *(dotted(first.place.record, first.place.path), name_ranks(first.odd), source),
        )
    return bool(by_source)


def _repair(
    group: StateGroup, inventory: Inventory, leaves: dict[_LeafKey, Any], source: int, batch: list[_DivergedLeaf]
) -> None:
    own = [leaves.get(one.place) for one in batch]
    references = group.ctx.broadcast([_plain(leaf) for leaf in own] if group.rank == source else None, src=source)
    pairs = {at: (own[at], references[at]) for at, one in enumerate(batch) if group.rank in one.odd}
    faults = group.run_on_all_ranks(lambda: {at: gap for at, pair in pairs.items() if (gap := _gap(*pair))})
    if any(faults):
        at = min(at for found in faults for at in found)
        odd = [rank for rank, found in enumerate(faults) if at in found]
        _refuse(batch[at].place, odd, f"{faults[odd[0]][at]} rank {source}'s")
    for at, (leaf, reference) in pairs.items():
        item = inventory.items.get(batch[at].place.record)
        if isinstance(leaf, Tensor):
            copy_across(leaf.detach(), reference)
        elif isinstance(item, OptimizerItem):
            item.set_number(batch[at].place.path, reference)


def _refuse(place: _LeafKey, odd: list[int], how: str) -> NoReturn:
    name = dotted(place.record, place.path)
    raise ReplicaError(
        f"{name} differs on {name_ranks(odd)}: it is {how}. Parameters and optimizer state must be the same "
        f"on every rank, so nothing was committed. If each rank or pipeline stage is to have its own, declare "
        f'"{root_of(place.record)}": dp.PerRank(...). If not, start from sync(), and have every rank take the same '
        "steps with averaged gradients.",
        odd,
    )


def _leaves(capture: Capture) -> dict[_LeafKey, Any]:
    leaves: dict[_LeafKey, Any] = {_LeafKey(*key): piece for key, piece in capture.replicated_pieces.items()}
    for name, one in capture.captured.items():
        if one.rule in (Rule.SAME, Rule.MODULE):
            leaves[_LeafKey(name, "value")] = "an item"
        if one.rule is Rule.SAME or (one.rule is not Rule.OWN and one.parameters):
            tree = flatten(one.state)
            pairs = zip(tree.paths(), tree.leaves, strict=True)
            leaves.update({_LeafKey(name, path): leaf for path, leaf in pairs if one.must_match(leaf)})
    return leaves


def _plain(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _summary(codec: Codec, leaf: Any) -> tuple[str, str, int]:
    """What it is, a digest, and its size. A number that can be rounded is told only by the digest."""
    if address_of(leaf):
        return describe(leaf), xxhash.xxh3_128_hexdigest(raw_bytes(leaf)), leaf.nbytes
    record = encode(codec, _plain(leaf))
    kind = repr(leaf) if type(leaf) in (int, bool, str) else describe(leaf)
    return kind, record.digest(), sum(one.nbytes for one in record.specs)


def _gap(own: Any, reference: Any) -> str:
    """How far apart they are, as words that go before the reference; nothing if only by rounding."""
    if type(own) is float:
        is_close = math.isclose(own, reference, rel_tol=_ROUNDINGS * torch.finfo(torch.float32).eps)
        return "" if is_close else f"{own}, where {reference} is"
    if not (address_of(own) and (own.is_floating_point() or own.is_complex())):
        return "not"
    units = torch.finfo(own.dtype).eps * (1 if own.itemsize <= 2 else _ROUNDINGS)
    wide = torch.promote_types(own.dtype, torch.float32) if own.itemsize > 1 else torch.float32
    own = own.detach().to(wide)
    reference = reference.to(own.device, wide)
    sizes = reference.abs().nan_to_num(0, 0)
    typical = sizes.clamp(max=_OUTLIER * sizes[sizes > 0].median().nan_to_num()).mean()
    floor = float(typical) * torch.finfo(wide).eps * _ROUNDINGS  # A sum near zero has its terms' rounding.
    are_far = ~torch.isclose(own, reference, rtol=units, atol=floor, equal_nan=True)
    if not are_far.any():
        return ""
    return f"up to {float((own - reference).abs()[are_far].max()):.3g} away, in {int(are_far.sum())} elements, from"
