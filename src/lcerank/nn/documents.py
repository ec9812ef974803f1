"""Conversion of a caller's document to a model's input fields.

Each text field is used as input, ignored as metadata, or returned in `unread_fields`. An unused field that could be
the document's body raises `InputError`.
"""

import datetime
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

from lcerank.errors import InputError

# Field names below are normalised as by `_normalize_name`.
_CONTENT_NAMES = frozenset(
    """text content contents body pagecontent passage passagetext paragraph paragraphs chunk chunktext document
    documenttext doctext bodytext fulltext textcontent""".split()  # noqa: SIM905
)
# Objects in which a search engine or a vector store returns a document's own fields.
_PAYLOAD_NAMES = frozenset({"source", "fields", "payload", "properties", "entity", "document", "node"})
# Objects that may supply a model's field, and whose other entries are known to be unused.
_METADATA_OBJECT_NAMES = frozenset({"metadata", "meta"})
_METADATA_NAME_PATTERN = re.compile(
    r"(doc|document|chunk|parent|node|query|q|uu)?(id|no)|ur[il]|link|source|(file)?path|filename|index|(mime)?type"
    r"|authors?|date|lang(uage)?|categor(y|ies)|tags?|labels?|query|highlights?|sort|explanation|innerhits"
    r"|embeddings?|vectors?|classname"
)
# These bound the time spent on one document's lists and objects.
_MAX_FIELD_COUNT, _MAX_VALUE_COUNT, _MAX_INSPECTED_VALUE_COUNT = 2_000, 5_000, 200
_MIN_PROSE_WORD_COUNT = 4
_MIN_UNSPACED_PROSE_LENGTH = 10  # For scripts that put no spaces between words.
_REMEDY = "Pass the names of the fields to read as fields=[...] (rank_fields over HTTP), or rename the field."


class ParsedDocument(NamedTuple):
    content: str | dict[str, str]
    unread_fields: list[str]  # Text that is neither read nor metadata, and is too short to be the body.


class _Field(NamedTuple):
    path: str  # Such as "_source.title".
    name: str  # The last component of `path`, normalised.
    value: Any
    is_metadata: bool


def parse_document(document: Any, model_fields: Sequence[str], fields: Sequence[str] | None = None) -> ParsedDocument:
    """Return the text of `document` under the names in `model_fields`.

    If `fields` is not empty, the content is those fields joined in order, and all others are known to be unused.
    """
    if isinstance(document, str | bytes):
        return ParsedDocument(_convert_to_text(document, "text"), [])
    record = _convert_to_mapping(document)
    if fields:
        texts = (_convert_to_text(_get_field_value(record, path), path) for path in fields)
        return ParsedDocument(" ".join(filter(None, texts)), [])
    if all(name in model_fields and isinstance(value, str) for name, value in record.items()) and record:
        return ParsedDocument(dict(record), [])

    candidates = list(itertools.islice(_iterate_fields(record), _MAX_FIELD_COUNT + 1))
    if len(candidates) > _MAX_FIELD_COUNT:
        raise InputError(f"The document has over {_MAX_FIELD_COUNT:,} fields. {_REMEDY}")
    content: dict[str, str] = {}
    read_paths: set[str] = set()
    for name in model_fields:
        accepted_names = _CONTENT_NAMES if name == "text" else {_normalize_name(name)}
        if matches := [field for field in candidates if field.name in accepted_names or field.path == name]:
            content[name] = _select_text(name, matches, model_fields)
            read_paths.update(field.path for field in matches)
    unread = [field for field in candidates if field.path not in read_paths]
    return ParsedDocument(content, _validate_and_list_unread_fields(unread, content, model_fields))


