"""One or more values of every kind, awkward ones first of all."""

import argparse
import dataclasses
import datetime as dt
import enum
import random
import struct
import types
import uuid
import warnings
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import torch
from torch.utils import _pytree

from dualplane.codec import register_type

T = TypeVar("T")
Pair = namedtuple("Pair", "left right")


class Point(NamedTuple):
    x: Any
    y: Any = 0


class NotedPair(Pair):
    pass


class Colour(enum.Enum):
    RED = 1
    CRIMSON = 1
    BLUE = (0, 0, 255)


class Level(enum.IntEnum):
    LOW = 1


class Mode(str, enum.Enum):
    TRAIN = "train"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Bits(enum.IntFlag):
    ONE = 1


@dataclasses.dataclass
class Rollout:
    reward: Any
    notes: Any = None

    @dataclasses.dataclass
    class Inner:
        depth: int


@dataclasses.dataclass(frozen=True)
class Frozen:
    size: int

    def __post_init__(self):
        object.__setattr__(self, "size", self.size * 2)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    size: Any
    later: int = dataclasses.field(init=False)


class SlottedChild(Slotted):
    pass


@dataclasses.dataclass
class History(list):
    title: str = "loss"


class Settings(pydantic.BaseModel, extra="allow", arbitrary_types_allowed=True):
    rate: float = 0.1
    weights: Any = None
    _secret: Any = pydantic.PrivateAttr(default=0)

    @pydantic.field_validator("rate")
    @classmethod
    def _halve(cls, rate):
        return rate / 2


class Box(pydantic.BaseModel, Generic[T], frozen=True):
    item: T


class Numbers(pydantic.RootModel[list[int]]):
    pass


class Batch(UserDict):
    pass


class Image(torch.Tensor):
    pass


class Gate(torch.nn.Parameter):
    pass


class Scaled(torch.Tensor):
    """A tensor that is made of two others, as a quantised one is."""

    def __new__(cls, codes, scale, unit="m"):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale, unit="m"):
        self.codes, self.scale, self.unit = codes, scale, unit

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.unit

    @staticmethod
    def __tensor_unflatten__(inner, unit, shape, strides):
        return Scaled(inner["codes"], inner["scale"], unit)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        assert func in (torch.ops.aten.detach.default, torch.ops.aten.zero_.default)
        return Scaled(func(args[0].codes), func(args[0].scale), args[0].unit)

    def __repr__(self):
        return f"Scaled({self.codes}, {self.scale})"


class Diverged(ArithmeticError):
    def __init__(self, step, *, loss):
        super().__init__(f"diverged at step {step}")
        self.loss = loss


class Celsius:
    def __init__(self, degrees):
        self.degrees = degrees


class Keyed:
    def __init__(self, **entries):
        self.entries = entries


class Opaque:
    """Only pickle can send it."""

    def __init__(self, **attributes):
        vars(self).update(attributes)


register_type(Celsius, lambda value: value.degrees, Celsius)
_pytree.register_pytree_node(
    Keyed,
    lambda value: (list(value.entries.values()), list(value.entries)),
    lambda children, names: Keyed(**dict(zip(names, children, strict=True))),
)


def noted(value, **attributes):
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value


def used(generator, draw):
    draw(generator)
    return generator


