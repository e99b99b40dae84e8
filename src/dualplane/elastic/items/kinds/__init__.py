"""The kinds of item that a State holds: how each gives its state, checks a saved one, and takes it."""

from typing import Any

import torch

from dualplane import rng
from dualplane.codec import Placement
from dualplane.elastic.items.kinds.base import Item, SavedItem
from dualplane.elastic.items.kinds.generators import GeneratorItem
from dualplane.elastic.items.kinds.modules import ModuleItem
from dualplane.elastic.items.kinds.objects import ObjectItem
from dualplane.elastic.items.kinds.optimizers import OptimizerItem, PartitionedItem, is_partitioned
from dualplane.elastic.items.kinds.values import ValueItem
from dualplane.elastic.items.references.containers import has_state_dict

__all__ = [
    "GeneratorItem",
    "Item",
    "ModuleItem",
    "ObjectItem",
    "OptimizerItem",
    "PartitionedItem",
    "SavedItem",
    "ValueItem",
]


def item_of(value: Any, placement: Placement) -> Item:
    if isinstance(value, torch.nn.Module):
        return ModuleItem(value, placement)
    if isinstance(value, torch.optim.Optimizer):
        return PartitionedItem(value, placement) if is_partitioned(value) else OptimizerItem(value, placement)
    if isinstance(value, rng.GENERATORS):
        return GeneratorItem(value, placement)
    if not isinstance(value, type) and has_state_dict(value):
        return ObjectItem(value, placement)
    return ValueItem(value, placement)