def check_selected_fields(documents: Sequence[Any], fields: Sequence[str]) -> None:
    """Raise `InputError` if a name in `fields` is probably misspelt: no document has it, and other text is unread."""
    records = [_convert_to_mapping(document) for document in documents if not isinstance(document, str | bytes)]
    missing_paths = [path for path in fields if all(_get_field_value(record, path, ...) is ... for record in records)]
    unread = (field for record in records for field in _iterate_fields(record) if field.path not in fields)
    unread_values = (field.value for field in itertools.islice(unread, _MAX_FIELD_COUNT))
    has_prose = (isinstance(value, str) and _is_prose(value) for value in unread_values)
    if records and missing_paths and (len(missing_paths) == len(fields) or any(has_prose)):
        raise InputError(
            f"No document has the field {missing_paths[0]!r:.60}. Check its spelling in fields (rank_fields)."
        )


def _get_field_value(document: Any, path: str, default: Any = None) -> Any:
    """Return the value at `path`, which is a key or a dotted path through nested objects, or `default`."""
    value: Any = _convert_to_mapping(document)
    for key in [path] if path in value else path.split("."):
        if not isinstance(value, Mapping) or key not in value:
            return default
        value = value[key]
    return value


def get_body_field(model_fields: Sequence[str]) -> str:
    """Return the field that holds a document's main text."""
    return "text" if "text" in model_fields else model_fields[-1]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name[:100]).casefold()


def _convert_to_mapping(document: Any) -> Mapping[Any, Any]:
    if isinstance(document, Mapping):
        return document
    if hasattr(document, "get_content"):  # A LlamaIndex node.
        return {"text": document.get_content(), "metadata": document.metadata}
    if hasattr(document, "_asdict"):  # A named tuple, as from DataFrame.itertuples.
        return dict(document._asdict())
    if hasattr(document, "keys"):  # A pandas Series or a database row.
        return dict(document)
    if hasattr(document, "__dataclass_fields__") or hasattr(document, "model_dump"):  # Haystack, LangChain.
        return {name: getattr(document, name) for name in getattr(document, "__dataclass_fields__", vars(document))}
    raise InputError(f"A document must be a string or a mapping of fields, not {type(document).__name__}.")


def _iterate_fields(record: Mapping[Any, Any], prefix: str = "", is_metadata: bool = False) -> Iterator[_Field]:
    """Yield the entries of `record`, with payload and metadata objects expanded up to three levels deep."""
    for key, value in record.items():
        path, name = f"{prefix}{key!s:.200}", _normalize_name(str(key))
        is_container = name in _PAYLOAD_NAMES or name in _METADATA_OBJECT_NAMES
        if is_container and isinstance(value, Mapping) and prefix.count(".") < 3:
            yield from _iterate_fields(value, f"{path}.", is_metadata or name in _METADATA_OBJECT_NAMES)
        else:
            yield _Field(path, name, value, is_metadata)


def _select_text(name: str, matches: list[_Field], model_fields: Sequence[str]) -> str:
    """Return the one text that `matches` hold for the model's field `name`. Metadata fields are the fallback."""
    matches = [field for field in matches if field.path == name or field.path not in model_fields]
    for is_metadata in False, True:
        fields = (field for field in matches if field.is_metadata == is_metadata)
        texts = {field.path: _convert_to_text(field.value, field.path) for field in fields}
        paths_by_text = {text: path for path, text in texts.items() if text and not text.isspace()}
        if len(paths_by_text) > 1:
            first, second, *_ = paths_by_text.values()
            raise InputError(f"The fields {first!r:.60} and {second!r:.60} could both be the {name}. {_REMEDY}")
        if paths_by_text:
            return next(iter(paths_by_text))
    return ""