def sparse_tensors():
    dense = torch.tensor([[0.0, 1, 0, 0], [2, 0, 0, 3], [0, 0, 0, 0], [0, 0, 4, 0]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            "coo": dense.to_sparse(),
            "uncoalesced": torch.sparse_coo_tensor([[2, 0, 2]], [1, 2, 3], (5,)),
            "hybrid coo": dense.to_sparse(1),
            "empty coo": torch.zeros(3, 0).to_sparse(),
            "scalar coo": torch.tensor(3.0).to_sparse(),
            "csr": dense.to_sparse_csr(),
            "csc": dense.bool().to_sparse_csc(),
            "bsr": dense.to_sparse_bsr((2, 1)),
            "bsc": dense.to(torch.complex64).to_sparse_bsc((1, 2)),
            "batched csr": torch.stack([dense, dense.t()]).to_sparse_csr(),
            "hybrid bsr": dense[..., None].repeat(1, 1, 3).to_sparse_bsr((2, 2), dense_dim=1),
            "empty csr": torch.zeros(2, 3).to_sparse_csr(),
            "unsorted int32 csr": torch.sparse_csr_tensor(
                torch.tensor([0, 2], dtype=torch.int32), torch.tensor([2, 0], dtype=torch.int32), [1.0, 2.0], (1, 3)
            ),
        }


def _settings():
    settings = Settings(rate=1.0, unlisted=torch.ones(2))
    settings._secret = torch.zeros(1)
    return settings


def _history():
    history = History("accuracy")
    history += [1.0, torch.ones(1)]
    return history


def _objects():
    array = np.empty((2, 2), object, order="F")
    array[0, 0], array[0, 1], array[1, 0] = [1, 2], torch.ones(2), np.arange(2)
    return array


_GRID = np.arange(24.0).reshape(2, 3, 4)
_RECORD = np.dtype([(("a title", "id"), ">i2"), ("pose", "f4", (2, 2)), ("tag", [("name", "U3")])], align=True)
_RECORDS = np.array([(1, np.eye(2), ("ab",)), (2, -np.eye(2), ("é",))], _RECORD)

SAMPLES = {
    "scalars": [None, True, False, 0, -1, 1.5, -0.0, float("inf"), "", "é😀\0", b"", b"\xc1\xff"],
    "int edges": [sign * 2**power + step for sign in (1, -1) for power in (31, 63, 64, 71) for step in (-1, 0, 1)],
    "huge int": -(10**5000),
    "nan payloads": [struct.unpack(">d", bytes.fromhex(word))[0] for word in ("7ff8000000abcdef", "fff4000000000001")],
    "complex": [1 + 2j, complex(-0.0, float("nan"))],
    "surrogates": {"\udcff": "\ud83d\ude00"},
    "surrogates beside a tuple": ("\udcff",),
    "bytearray": {"a": bytearray(b"ab"), "b": [bytearray()]},
    "tuples": ((), (1, (2, [3])), [()]),
    "lists that look like nodes": ([0, 0], [1, [2]], [10, None, [], None, [], None]),
    "sets": [set(), {1, "a", None, (2, 3)}, frozenset({frozenset({1}), 2.5}), {"b", "a"}],
    "keys": {
        1: 1,
        2.5: 2,
        None: 3,
        b"k": 4,
        "": 5,
        False: 6,
        (1, (2,)): 7,
        frozenset("ab"): 8,
        Colour.RED: 9,
        2**70: 0,
    },
    "OrderedDict": noted(OrderedDict(b=1, a=torch.ones(1)), _metadata=OrderedDict({"": {"version": 2}})),
    "defaultdicts": [defaultdict(factory, a=1) for factory in (None, int, list, dict, set, float, Counter)],
    "Counter": Counter({"a": 2, "b": 0, "c": -1}),
    "UserDicts": [UserDict(a=1), noted(Batch(ids=torch.arange(3)), source="web", _seen=None)],
    "deques": [deque([1, (2,)], maxlen=3), deque()],
    "ranges": [range(0), range(5, -(2**70), -3)],
    "slices": [slice(None), slice("a", 2.0, (1,))],
    "paths": [Path("/a b/é"), Path(), Path("\udcff"), PurePosixPath("a/../b"), PureWindowsPath("C:/x")],
    "dates": [dt.date.min, dt.timedelta(-1, 5, 7), dt.timedelta.max, dt.datetime.max, dt.datetime(2020, 1, 2, fold=1)],
    "time zones": [
        dt.datetime(2021, 10, 31, 2, 30, tzinfo=zone, fold=1)
        for zone in (dt.timezone.utc, dt.timezone(dt.timedelta(minutes=-90), "odd"), ZoneInfo("Europe/Paris"))
    ],
    "Decimals": [Decimal(text) for text in ("1.10", "-0", "sNaN12", "1E+400", "0." + "3" * 60)],
    "UUID": uuid.UUID(int=2**127 + 5),
    "enums": [Colour.CRIMSON, Colour.BLUE, Level.LOW, Mode.TRAIN, Access(0), Access.READ | Access.WRITE, Bits(9)],
    "namedtuples": [Pair(1, torch.ones(1)), Point(2), noted(NotedPair(1, 2), note="x")],
    "dataclasses": [noted(Rollout(torch.ones(2)), extra=[1]), Rollout.Inner(1), noted(Frozen(2), _cache=3), _history()],
    "slots": [Slotted(torch.ones(1)), noted(Slotted(1), later=2), noted(SlottedChild(1), extra=2)],
    "pydantic": [_settings(), Settings(), Box[int](item=1), Box(item=(1,)), Numbers([1, 2])],
    "namespaces": [argparse.Namespace(lr=0.1, data=Path("x")), types.SimpleNamespace(a=torch.ones(1), _b=None)],
    "arrays": [np.arange(6).astype(code) for code in "? i1 u2 q Q f2 f8 g c8 G >i4 >f8 S3 U2 M8[ns] m8[5s]".split()],  # noqa: SIM905
    "array layouts": [_GRID.T, _GRID[:, ::2, 1:], _GRID[::-1], _GRID.astype(">f4")[..., ::2], np.array(2.5), _GRID[:0]],
    "read-only arrays": [np.broadcast_to(np.arange(3), (2, 3)), np.frombuffer(b"abcdefghi", "<u4", offset=1)],
    "structured arrays": [_RECORDS, _RECORDS["pose"], _RECORDS[::-1], np.zeros(2, "u1,f8")["f1"], np.zeros(3, [])],
    "object arrays": [_objects(), np.array(None), np.empty((0, 2), object)],
    "numpy scalars": [np.float64(1), np.float32("nan"), np.bool_(1), np.longlong(2), np.uint8(3), np.complex64(1j)],
    "odd numpy scalars": [np.str_("a\0"), np.str_(), np.bytes_(b"\0"), np.datetime64("NaT", "s"), _RECORDS[0]],
    "numpy dtypes": [np.dtype(code) for code in ("f4", ">u2", "O", "U5", "S", "M8", "(2,3)i4", "i1,O", _RECORD)],
    "torch's small types": [torch.bfloat16, torch.qint8, torch.device("cuda:3"), torch.device("cpu"), torch.Size([2])],
    "torch's version": torch.__version__,
    "Python's generator": used(random.Random(1), lambda generator: generator.gauss(0, 1)),
    "numpy's generators": [
        used(np.random.RandomState(1), np.random.RandomState.randn),
        np.random.RandomState(np.random.PCG64(2)),
        used(np.random.default_rng([1, 2]), lambda generator: (generator.spawn(2), generator.random(dtype="f4"))),
        *(np.random.Generator(bits(3)) for bits in (np.random.MT19937, np.random.Philox, np.random.SFC64)),
    ],
    "torch's generator": used(torch.Generator().manual_seed(1), lambda generator: torch.randn(3, generator=generator)),
    "tensors": [torch.tensor(1.5), torch.empty(0, 3), torch.arange(6).view(2, 3).t(), torch.tensor([1 + 2j]).conj()],
    "parameters": [torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.arange(2), False), Gate(torch.ones(1))],
    "tensor subclass": noted(torch.ones(2).as_subclass(Image), space="rgb"),
    "wrapper subclasses": [
        Scaled(torch.arange(3), torch.ones(1)),
        torch.nn.Parameter(Scaled(Scaled(torch.arange(2), torch.ones(())), torch.ones(1), "s")),
    ],
    "exceptions": [
        ValueError("bad", 1),
        KeyError("k"),
        StopIteration(3),
        FileNotFoundError(2, "No such file", "a", None, "b"),
        ModuleNotFoundError("no x", name="x", path="y"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SyntaxError("bad", ("f.py", 1, 2, "x")),
        torch.OutOfMemoryError("full"),
        Diverged(3, loss=1.5),
    ],
    "registered": [Celsius(20.5), Celsius(torch.ones(2))],
    "pytree": [Keyed(b=torch.ones(1), a=2), torch.max(torch.eye(2), dim=0)],
    **sparse_tensors(),
}
