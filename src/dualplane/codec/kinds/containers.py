"""Python's own containers."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import CONTENT, Kind, NoneType, Parts
from dualplane.codec.kinds.objects import build_object, open_object

_BUILTINS = (bool, int, float, complex, str, bytes, bytearray, list, tuple, set, frozenset, dict)
_FACTORIES = {cls.__name__: cls for cls in (*_BUILTINS, OrderedDict, Counter, deque)}


def _open_defaultdict(mapping: defaultdict[Any, Any]) -> Parts:
    factory = mapping.default_factory
    name = next((name for name, cls in _FACTORIES.items() if cls is factory), None)
    if name is None and factory is not None:
        raise Unsendable(f"it is a defaultdict whose factory, {factory!r}, is not a builtin type")
    return [name], {CONTENT: dict(mapping)}


def _build_defaultdict(_cls: type, children: dict[str, Any], factory: str | None) -> defaultdict[Any, Any]:
    return defaultdict(None if factory is None else _FACTORIES[factory], dict.items(children[CONTENT]))


LIST = Kind(10, lambda items: ((), items), lambda _cls, items: items, children=list, types=(list,))
TUPLE = Kind(11, lambda items: ((), list(items)), lambda _cls, items: tuple(items), children=list, types=(tuple,))
DICT = Kind(12, lambda items: ((), items), lambda _cls, items: items, children=dict, types=(dict,), attributes=False)
DICT_LIKE = (
    Kind(13, open_object, build_object, (dict, list), dict, types=(OrderedDict,)),
    Kind(14, open_object, build_object, (dict, list), dict, types=(Counter,)),
    Kind(15, _open_defaultdict, _build_defaultdict, ((str, NoneType),), dict, types=(defaultdict,)),
)
DEQUE = Kind(
    16,
    lambda items: ([items.maxlen], list(items)),
    lambda _cls, items, maxlen: deque(items, maxlen),
    ((int, NoneType),),
    list,
    types=(deque,),
)

KINDS = (LIST, TUPLE, DICT, *DICT_LIKE, DEQUE)
