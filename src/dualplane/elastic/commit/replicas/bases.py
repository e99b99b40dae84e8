"""The ranks' agreement on the frozen weights that TrainableOnly leaves out. Only hashes travel, never weights."""

from collections.abc import Collection, Mapping
from typing import Any

from dualplane.elastic.commit.group import StateGroup
from dualplane.elastic.items.extras.weight_hashes import join_hashes
from dualplane.elastic.items.inventory import Inventory, reading


def review(group: StateGroup, inventory: Inventory, *, hash_all: bool = False) -> None:
    """Collective. From now on, save the frozen weights that have changed, or that differ between ranks."""
    items = inventory.with_frozen()

    def suspect_all() -> None:
        for name, item in items.items():
            inventory.read(name)
            item.look_at_frozen()
            item.frozen.suspect_all()

    def settle() -> None:
        for name, item in items.items():
            fingerprints, differing = found[name]
            agreed = {key: one for key, one in fingerprints.items() if key not in differing}
            warns = group.rank == 0 or inventory.is_per_rank(name)
            item.frozen.settle(agreed, item.trainables({}), name if warns else None)
            inventory.memos.discard(name)
        inventory.memos.renewal = None

    if hash_all:
        group.run_on_all_ranks(suspect_all)
    found = fingerprint(group, inventory, {name: item.frozen.fingerprints for name, item in items.items()})
    group.run_on_all_ranks(settle)


def fingerprint(
    group: StateGroup, inventory: Inventory, wanted: Mapping[str, Collection[str]]
) -> dict[str, tuple[dict[str, str], set[str]]]:
    """Collective. For each module, the fingerprints of these entries, and the keys of those that ranks disagree on."""
    modules = inventory.modules()

    def hash_own(name: str) -> tuple[str, dict[str, Any]]:
        with reading(name):
            hashes = modules[name].frozen.hash(modules[name].whole_state(), wanted[name])
        if not inventory.is_per_rank(name):
            return "replica", hashes
        stage = inventory.stage_of(name)
        return f"rank {group.rank}" if stage is None else f"stage {stage}", hashes

    everyone = group.run_on_all_ranks(lambda: {name: hash_own(name) for name in wanted})
    found = {}
    for name, (scope, own) in everyone[group.rank].items():
        peers = [theirs[name][1] for theirs in everyone if name in theirs and theirs[name][0] == scope]
        found[name] = join_hashes(own, peers)
    return found
