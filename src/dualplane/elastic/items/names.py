"""The names of a commit's records: `model`, `nets['a']` for an item inside another, and `model:comm` for an extra."""

import enum

GLOBAL_GENERATORS = "_random"  # No item of the program's can have this name.


class Extra(str, enum.Enum):
    """A part of an item's state that its state dict lacks, and that is saved as a record of its own."""

    LAYOUT = "layout"  # Which parameters an optimizer's groups hold.
    PARAMETERS = "parameters"  # Those that no state dict holds.
    IGNORED = "ignored"  # What belongs to the parameters and buffers that DDP ignores.
    FROZEN = "frozen"  # The fingerprints of the weights that TrainableOnly leaves out.
    ATTRIBUTES = "attributes"
    COMM = "comm"  # What a dp.DDP and its hook carry from step to step.
    GRADIENTS = "gradients"
    STEP = "step"  # How far a loader is into a step of several micro-batches.

    def of(self, item: str) -> str:
        return f"{item}:{self.value}"


_EXTRAS = {extra.value for extra in Extra}


def records_of(item: str) -> tuple[str, ...]:
    """The names of all the records that an item may have."""
    return item, *(extra.of(item) for extra in Extra)


def item_of_record(name: str) -> tuple[str, Extra | None]:
    item, _, extra = name.rpartition(":")
    return (item, Extra(extra)) if item and extra in _EXTRAS else (name, None)


def root_of(name: str) -> str:
    """The declared item that a record or an inner item belongs to."""
    return name if name.isidentifier() else name.replace("[", ".").replace(":", ".").partition(".")[0]
