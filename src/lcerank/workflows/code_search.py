"""A code search dataset, generated from the running Python's standard library."""

import ast
import json
import re
import sysconfig
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lcerank.errors import InputError

_SKIPPED_DIRECTORIES = {"test", "tests", "idle_test", "site-packages", "dist-packages"}
_MIN_QUERY_WORDS = 4
_SPLIT_BY_BUCKET = ("test", "dev") + ("train",) * 8
_FUNCTION_NODE_TYPES = ast.FunctionDef, ast.AsyncFunctionDef


class _DocumentedFunction(NamedTuple):
    id: str
    module: str
    title: str
    summary: str
    code: str


def write_code_search(output_directory: Path, library_directory: Path | None = None) -> None:
    """Write a BEIR dataset of the functions in `library_directory` to `output_directory`.

    A query is a docstring's first sentence, and its relevant document is the function's code without docstrings.
    All queries of a module are in the same split.
    """
    library_directory = library_directory or Path(sysconfig.get_path("stdlib"))
    paths = _find_source_files(library_directory)
    functions = [function for path in paths for function in _extract_documented_functions(library_directory, path)]
    if not functions:
        raise InputError(f"{library_directory} has no .py files with docstrings. Use a full Python installation.")

    # A summary shared by several functions has no unique relevant document, and could leak between splits.
    summary_counts = Counter(_tokenize_text(function.summary) for function in functions)
    usable_summaries = {key for key, count in summary_counts.items() if count == 1 and len(key) >= _MIN_QUERY_WORDS}
    query_functions = [function for function in functions if _tokenize_text(function.summary) in usable_summaries]
    queries = {f"q{number}": function for number, function in enumerate(query_functions, 1)}

    (output_directory / "qrels").mkdir(parents=True)
    corpus_lines = (json.dumps({"_id": func.id, "title": func.title, "text": func.code}) for func in functions)
    _write_lines(output_directory / "corpus.jsonl", corpus_lines)
    query_lines = (json.dumps({"_id": query_id, "text": func.summary}) for query_id, func in queries.items())
    _write_lines(output_directory / "queries.jsonl", query_lines)
    for split in set(_SPLIT_BY_BUCKET):
        qrels_lines = [f"{qid}\t{func.id}\t1" for qid, func in queries.items() if _assign_split(func.module) == split]
        _write_lines(output_directory / "qrels" / f"{split}.tsv", ["query-id\tcorpus-id\tscore", *qrels_lines])


def _find_source_files(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if path.is_dir() and path.name not in _SKIPPED_DIRECTORIES:
            yield from _find_source_files(path)
        elif path.is_file() and path.suffix == ".py":
            yield path


def _extract_documented_functions(library_directory: Path, path: Path) -> Iterator[_DocumentedFunction]:
    module = ".".join(path.relative_to(library_directory).with_suffix("").parts).removesuffix(".__init__")
    for name, node in _walk_definitions(ast.parse(path.read_bytes(), path), module):
        docstring = ast.get_docstring(node)
        if docstring and len(node.body) > 1:
            summary, code = _extract_first_sentence(docstring), _unparse_without_docstrings(node)
            yield _DocumentedFunction(f"{name}:{node.lineno}", module, _split_identifier(name), summary, code)


def _walk_definitions(scope: ast.AST, prefix: str) -> Iterator[tuple[str, ast.FunctionDef | ast.AsyncFunctionDef]]:
    """Yield the functions and methods in `scope` with their qualified names. Nested functions are not yielded."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _FUNCTION_NODE_TYPES):
            yield f"{prefix}.{node.name}", node
        elif isinstance(node, ast.ClassDef):
            yield from _walk_definitions(node, f"{prefix}.{node.name}")
        elif not isinstance(node, ast.expr):
            yield from _walk_definitions(node, prefix)


def _split_identifier(name: str) -> str:
    """Split `name` into words. BM25 would index `JSONDecoder.raw_decode` as one term, which no query contains."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", name))


def _extract_first_sentence(docstring: str) -> str:
    paragraph = " ".join(re.split(r"\n\s*\n", docstring.strip())[0].split())
    return re.split(r"(?<=[.!?]) (?![a-z])", paragraph)[0]


def _unparse_without_docstrings(function: ast.AST) -> str:
    for node in ast.walk(function):
        if isinstance(node, (*_FUNCTION_NODE_TYPES, ast.ClassDef)):
            while ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(function)


def _tokenize_text(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))


def _assign_split(module: str) -> str:
    return _SPLIT_BY_BUCKET[zlib.crc32(module.encode()) % len(_SPLIT_BY_BUCKET)]


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
