"""What Hugging Face's values hold besides dataclasses and dicts. Its packages are never imported here."""

from abc import ABCMeta
from typing import Any

from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import leaf, subclasses
from dualplane.codec.kinds.objects import record
from dualplane.codec.names import find_class, inherits, name_of

_ENCODING = "tokenizers:Encoding"
_CACHE_LAYERS = ("transformers.cache_utils:CacheLayerMixin", "transformers.cache_utils:LinearAttentionCacheLayerMixin")
_RECORDS = (
    *_CACHE_LAYERS,
    "transformers.cache_utils:Cache",
    "transformers.configuration_utils:PretrainedConfig",
    "transformers.generation.configuration_utils:GenerationConfig",
)


def _decode_encoding(json: bytes) -> Any:
    cls: Any = find_class(_ENCODING)
    encoding = cls()
    encoding.__setstate__(json)
    return encoding


def _encode_layer_class(cls: type) -> list[str]:
    """A cache that grows holds the class of its next layer. No other class is a value."""
    if not inherits(cls, *_CACHE_LAYERS):
        raise Unsendable(f"it is the class {cls.__qualname__} itself, not an instance")
    return [name_of(cls)]


def _decode_layer_class(name: str) -> type:
    cls = find_class(name)
    if cls is None or not inherits(cls, *_CACHE_LAYERS):
        raise ValueError(f"{name!r:.200} is not a loaded class of cache layers")
    return cls


KINDS = (
    record(90, accepts=subclasses(*_RECORDS)),
    leaf(91, _ENCODING, (bytes,), lambda encoding: [encoding.__getstate__()], _decode_encoding),
    leaf(92, ABCMeta, (str,), _encode_layer_class, _decode_layer_class),
)
