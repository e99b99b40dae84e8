"""What Hugging Face's values hold besides dataclasses and dicts. Its packages are never imported here."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import Kind, atom
from dualplane.codec.kinds.objects import build_object, open_object
from dualplane.codec.names import find_class, inherits, name_of

_CACHE_LAYERS = ("transformers.cache_utils:CacheLayerMixin", "transformers.cache_utils:LinearAttentionCacheLayerMixin")
_RECORDS = (
    *_CACHE_LAYERS,
    "transformers.cache_utils:Cache",
    "transformers.configuration_utils:PretrainedConfig",
    "transformers.generation.configuration_utils:GenerationConfig",
)


def _build_encoding(cls: Any, _children: None, json: bytes) -> Any:
    encoding = cls()
    encoding.__setstate__(json)
    return encoding


def _take_layer_class(cls: type) -> list[str]:
    """A cache that grows holds the class of its next layer. No other class is a value."""
    if not inherits(cls, *_CACHE_LAYERS):
        raise Unsendable(f"it is the class {cls.__qualname__} itself, not an instance")
    return [name_of(cls)]


def _make_layer_class(name: str) -> type:
    cls = find_class(name)
    if cls is None or not inherits(cls, *_CACHE_LAYERS):
        raise ValueError(f"{name!r:.200} is not a loaded class of cache layers")
    return cls


KINDS = (
    Kind(90, open_object, build_object, (dict, list), dict, accepts=lambda cls: inherits(cls, *_RECORDS)),
    Kind(
        91,
        lambda encoding: ([encoding.__getstate__()], None),
        _build_encoding,
        (bytes,),
        accepts=lambda cls: cls is find_class("tokenizers:Encoding"),
    ),
    atom(92, ABCMeta, (str,), _take_layer_class, _make_layer_class),
)
