"""OmegaConf's configs, as plain containers with their interpolations unresolved. OmegaConf is never imported here."""

import sys
from collections.abc import Iterator
from typing import Any

from dualplane.codec.kinds.defaults import is_attrs, is_dataclass
from dualplane.codec.kinds.kind import Kind, NoneType, Parts
from dualplane.codec.names import find_class, inherits, name_of


def _is_config(cls: type) -> bool:
    return cls.__module__.startswith("omegaconf.") and inherits(cls, "omegaconf.basecontainer:BaseContainer")


def _is_schema(cls: Any) -> bool:
    return isinstance(cls, type) and (is_dataclass(cls) or is_attrs(cls))


def _nodes(config: Any, content: Any) -> Iterator[tuple[Any, Any]]:
    """The config and each node below it, with its plain content."""
    yield config, content
    if _is_config(type(config)) and type(content) in (dict, list, tuple):
        for key in content if type(content) is dict else range(len(content)):
            yield from _nodes(config._get_node(key), content[key])


def _flatten(config: Any) -> Parts:
    """An interpolation may refer to the configs above this one, which then come along."""
    library = sys.modules["omegaconf"].OmegaConf
    content = library.to_container(config, resolve=False)
    nodes = list(_nodes(config, content))
    flags = [dict(node._metadata.flags) for node, _ in nodes]
    for name in ("readonly", "struct", "allow_objects"):
        if (inherited := config._get_flag(name)) is not None:
            flags[0][name] = inherited
    types = [node._metadata.object_type for node, _ in nodes]
    schemas = [name_of(cls) if _is_schema(cls) else None for cls in types]
    interpolates = any(type(part) is str and "${" in part for _, part in nodes)
    parent = config._get_parent_container() if interpolates else None
    return [content, flags, schemas, dict(library.get_cache(config)), config._key(), parent], None


def _unflatten(
    cls: Any, _children: None, content: Any, flags: list[Any], schemas: list[Any], cache: Any, key: Any, parent: Any
) -> Any:
    config = cls(content, key=key, flags={"allow_objects": True})
    for (node, _), own_flags, name in zip(_nodes(config, content), flags, schemas, strict=True):
        node._metadata.flags = dict(own_flags)
        if name is not None and _is_schema(schema := find_class(name)):
            node._metadata.object_type = schema
        elif name is not None and own_flags.get("struct") is None:  # A schema refuses new keys too.
            node._metadata.flags["struct"] = True
    config._set_parent(parent)  # which also drops the flags that the nodes have cached
    sys.modules["omegaconf"].OmegaConf.get_cache(config).update(cache)
    return config


_CONTENT = (dict, list, tuple, str, NoneType)

KINDS = (Kind(96, _flatten, _unflatten, (_CONTENT, list, list, dict, object, object), accepts=_is_config),)
