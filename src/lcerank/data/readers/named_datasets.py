"""Data sets that ir_datasets provides by name, such as msmarco-document/train."""

import re
from pathlib import Path
from typing import Any

from lcerank.data.readers.columns import ColumnSchema, Roles, Rows
from lcerank.errors import InputError, MissingExtraError, require_extra

_DATASET_NAME = re.compile(r"[a-z][\w.-]*(/[\w.-]+)*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[a-z]{2,8}$", re.IGNORECASE)
_ENTITY_TYPES = {"documents": "docs", "queries": "queries", "qrels": "qrels", "results": "scoreddocs"}


def is_dataset_name(source: object) -> bool:
    """Return whether `source` is an ir_datasets name. If its first component exists locally, it is a path instead."""
    if not isinstance(source, str) or not _DATASET_NAME.fullmatch(source) or _FILE_SUFFIX.search(source):
        return False
    return not Path(source.split("/")[0]).exists()


def find_labelled_splits(name: str) -> dict[str, str]:
    """Return the names that have qrels, by split: `name` itself, or else its train, dev and test children."""
    if _load_dataset(name).has_qrels():
        return {next((split for split in ("dev", "test") if split in name.split("/")[1:]), "train"): name}
    import ir_datasets

    children, registered = {split: f"{name}/{split}" for split in ("train", "dev", "test")}, {*ir_datasets.registry}
    return {key: child for key, child in children.items() if child in registered and _load_dataset(child).has_qrels()}


def has_queries(name: str) -> bool:
    return _load_dataset(name).has_queries()


def read_dataset_rows(name: str, schema: ColumnSchema) -> Rows:
    dataset = _load_dataset(name)
    entity_type = _ENTITY_TYPES.get(schema.kind)
    if entity_type is None or not dataset.has(entity_type):
        raise InputError(f"The ir_datasets name {name!r} has no {entity_type or schema.kind}. Pass another, or a file.")
    try:
        for item_number, item in enumerate(getattr(dataset, f"{entity_type}_iter")(), 1):
            fields = _extract_fields(name, entity_type, item, schema)
            yield item_number, Roles(fields), tuple(fields.values())
    except (OSError, RuntimeError) as error:
        raise InputError(f"ir_datasets could not fetch {name!r}: {error}. Check the network, or pass files.") from None


def _extract_fields(name: str, entity_type: str, item: Any, schema: ColumnSchema) -> dict[str, Any]:
    if entity_type == "docs":
        text = _find_text(item, schema.user_columns.get("text", ""), "text", "body", "abstract")
        if text is None and hasattr(item, "default_text"):  # `default_text` includes the title.
            return {"id": item.doc_id, "text": item.default_text()}
        extras = {field: getattr(item, field) for field in ("title", "url") if field in item._fields}
        return {"id": item.doc_id, "text": _get_default_text(name, item, "text") if text is None else text} | extras
    if entity_type == "queries":
        text = _find_text(item, schema.user_columns.get("query", ""))
        return {"query_id": item.query_id, "query": _get_default_text(name, item, "query") if text is None else text}
    value = {"grade": item.relevance} if entity_type == "qrels" else {"score": item.score}
    return {"query_id": item.query_id, "id": item.doc_id} | value


def _find_text(item: Any, *field_names: str) -> str | None:
    """Return the first of `field_names` that is a string attribute of `item`."""
    return next((text for field in field_names if isinstance(text := getattr(item, field, None), str)), None)


def _get_default_text(name: str, item: Any, role: str) -> str:
    """Return `item.default_text()` or, for record types without that method, the field with a conventional name."""
    text = item.default_text() if hasattr(item, "default_text") else _find_text(item, "text", "query", "code")
    if text is None:
        fields = ", ".join(repr(field) for field in item._fields[1:] if isinstance(getattr(item, field), str))
        raise InputError(
            f"The ir_datasets name {name!r} has no default {role} field. Its text fields are {fields or 'none'}. "
            f"Name one with --{role}-column."
        )
    return text


def _load_dataset(name: str) -> Any:
    try:
        with require_extra("datasets"):
            import ir_datasets
        return ir_datasets.load(name)
    except MissingExtraError as error:
        raise InputError(f"{name} does not exist. Check the path. Is it an ir_datasets name? {error}") from None
    except KeyError:
        raise InputError(f"{name} does not exist, as a path or as an ir_datasets name. Check it.") from None
