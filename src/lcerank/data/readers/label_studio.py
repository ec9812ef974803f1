"""Label Studio's JSON export: tasks with their `data` and each annotator's `annotations`."""

from collections.abc import Iterator, Mapping
from typing import Any

from lcerank.data.readers.columns import ColumnSchema
from lcerank.errors import InputError

_GRADE_CONTROL_TYPES = ("choices", "rating", "number")


def is_label_studio(record: Mapping[str, Any]) -> bool:
    return isinstance(record.get("data"), Mapping) and isinstance(record.get("annotations"), list)


def flatten_record(task: Mapping[str, Any], schema: ColumnSchema) -> Iterator[dict[str, Any]]:
    """Yield the task's `data` once per annotation, with its grade. A skipped or unannotated task has an empty grade."""
    if "grade" not in schema.names:
        yield dict(task["data"])
        return
    results = [annotation["result"] for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    requested_name = schema.user_columns.get("grade")
    for result in results or [[]]:
        grades = _collect_grades(result)
        if requested_name in task["data"] and requested_name not in grades and requested_name != "grade":
            yield dict(task["data"])
        elif requested_name not in (None, "grade") or requested_name in grades:
            yield task["data"] | {requested_name: grades.get(requested_name)}
        else:
            yield task["data"] | {"grade": _select_grade(grades, result, schema)}


def _collect_grades(result: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the value of each control in `result` that can hold a grade, by the control's name."""
    values = {item["from_name"]: item["value"][item["type"]] for item in result if item["type"] in _GRADE_CONTROL_TYPES}
    return {name: " | ".join(value) if isinstance(value, list) else value for name, value in values.items()}


def _select_grade(grades: dict[str, Any], result: list[Mapping[str, Any]], schema: ColumnSchema) -> Any:
    if result and not grades:
        types = ", ".join(sorted({repr(item["type"]) for item in result}))
        raise InputError(f"the annotation has only {types} results. Grade each pair with Choices, Rating or Number.")
    names = [name for name in grades if schema.is_known_name(name)] or list(grades)
    if len(names) > 1:
        raise InputError(f"the grade could be {' or '.join(map(repr, names))}. Name the right one with --grade-column.")
    return grades[names[0]] if names else None
