"""The result type of the data checks."""

from dataclasses import dataclass

from lcerank.data.readers.text_files import quote_excerpt


@dataclass(frozen=True)
class DataDiagnostic:
    """A problem in `count` of `total` examined items. If `warning` is false, it is an informational note."""

    name: str
    count: int
    total: int
    message: str
    example: str
    remedy: str
    warning: bool

    def __str__(self) -> str:
        example = self.example and f"For example: {self.example}."
        lines = filter(None, [self.message, example, self.remedy])
        return ("Warning: " if self.warning else "Note: ") + "\n  ".join(lines)


def format_example(text_id: str, text: str) -> str:
    """Format `text_id` and the start of `text`, with control characters escaped."""
    return f"{text_id!r} ({quote_excerpt(text)})"
