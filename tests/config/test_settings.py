from argparse import SUPPRESS, ArgumentParser
from dataclasses import dataclass

import numpy as np
import pytest

from lcerank.cli.options import add_settings
from lcerank.config.settings import BOOLEAN, FRACTION, Config, declare_setting, require_integer
from lcerank.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ExampleConfig(Config):
    retry_count: int = declare_setting(3, require_integer(), "attempts per request")
    jitter: float | None = declare_setting(None, FRACTION, "random fraction of the delay")
    caching: bool = declare_setting(True, BOOLEAN, "cache responses")


def test_one_declaration_gives_flag_help_and_value():
    parser = ArgumentParser(argument_default=SUPPRESS)
    add_settings(parser, ExampleConfig())

    arguments = vars(parser.parse_args(["--jitter", "0.5", "--no-caching"]))

    assert ExampleConfig.pop_from(arguments) == ExampleConfig(retry_count=3, jitter=0.5, caching=False)
    assert "attempts per request (default: 3)" in parser.format_help()
    assert "do not cache responses" in parser.format_help()


def test_pop_from_leaves_other_keywords_and_ignores_none():
    keywords = {"retry_count": None, "jitter": 1, "output": "out"}

    assert ExampleConfig.pop_from(keywords).to_dict() == {"retry_count": 3, "jitter": 1, "caching": True}
    assert keywords == {"output": "out"}


def test_numpy_integer_is_stored_as_int():
    assert type(ExampleConfig(retry_count=np.int64(2)).retry_count) is int


@pytest.mark.parametrize(
    ("name", "value"), [("retry_count", 0), ("retry_count", None), ("retry_count", True), ("jitter", float("nan"))]
)
def test_invalid_value_raises_with_name_and_value(name, value):
    with pytest.raises(InputError, match=f"`{name}` must be .*; got {value}"):
        ExampleConfig(**{name: value})
