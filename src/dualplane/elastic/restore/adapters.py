"""A PeftModel's trained entries, under the keys of the adapter file that `PeftModel.from_pretrained` opens."""

import re
from collections.abc import Collection

from dualplane.errors import StateError
from dualplane.formatting import first_few

_PREFIX = "base_model.model."
# The weights of an adapter: what its file calls one, and the adapter's name, which the file leaves out.
_LORA = re.compile(
    r"(.*\.(?:lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta))\.([^.]+)(\.weight|\.bias|)"
)
_TRAINED_COPY = re.compile(r"(.*)\.modules_to_save\.([^.]+)(\..*)")


def adapter_keys(saved: Collection[str], frozen: Collection[str]) -> dict[str, str]:
    """The file's key for each saved one that it needs. Raises StateError with the reason why there is no such file.

    Whatever else was saved, such as a trained bias, keeps its key, and peft loads it into the base model.
    """
    names = {match[2] for match in map(_LORA.fullmatch, saved) if match}
    if not names:
        raise StateError("it has no LoRA adapter")
    if not all(key.startswith(_PREFIX) for key in saved):
        raise StateError("it is not a PeftModel itself (--item chooses a submodule)")
    if len(names) > 1:
        raise StateError(f"it trains several adapters ({first_few(sorted(names), 3)})")
    if any(match and match[2] in names for match in map(_match, frozen)):
        raise StateError("a part of its adapter is frozen too")
    keys = {}
    for key in saved:
        if match := _match(key):
            if match[2] in names:
                keys[key] = match[1] if match[1].endswith("magnitude_vector") else match[1] + match[3]
        elif ".lora_" in key:
            raise StateError(f"its kind of adapter is not plain LoRA or DoRA ({key})")
        elif ".base_layer." in key and not key.endswith("bias"):
            raise StateError(f"a weight under its adapter has changed, as it does in a merge ({key})")
        elif ".original_module." not in key:  # Its trained copy stands in for it.
            keys[key] = key
    return keys


def _match(key: str) -> re.Match[str] | None:
    return _LORA.fullmatch(key) or _TRAINED_COPY.fullmatch(key)
