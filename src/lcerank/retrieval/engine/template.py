"""Search templates: the user's request body, into which the query text is inserted as a value, never as syntax."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lcerank.errors import InputError
from lcerank.storage.artifacts import StrPath

PLACEHOLDER = "{{query}}"

_DEFAULT_TEMPLATE = {"query": {"multi_match": {"query": PLACEHOLDER}}}
_SEARCH_KEYS = {"query", "retriever", "knn"}
_IGNORED_KEYS = {"from", "aggs", "aggregations", "highlight", "suggest"}
_CODE_KEYS = {"script", "minimum_should_match_script", "kql", "wrapper"}
# Elasticsearch retrievers with a rank window, which defaults to 10 and must not be smaller than `size`.
_COMPOUND_RETRIEVERS = {"rrf", "linear", "text_similarity_reranker", "rule", "pinned"}
_WINDOW_KEYS = "rank_window_size", "window_size"  # The second is the name before Elasticsearch 8.15.


def _escape_pattern(pattern: str, text: str) -> str:
    return re.sub(pattern, r"\\\g<0>", text)


def _escape_query_string(text: str) -> str:
    escaped = _escape_pattern(r'[-+=&|!(){}\[\]^"~*?:\\/]|\b(?:AND|OR|NOT)\b', text)
    # Even an escaped < or > starts a range. An unescaped space instead could leave the template's parentheses empty.
    return re.sub("[<>]", r"\\ ", escaped)


# The outermost matching key applies, because the keys below it can be the user's field names.
_ESCAPE_FUNCTIONS: dict[str, Callable[[str], str]] = {
    "query_string": _escape_query_string,
    "simple_query_string": partial(_escape_pattern, r'[-+|"*()~\\]'),
    "wildcard": partial(_escape_pattern, r"[*?\\]"),
    "regexp": partial(_escape_pattern, r"[^\w\s]"),
    **dict.fromkeys(("match", "match_phrase", "match_phrase_prefix", "match_bool_prefix", "params"), str),
    **dict.fromkeys(("term", "terms", "prefix", "fuzzy", "neural", "neural_sparse"), str),
}


def load_template(source: StrPath | Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a validated search body from `source`: a body or a query clause, as a mapping or a JSON file."""
    source = _DEFAULT_TEMPLATE if source is None else source
    body = dict(source) if isinstance(source, Mapping) else _read_template_file(Path(source))
    body = {"query": body} if _SEARCH_KEYS.isdisjoint(body) else body
    template = {key: value for key, value in body.items() if key not in _IGNORED_KEYS}
    try:
        if fill_template(template, "a") == fill_template(template, "b"):
            raise InputError(f'no {PLACEHOLDER} found. Put "{PLACEHOLDER}" in the value that receives the query text.')
    except InputError as error:
        raise InputError(f"{'The template' if isinstance(source, Mapping) else source}: {error}") from None
    return template


def fill_template(node: Any, text: str, path: tuple[str, ...] = ()) -> Any:
    """Return a copy of `node`, which is at `path` in a template, with the escaped `text` for each placeholder."""
    if isinstance(node, Mapping):
        if any("{{" in key for key in node):
            raise InputError(f"a key under {'.'.join(path) or 'the top level'} has a placeholder. Put it in a value.")
        return {key: fill_template(value, text, (*path, key)) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [fill_template(item, text, path) for item in node]
    if not isinstance(node, str):
        return node
    if unknown_placeholder := re.search(r"\{\{(?!query\}\})[^{}]*\}\}", node):
        raise InputError(
            f"only {PLACEHOLDER} is substituted, and {'.'.join(path)} has {unknown_placeholder[0]}. Use a literal."
        )
    return node.replace(PLACEHOLDER, _get_escape_function(path)(text)) if PLACEHOLDER in node else node


def set_result_count(template: dict[str, Any], k: int) -> dict[str, Any]:
    """Return a copy of `template` that requests `k` results, or as many as its smallest rank window allows.

    An explicit window is kept, because changing it changes the ranking. A missing one is set to the result count.
    """
    template = json.loads(json.dumps(template))
    retrievers = list(_find_compound_retrievers([template.get("retriever"), template.get("rank")]))
    size = min([k, *(int(retriever[key]) for retriever in retrievers for key in _WINDOW_KEYS if key in retriever)])
    for retriever in retrievers:
        if retriever.keys().isdisjoint(_WINDOW_KEYS):
            retriever["rank_window_size"] = size
    return template | {"size": size}


def _find_compound_retrievers(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _find_compound_retrievers(item)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key in _COMPOUND_RETRIEVERS and isinstance(value, dict):
                yield value
            if key not in ("query", "filter"):  # Query clauses reuse these names, and contain field names.
                yield from _find_compound_retrievers(value)


def _read_template_file(path: Path) -> dict[str, Any]:
    remedy = f"Pass a file with the body of a search, such as {json.dumps(_DEFAULT_TEMPLATE)}."
    try:
        body = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"The template {path} cannot be read: {error.strerror}. {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. {remedy}") from None
    if not isinstance(body, dict):
        raise InputError(f"{path} is not a JSON object. {remedy}")
    return body


def _get_escape_function(path: tuple[str, ...]) -> Callable[[str], str]:
    for key in path:
        if key in _ESCAPE_FUNCTIONS:
            return _ESCAPE_FUNCTIONS[key]
    if not _CODE_KEYS.isdisjoint(path):
        raise InputError(
            f"at {'.'.join(path)} the query text would be run as code. "
            f"Put {PLACEHOLDER} in a script's params, or in a clause such as match."
        )
    return str
