"""Find the files of a data set in a directory, and read a directory of text files as a corpus."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from lcerank.data.readers.column_names import SPLIT_BY_ALIAS
from lcerank.data.readers.columns import Roles, Rows
from lcerank.data.readers.summary import record_skipped_files
from lcerank.data.readers.text_files import TextFileReader, get_suffix, translate_read_errors
from lcerank.progress import log_message
from lcerank.storage.artifacts import is_artifact

TEXT_SUFFIXES = (".txt", ".md", ".markdown", ".rst", ".text")

_TABLE_SUFFIXES = (".jsonl", ".json", ".ndjson", ".tsv", ".csv", ".parquet", ".xlsx")
_SHARD_SUFFIXES = (*_TABLE_SUFFIXES, ".trec", ".sgml")
_SPLIT_ALIASES = {
    split: [name for name in SPLIT_BY_ALIAS if SPLIT_BY_ALIAS[name] == split] for split in SPLIT_BY_ALIAS.values()
}
_QRELS_TEMPLATES = ("qrels/{}", "qrels.{}", "qrels-{}", "qrels_{}", "{}.qrels", "msmarco-doc{}-qrels")
_QUERIES_TEMPLATES = ("msmarco-doc{}-queries", "queries.{}")
_STEMS: dict[str, Sequence[str]] = {
    "corpus": ("corpus", "collection", "documents", "docs", "msmarco-docs", "doc-text"),
    "queries": ("queries", "topics", "query-text"),
    "qrels": ("qrels",),
    **{split: [t.format(name) for t in _QRELS_TEMPLATES for name in names] for split, names in _SPLIT_ALIASES.items()},
}
_FRONT_MATTER_AND_HEADING = re.compile(r"(?:---\n(?s:.{0,4000}?)\n---\n)?\s*+(?:# +(.+))?")


def find_files(directory: Path, kind: str) -> list[Path]:
    """Return the files of `kind`: "corpus", "queries", "qrels" or a split name. Only queries can have several."""
    paths = _find_first_file(directory, _STEMS[kind], (*_SHARD_SUFFIXES, ".txt", ""))
    if not paths and kind == "qrels" and find_files(directory, "corpus"):  # Otherwise these could be documents.
        return _find_first_file(directory, ("judgments", "judgements"), (*_TABLE_SUFFIXES, ".txt", ""))
    if not paths and kind == "queries":
        stems = (template.format(split) for template in _QUERIES_TEMPLATES for split in _SPLIT_ALIASES)
        return [path for stem in stems for path in _find_first_file(directory, [stem])]
    return paths


def find_split_tables(directory: Path) -> dict[str, Path]:
    """Return the files whose stem is a split name, such as train.csv, by split."""
    return {split: path for split, stems in _SPLIT_ALIASES.items() for path in _find_first_file(directory, stems)}


def _find_first_file(directory: Path, stems: Sequence[str], suffixes: Sequence[str] = _TABLE_SUFFIXES) -> list[Path]:
    paths = (directory / (stem + suffix + gzip) for stem in stems for suffix in suffixes for gzip in ("", ".gz"))
    return next(([path] for path in paths if path.is_file()), [])


def find_corpus_files(directory: Path) -> list[Path]:
    """Return the file with a corpus name, unless it is smaller than the text files, as a website's docs.json is."""
    paths = find_files(directory, "corpus")
    if not paths or find_files(directory, "queries"):
        return paths
    text_paths = [path for path in _list_files(directory) if get_suffix(path) in TEXT_SUFFIXES]
    return paths if _sum_file_sizes(paths) >= _sum_file_sizes(text_paths) else []


def list_document_files(directory: Path) -> list[Path]:
    """Return the text files or the tables under `directory`, whichever have the larger total size."""
    paths = _list_files(directory)
    groups = ([path for path in paths if get_suffix(path) in suffixes] for suffixes in (TEXT_SUFFIXES, _SHARD_SUFFIXES))
    selected = max(groups, key=_sum_file_sizes)
    if selected and (skipped := sorted({*paths} - {*selected})):
        record_skipped_files(names := [path.relative_to(directory).as_posix() for path in skipped])
        log_message(
            f"{directory}: skipped {len(skipped):,} of {len(paths):,} files of other types, such as {names[0]!r}."
        )
    return sorted(selected, key=Path.as_posix)


def _list_files(directory: Path) -> list[Path]:
    """List files recursively, excluding hidden files, symbolic links to directories and lcerank's output."""
    paths = []
    with translate_read_errors(directory):
        for parent, children, names in os.walk(directory, onerror=_raise_error):
            children[:] = [name for name in children if not name.startswith(".") and not _is_output(Path(parent, name))]
            paths += [path for name in names if not name.startswith(".") and (path := Path(parent, name)).is_file()]
    return paths


def _is_output(directory: Path) -> bool:
    """Return whether lcerank wrote `directory`, as `fit . -o out` does inside the corpus directory."""
    return is_artifact(directory) or (directory.suffix == ".unfinished" and (directory / "lock").exists())


def _sum_file_sizes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _raise_error(error: OSError) -> None:
    raise error


def read_text_file_rows(directory: Path, paths: list[Path]) -> Rows:
    """Yield one document per file. Its id is the relative path; its title is the first heading, or else the stem."""
    roles = Roles(("id", "text", "title"))
    for file_number, path in enumerate(paths, 1):
        text = TextFileReader(path).read_all()
        # Undecodable bytes in a name are escaped, not replaced, so that ids stay unique.
        document_id = path.relative_to(directory).as_posix().encode(errors="backslashreplace").decode()
        header = _FRONT_MATTER_AND_HEADING.match(text) if get_suffix(path) in (".md", ".markdown") else None
        title = (header and header[1]) or Path(document_id).stem
        yield file_number, roles, (document_id, text[header.end() if header else 0 :].strip(), title.strip())
