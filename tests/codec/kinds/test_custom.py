"""register_type, allow_pickle, and classes that differ between sender and receiver."""

import dataclasses
import enum
import sys
import types
from collections import defaultdict, namedtuple
from fractions import Fraction

import numpy as np
import pydantic
import pytest
import torch

from dualplane import DecodeError, EncodeError, register_type
from dualplane.codec import flatten
from dualplane.codec.kinds.custom import conversions
from tests.codec.roundtrip import CODEC, PICKLING, picture, send, send_into
from tests.codec.samples import Celsius, Opaque, Rollout


@pytest.fixture(autouse=True)
def _forget_registrations():
    before = dict(conversions)
    yield
    conversions.clear()
    conversions.update(before)


@pytest.mark.parametrize("value", [Rollout(1), {1}, (1,), np.ones(1), torch.nn.Parameter(torch.ones(1))], ids=type)
def test_registration_takes_precedence(value):
    send(value)
    register_type(type(value), lambda _: "plain", lambda plain: f"from {plain}")
    assert send([value], PICKLING) == ["from plain"]
    assert flatten(value).leaves == ["plain"]


def test_a_class_defined_in_a_function_can_be_registered_and_its_tensors_travel_apart():
    class Local(Opaque):
        pass

    register_type(Local, vars, lambda plain: Local(**plain))
    value = Local(weights=torch.ones(3))
    assert CODEC.split(value)[1][0] is value.weights
    assert picture(send(value)) == picture(value)


def test_registration_does_not_turn_a_subclass_into_its_base():
    with pytest.raises(EncodeError, match="Kelvin"):
        CODEC.split(type("Kelvin", (Celsius,), {})(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((1, str, int), "must be a class"), ((dict, str, int), "already plain"), ((Opaque, str, 1), "from_plain must")],
)
def test_bad_registrations_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        register_type(*arguments)


def test_failing_conversions_are_reported_with_their_path_and_cause():
    register_type(Opaque, lambda value: 1 / value.number, lambda plain: plain.missing)
    with pytest.raises(EncodeError, match=r"value\['a'\].*ZeroDivisionError") as caught:
        CODEC.split({"a": Opaque(number=0)})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(DecodeError, match=r"value\['a'\] cannot be rebuilt.*Opaque.*AttributeError"):
        send({"a": Opaque(number=1)})


@pytest.mark.parametrize("to_plain", [lambda value: value, lambda _: Opaque()])
def test_a_conversion_that_never_gets_plain_is_refused(to_plain):
    register_type(Opaque, to_plain, Opaque)
    with pytest.raises(EncodeError, match=r"contains itself|levels deep"):
        CODEC.split(Opaque())


def test_a_receiver_that_has_not_registered_the_type_is_told_so():
    skeleton, _, _ = CODEC.split([Celsius(1)])
    del conversions[Celsius]
    with pytest.raises(DecodeError, match=r"value\[0\].*Celsius is not registered here.*register_type"):
        CODEC.join(skeleton, [])


def test_pickle_carries_only_what_nothing_else_can():
    value = Opaque(weights=torch.ones(50_000), array=np.ones(50_000), heat=Celsius(torch.ones(1)), third=Fraction(1, 3))
    value.again = value.weights
    skeleton, _, specs = PICKLING.split(value)
    assert [spec.nbytes for spec in specs] == [200_000, 400_000, 4]
    assert len(skeleton) < 1000
    received = send(value, PICKLING)
    assert picture(received) == picture(value)
    assert received.again is received.weights
    assert PICKLING.split(Rollout(1))[0] == CODEC.split(Rollout(1))[0]


def test_a_pickled_module_keeps_its_parameters_and_their_ties():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    model[2].weight = model[0].weight
    received, state = send((model, model.state_dict()), PICKLING)
    assert picture(received.state_dict()) == picture(model.state_dict())
    assert received[2].weight is received[0].weight
    assert received[0].weight.requires_grad
    assert state["0.weight"].data_ptr() == received[0].weight.data_ptr()


def test_pickle_steps_in_for_known_types_that_hold_the_unknown():
    records = np.array([(1, "a")], "i4,O")
    mapping, received = send([defaultdict(Opaque, a=1), records], PICKLING)
    assert (mapping.default_factory, received.tolist()) == (Opaque, [(1, "a")])