def _validate_and_list_unread_fields(
    unread: list[_Field], content: dict[str, str], model_fields: Sequence[str]
) -> list[str]:
    """Return the paths of minor unread text, and raise `InputError` for text that could be the document's body."""
    body_field = get_body_field(model_fields)
    has_body, read_length = body_field in content, sum(map(len, content.values()))
    unread_paths = []
    for field in unread:
        is_metadata = field.is_metadata or _METADATA_NAME_PATTERN.fullmatch(field.name)
        # A model that was trained without the field "text" is known not to use it.
        if has_body and (is_metadata or field.name == "text"):
            continue
        values = itertools.islice(_iterate_values(field.value), max(_MAX_INSPECTED_VALUE_COUNT // len(unread), 4))
        texts = [_decode_text(value, "replace") for value in values if isinstance(value, str | bytes)]
        prose_length = sum(len(text) for text in texts if _is_prose(text))
        has_text = prose_length or (not is_metadata and any(map(_has_word, texts)))
        if prose_length > read_length or (has_text and not has_body):
            raise InputError(
                f"The field {field.path!r:.60} contains text but is not among the model's input fields: "
                f"{', '.join(model_fields)}. {_REMEDY}"
            )
        if has_text:
            unread_paths.append(field.path)
    if not content:
        field_names = ", ".join(field.path for field in unread[:10]) or "none"
        raise InputError(
            f"The document has none of the model's input fields ({', '.join(model_fields)}); "
            f"available fields: {field_names:.200}. {_REMEDY}"
        )
    return unread_paths


def _has_word(text: str) -> bool:
    """Return whether `text` has a word of letters, which identifiers, URLs and timestamps lack."""
    return any(not re.search(r"[\d_/@{]", word) and re.search(r"\w", word) for word in text[:200].split())


def _is_prose(text: str) -> bool:
    sample = text[:1000]
    if len(re.findall(r"(?:^|\s)[^\W\d_]", sample)) >= _MIN_PROSE_WORD_COUNT:
        return True
    return not sample.isascii() and sum(c.isalpha() and c >= "\u0e00" for c in sample) >= _MIN_UNSPACED_PROSE_LENGTH


def _iterate_values(value: Any) -> Iterator[Any]:
    """Yield `value` and everything nested in it, depth first and without recursion."""
    stack = [iter([value])]
    while stack:
        for item in stack[-1]:
            yield item
            if isinstance(item, Mapping | list | tuple | set) or getattr(item, "ndim", None):
                stack.append(iter(item.values() if isinstance(item, Mapping) else item))
                break
        else:
            stack.pop()


def _convert_to_text(value: Any, path: str, depth: int = 0) -> str:
    """Return a field's value as text: a missing value is empty, and the items of a list are joined by spaces."""
    if isinstance(value, str | bytes):
        try:
            return _decode_text(value, "strict")
        except UnicodeDecodeError:
            raise InputError(f"The field {path!r:.60} holds bytes that are not UTF-8. Decode it first.") from None
    if hasattr(value, "as_py") or hasattr(value, "tolist"):  # Arrow and NumPy values.
        return _convert_to_text(value.as_py() if hasattr(value, "as_py") else value.tolist(), path, depth)
    # NaN and NaT differ from themselves, and pandas.NA is neither equal nor unequal to itself.
    if value is None or (not isinstance(value, Mapping | list | tuple) and (value != value) is not False):
        return ""
    if isinstance(value, Number | datetime.date):
        # pandas stores an integer column that has missing values as floats.
        return str(value).removesuffix(".0")
    if depth == 0 and list(itertools.islice(_iterate_values(value), _MAX_VALUE_COUNT, _MAX_VALUE_COUNT + 1)):
        raise InputError(f"The field {path!r:.60} has over {_MAX_VALUE_COUNT:,} items. Pass it as one string.")
    if isinstance(value, Mapping | list | tuple) and depth < 8:
        if isinstance(value, Mapping):  # A content block such as {"type": "text", "text": ...}, or named sections.
            keys = [key for key in value if not _METADATA_NAME_PATTERN.fullmatch(_normalize_name(str(key)))]
            value = [value[key] for key in keys or value]
        return " ".join(filter(None, (_convert_to_text(item, path, depth + 1) for item in value)))
    raise InputError(f"The field {path!r:.60} holds a {type(value).__name__} that is not text. Pass a string.")


def _decode_text(value: str | bytes, errors: str) -> str:
    return value if isinstance(value, str) else value.decode("utf-8-sig", errors)
