"""Settings declared once: a field's default, constraint and help text define its validation and its flag."""

import dataclasses
import difflib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self, get_args

from lcerank.errors import InputError


@dataclass(frozen=True)
class Constraint:
    """The values that a setting accepts.

    `normalize` converts equivalent spellings before `accepts` tests the value. `expected` describes the valid values
    in an error message, and `argparse_options` says how a flag's text is parsed.
    """

    accepts: Callable[[Any], bool]
    expected: str
    argparse_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    normalize: Callable[[Any], Any] = lambda value: value

    def validate(self, name: str, value: Any) -> Any:
        """Return `value` normalised, or raise an `InputError` that names the setting `name`."""
        if not self.accepts(value := self.normalize(value)):
            raise InputError(f"`{name}` must be {self.expected}; got {value!r}.")
        return value


def require_choice(literal: Any) -> Constraint:
    """Accept the values of the `Literal` type `literal`."""
    choices = get_args(literal)
    return Constraint(lambda value: value in choices, " or ".join(choices), {"choices": choices})


def require_integer(minimum: int = 1) -> Constraint:
    return Constraint(
        lambda value: type(value) is int and value >= minimum,
        f"an integer, {minimum} or more",
        {"type": int, "metavar": "N"},
        lambda value: int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value,
    )


def require_number(is_in_range: Callable[[float], bool], range_description: str) -> Constraint:
    """Accept finite numbers for which `is_in_range` holds."""

    def is_valid(value: Any) -> bool:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return is_number and abs(value) <= sys.float_info.max and is_in_range(value)

    return Constraint(is_valid, f"a number {range_description}", {"type": float, "metavar": "X"})


def require_text(expected: str, metavar: str = "NAME") -> Constraint:
    """Accept a non-empty string, or a path, which is converted to a string."""
    return Constraint(
        lambda value: isinstance(value, str) and bool(value),
        expected,
        {"metavar": metavar},
        lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value,
    )


POSITIVE = require_number(lambda value: value > 0, "above 0")
NON_NEGATIVE = require_number(lambda value: value >= 0, "of 0 or more")
FRACTION = require_number(lambda value: 0 <= value <= 1, "from 0 to 1")
BOOLEAN = Constraint(lambda value: value in (True, False), "true or false", {"action": "store_true"})
MODEL = require_text("a Hugging Face name or a model directory", "MODEL")
DIRECTORY = require_text("a directory path", "DIR")


def declare_setting(default: Any, constraint: Constraint, help: str) -> Any:
    """Return a field of a `Config`. A `default` of None makes None a valid value."""
    return dataclasses.field(default=default, metadata={"constraint": constraint, "help": help})


@dataclass(frozen=True, kw_only=True)
class Config:
    """Base class for a frozen group of settings, each made by `declare_setting`.

    A field's name is its keyword, its flag and its key in stored JSON, so a released name never changes.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, field.metadata["constraint"].validate(field.name, value))

    @classmethod
    def get_setting_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def pop_from(cls, keywords: dict[str, Any]) -> Self:
        """Remove this class's settings from `keywords`, and return a config with their values."""
        return cls().replace(**pop_keywords(keywords, *cls.get_setting_names()))

    def replace(self, /, **overrides: Any) -> Self:
        """Return a copy with `overrides` applied. An override of None is ignored."""
        names = self.get_setting_names()
        for name in overrides:
            if name not in names:
                close_matches = difflib.get_close_matches(name, names, n=1)
                hint = (
                    f"did you mean {close_matches[0]}?" if close_matches else f"available settings: {', '.join(names)}."
                )
                raise InputError(f"Unknown setting {name!r}; {hint}")
        return dataclasses.replace(self, **{name: value for name, value in overrides.items() if value is not None})

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.get_setting_names()}


def pop_keywords(keywords: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove and return the entries of `keywords` that are in `names`."""
    return {name: keywords.pop(name) for name in names if name in keywords}


def format_flag(name: str) -> str:
    """Return the command-line flag of the setting `name`."""
    return "--" + name.replace("_", "-")