def test_out_reaches_tensors_inside_a_pickle():
    out = [Opaque(weights=torch.zeros(2)), defaultdict(Opaque, a=torch.zeros(1))]
    received = send_into([Opaque(weights=torch.ones(2)), defaultdict(Opaque, a=torch.ones(1))], out, PICKLING)
    assert received[0].weights is out[0].weights
    assert (out[0].weights.tolist(), out[1]["a"].tolist()) == ([1, 1], [1])


UNPICKLED = []


def _note_unpickling():
    UNPICKLED.append(True)


class Noisy:
    def __reduce__(self):
        return _note_unpickling, ()


def test_a_receiver_without_allow_pickle_never_unpickles():
    with pytest.raises(DecodeError, match=r"value\['a'\].*pickled.*allow_pickle=True"):
        send({"a": Noisy()}, PICKLING, receiver=CODEC)
    PICKLING.outline(PICKLING.split({Noisy(): Noisy()})[0])
    assert UNPICKLED == []
    send(Noisy(), PICKLING)
    assert UNPICKLED.pop()


def install(monkeypatch, module_name, cls):
    """Make `cls` the class `Thing` of a new module."""
    cls.__module__, cls.__qualname__ = module_name, "Thing"
    module = types.ModuleType(module_name)
    module.Thing = cls
    monkeypatch.setitem(sys.modules, module_name, module)
    return cls


def record(*fields):
    return dataclasses.make_dataclass("Thing", fields)


@pytest.mark.parametrize(("sender", "receiver"), [("__main__", "__mp_main__"), ("__mp_main__", "__main__")])
def test_the_script_has_two_names(sender, receiver, monkeypatch):
    with monkeypatch.context() as patch:
        skeleton, _, _ = CODEC.split(install(patch, sender, record("x"))(1))
    cls = install(monkeypatch, receiver, record("x"))
    assert CODEC.join(skeleton, []) == cls(1)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (record("x"), type("Thing", (), {}), "another kind of class"),
        (record("x"), namedtuple("Thing", "x"), "another kind of class"),
        (record("x"), record("x", "y"), "lacks the field 'y'"),
        (namedtuple("Thing", "x"), namedtuple("Thing", "y"), r"fields are \('y',\) here"),
        (enum.Enum("Thing", "OLD"), enum.Enum("Thing", "NEW"), "no member 'OLD'"),
    ],
)
def test_a_class_that_differs_on_the_receiver_is_a_decode_error(theirs, ours, message, monkeypatch):
    skeleton, _, _ = CODEC.split({"a": install(monkeypatch, "things", theirs)(1)})
    install(monkeypatch, "things", ours)
    with pytest.raises(DecodeError, match=rf"^value\['a'\] cannot be rebuilt.*{message}"):
        CODEC.join(skeleton, [])


def model(**fields):
    return pydantic.create_model("Thing", x=(int, ...), **fields)


GAINED = [("y", int, 5), ("z", list, dataclasses.field(default_factory=list))]


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        (record("x"), record("x", *GAINED)),
        (record("x"), dataclasses.make_dataclass("Thing", ["x", *GAINED], slots=True, frozen=True)),
        (record("x"), record("x", GAINED[0], ("z", list, dataclasses.field(default_factory=list, init=False)))),
        (namedtuple("Thing", "x"), namedtuple("Thing", "x y z", defaults=[5, []])),
        (model(), model(y=(int, 5), z=(list, pydantic.Field(default_factory=list)))),
    ],
)
def test_a_field_that_was_added_with_a_default_takes_its_default(older, newer, monkeypatch):
    skeleton, _, _ = CODEC.split(install(monkeypatch, "things", older)(x=1))
    install(monkeypatch, "things", newer)
    thing = CODEC.join(skeleton, [])
    assert (thing, thing.y, thing.z) == (newer(x=1), 5, [])


def test_so_does_a_private_attribute_of_a_model(monkeypatch):
    class Newer(pydantic.BaseModel):
        x: int
        _seen: list = pydantic.PrivateAttr(default_factory=list)
        _count: int = 3
        _unset: int

    skeleton, _, _ = CODEC.split(install(monkeypatch, "things", model())(x=1))
    install(monkeypatch, "things", Newer)
    assert CODEC.join(skeleton, []) == Newer(x=1)
