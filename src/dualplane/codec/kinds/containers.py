"""Python's own containers."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import CONTENT, Kind, NoneType, Parts
from dualplane.codec.kinds.objects import record

_BUILTINS = (bool, int, float, complex, str, bytes, bytearray, list, tuple, set, frozenset, dict)
_FACTORIES = {cls.__name__: cls for cls in (*_BUILTINS, OrderedDict, Counter, deque)}


def _flatten_defaultdict(mapping: defaultdict[Any, Any]) -> Parts:
    factory = mapping.default_factory
    name = next((name for name, cls in _FACTORIES.items() if cls is factory), None)
    if name is None and factory is not None:
        raise Unsendable(f"it is a defaultdict whose factory, {factory!r}, is not a builtin type")
    return [name], {CONTENT: dict(mapping)}


def _unflatten_defaultdict(_cls: type, children: dict[str, Any], factory: str | None) -> defaultdict[Any, Any]:
    return defaultdict(None if factory is None else _FACTORIES[factory], dict.items(children[CONTENT]))


def _flatten_deque(items: deque[Any]) -> Parts:
    return [items.maxlen], list(items)


def _flatten_builtin(items: Any) -> Parts:
    return (), list(items) if type(items) is tuple else items


def _children(_cls: type, children: Any) -> Any:
    return children


LIST = Kind(10, _flatten_builtin, _children, children=list, types=(list,))
TUPLE = Kind(11, _flatten_builtin, lambda _cls, items: tuple(items), children=list, types=(tuple,))
DICT = Kind(12, _flatten_builtin, _children, children=dict, types=(dict,), attributes=False, has_head=True)
DICT_LIKE = (
    record(13, types=(OrderedDict,)),
    record(14, types=(Counter,)),
    Kind(15, _flatten_defaultdict, _unflatten_defaultdict, ((str, NoneType),), dict, types=(defaultdict,)),
)
KINDS = (
    LIST,
    TUPLE,
    DICT,
    *DICT_LIKE,
    Kind(
        16, _flatten_deque, lambda _cls, items, maxlen: deque(items, maxlen), ((int, NoneType),), list, types=(deque,)
    ),
)
