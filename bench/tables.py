"""Print results as Markdown tables, aligned for a terminal."""

from collections.abc import Sequence


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    separator_row = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    for first, *rest in (header, separator_row, *rows):
        print("| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) + " |")
    print(flush=True)
