"""Decode input files as UTF-8 text, and enforce the limits on their size."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lcerank.errors import InputError
from lcerank.storage.artifacts import StrPath

MAX_CHARACTERS = 1 << 25  # Per line, cell, record or document.
LENGTH_LIMIT_MESSAGE = f"has over {MAX_CHARACTERS:,} characters"

_ENCODING_REMEDY = 'Save the file as UTF-8 (in Excel, "CSV UTF-8" or xlsx) or, if it is gzipped, end its name in .gz.'
_CHUNK_BYTES = 1 << 20
_MIN_EXPANSION_LIMIT_BYTES = 1 << 23
_MAX_EXPANSION_RATIO = 200  # Text compresses 3 to 10 times; gzip reaches 1,000 on one repeated character.


def create_line_error(path: StrPath, line_number: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line_number}: {problem}")


def quote_excerpt(text: str) -> str:
    """Return the first 60 characters of `text`, quoted and escaped for a message."""
    text = text.strip()
    return repr(text if len(text) <= 60 else text[:60] + "…")


def get_suffix(path: StrPath) -> str:
    """Return the lower-case suffix of `path`, ignoring a final .gz."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def check_expansion(path: StrPath, expanded_bytes: int, compressed_bytes: int) -> None:
    """Raise `InputError` if the ratio of `expanded_bytes` to `compressed_bytes` indicates a decompression bomb."""
    if expanded_bytes > max(_MIN_EXPANSION_LIMIT_BYTES, _MAX_EXPANSION_RATIO * compressed_bytes):
        raise InputError(
            f"{path} expands to over {_MAX_EXPANSION_RATIO} times its size, which real text does not. "
            "If you trust it, save it as uncompressed text."
        )


@contextmanager
def translate_read_errors(path: StrPath) -> Iterator[None]:
    """Convert I/O and decompression errors to an `InputError` that names `path`."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a valid gzip file ({error}). Download it again, or rename it.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Pass a readable file.") from None


class TextFileReader:
    """A UTF-8 file, optionally gzipped. It is read once, so it may be a pipe; `head` is its first chunk."""

    def __init__(self, path: StrPath) -> None:
        self.path = path
        self._remaining_chunks = filter(None, _decode_chunks(path))
        self.head = next(self._remaining_chunks, "")
        # UTF-16 without a byte-order mark can be valid UTF-8, with a NUL beside each ASCII character.
        if 50 * self.head.count("\0", 0, 4096) > min(len(self.head), 4096):
            problem = f"this is not UTF-8 text: it has many NUL characters, as UTF-16 does. {_ENCODING_REMEDY}"
            raise create_line_error(path, 1, problem)

    def iterate_chunks(self) -> Iterator[str]:
        return chain([self.head], self._remaining_chunks)

    def iterate_blocks(self) -> Iterator[tuple[int, str]]:
        """Yield blocks of complete lines, without the final newline, each with the number of its first line."""
        line_number, partial_line = 1, ""
        for chunk in chain(self.iterate_chunks(), "\n"):
            if len(partial_line) + chunk.find("\n") > MAX_CHARACTERS:
                problem = f"the line {LENGTH_LIMIT_MESSAGE}. Check the file, or split the text."
                raise create_line_error(self.path, line_number, problem)
            block, newline, remainder = chunk.rpartition("\n")
            if newline:
                # Concatenated files keep their byte-order marks.
                yield line_number, (partial_line + block).removeprefix("\ufeff").replace("\n\ufeff", "\n")
                line_number, partial_line = line_number + block.count("\n") + 1, ""
            partial_line += remainder

    def iterate_lines(self) -> Iterator[tuple[int, str]]:
        return chain.from_iterable(enumerate(block.split("\n"), start) for start, block in self.iterate_blocks())

    def read_all(self) -> str:
        text = ""
        for chunk in self.iterate_chunks():
            text += chunk
            if len(text) > MAX_CHARACTERS:
                raise InputError(f"{self.path} {LENGTH_LIMIT_MESSAGE}, the limit for a document. Split or remove it.")
        return text


def _decode_chunks(path: StrPath) -> Iterator[str]:
    is_gzipped = Path(path).suffix.lower() == ".gz"
    # This is text-mode `open`'s decoder. Calling it directly lets an error be located in a pipe, which cannot seek.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    line_number, byte_count = 1, 0
    with translate_read_errors(path), Path(path).open("rb") as file:
        # gzip's own read-ahead would count as consumed input, and multiply the expansion that is allowed.
        short_reader: Any = SimpleNamespace(read=lambda size: file.read(min(size, 1 << 14)))
        stream = gzip.GzipFile(fileobj=short_reader, mode="rb") if is_gzipped else file
        try:
            while data := stream.read(_CHUNK_BYTES):
                byte_count += len(data)
                if is_gzipped:
                    check_expansion(path, byte_count, file.tell())
                yield (chunk := decoder.decode(data))
                line_number += chunk.count("\n")
            yield decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            pending_newline = b"\r" * (decoder.getstate()[1] & 1)  # A final CR is buffered until the next chunk.
            line_number += len((pending_newline + error.object[: error.start + 1]).splitlines()) - 1
            raise create_line_error(path, line_number, f"this is not UTF-8 text. {_ENCODING_REMEDY}") from None
