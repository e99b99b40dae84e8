"""What a record's field starts as when the sender's class, which may be a checkpoint's, did not have it yet."""

import dataclasses
import sys
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

Default = Callable[[Any], Any] | None  # given the instance so far; None if the field must have a value
_TAKES_DATA = "default_factory_takes_validated_data"  # which older releases of pydantic lack


def defaults_of(cls: type, inherited: Collection[str]) -> dict[str, Default]:
    """The fields that an instance of a dataclass or an attrs class needs. It reads the `inherited` from its class."""
    defaults: dict[str, Default] = {}
    for field in dataclasses.fields(cls) if is_dataclass(cls) else ():
        if field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = partial(_dataclass_default, field)
        elif field.init:
            defaults[field.name] = None
    for attribute in getattr(cls, "__attrs_attrs__", ()) if is_attrs(cls) else ():
        if attribute.default is not sys.modules[type(attribute).__module__].NOTHING:
            defaults[attribute.name] = partial(_attrs_default, attribute)
        elif attribute.init:
            defaults[attribute.name] = None
    return {name: default for name, default in defaults.items() if name not in inherited}


def is_dataclass(cls: type) -> bool:
    return any("__dataclass_fields__" in vars(parent) for parent in cls.__mro__)


def is_attrs(cls: type) -> bool:
    return any("__attrs_attrs__" in vars(parent) for parent in cls.__mro__)


def _dataclass_default(field: Any, _instance: Any) -> Any:
    return field.default_factory() if field.default is dataclasses.MISSING else field.default


def _attrs_default(attribute: Any, instance: Any) -> Any:
    value = attribute.default
    converter = attribute.converter
    if isinstance(value, sys.modules[type(attribute).__module__].Factory):
        value = value.factory(instance) if value.takes_self else value.factory()
    if hasattr(converter, "takes_field"):  # an attrs.Converter
        return converter.converter(value, *[instance] * converter.takes_self, *[attribute] * converter.takes_field)
    return value if converter is None else converter(value)


def pydantic_defaults(cls: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """The default of each field and private attribute of a model that `attributes` lack."""
    found: dict[str, Any] = {}
    for name, field in cls.model_fields.items():
        if name not in attributes and not field.is_required():
            data = {"validated_data": attributes | found} if getattr(field, _TAKES_DATA, False) else {}
            found[name] = field.get_default(call_default_factory=True, **data)
    for name, private in cls.__private_attributes__.items():
        if name not in attributes and private.default_factory is not None:
            found[name] = private.default_factory(*[attributes | found] * bool(getattr(private, _TAKES_DATA, False)))
        elif name not in attributes and private.default is not sys.modules["pydantic_core"].PydanticUndefined:
            found[name] = private.get_default()
    return found
