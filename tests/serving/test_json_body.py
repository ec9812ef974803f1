import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lcerank.config.server import ServerConfig
from lcerank.serving.json_body import parse_body
from lcerank.serving.responses import JsonResponse, RequestError

STRINGS = st.text('\\",[]{}a\n\x7fé😀', max_size=8)
VALUES = st.recursive(
    STRINGS | st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(STRINGS, values, max_size=4),
)


def count_values(value):
    if not isinstance(value, list | dict):
        return 0
    return max(len(value), 1) + sum(map(count_values, value.values() if isinstance(value, dict) else value))


@settings(max_examples=200)
@given(st.lists(VALUES, min_size=2, max_size=4), st.booleans())
def test_parse_body_counts_values_exactly_whatever_strings_contain(content, ensure_ascii):
    body, value_count = json.dumps(content, ensure_ascii=ensure_ascii).encode(), count_values(content)

    assert parse_body(body, ServerConfig(max_json_values=value_count)) == content
    with pytest.raises(RequestError, match=f"has {value_count} JSON values"):
        parse_body(body, ServerConfig(max_json_values=value_count - 1))


def test_parse_body_accepts_depth_up_to_limit():
    assert parse_body(b"[" * 100 + b"]" * 100, ServerConfig())
    with pytest.raises(RequestError, match="nested more than 100"):
        parse_body(b'{"a":' * 101 + b"0" + b"}" * 101, ServerConfig())


def test_response_does_not_expand_non_ascii_text():
    text = "\x7fé😀" * 1000

    assert len(JsonResponse(text).body) == len(text.encode()) + 2
