"""An inverted index with its corpus: built in blocks, saved as a directory, and memory-mapped when loaded."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from lcerank.data import Corpus, Queries
from lcerank.errors import InputError
from lcerank.retrieval.lexical.analysis import ENGLISH, normalize_language
from lcerank.retrieval.lexical.inversion import build_postings
from lcerank.retrieval.lexical.postings import Matches, Postings
from lcerank.retrieval.retriever import sanitize_queries
from lcerank.storage import cache
from lcerank.storage.artifacts import StrPath, check_output, read_manifest, write_artifact
from lcerank.storage.hashing import compute_content_hash
from lcerank.storage.resume import open_cache_resume_directory, open_resume_directory

KIND, VERSION = "index", 1

_INDEXED_FIELDS = ("title", "text")


@dataclass(frozen=True, eq=False, repr=False)
class InvertedIndex:
    """Postings over the rows of a corpus."""

    postings: Postings
    corpus: Corpus
    id_order: np.ndarray  # int32: the rows, sorted by document id. This order breaks ties.
    language: str

    def __len__(self) -> int:
        return len(self.corpus)

    @classmethod
    def build(
        cls,
        corpus: Corpus,
        threads: int | None = None,
        *,
        language: str = ENGLISH,
        output: StrPath | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Index each document's title and text as one field. The result does not depend on `threads`.

        With `output`, the index is saved there, and the same call resumes after an interruption.
        """
        language = normalize_language(language)
        if output is None:
            with tempfile.TemporaryDirectory() as block_directory:
                return cls._invert_corpus(corpus, language, Path(block_directory), threads)
        check_output(output, KIND, overwrite)
        with open_resume_directory(output, [KIND, corpus.fingerprint, language]) as resume_directory:
            index = cls._invert_corpus(corpus, language, resume_directory, threads)
            index.save(output, overwrite)
        return index

    @classmethod
    def get_or_build_cached(cls, corpus: Corpus, threads: int | None = None, *, language: str = ENGLISH) -> Self:
        """Return the index of `corpus` from the cache, building it first if it is absent."""
        language = normalize_language(language)
        key = [VERSION, corpus.fingerprint, language]

        def write_entry(directory: Path) -> None:
            metadata: dict[str, Any] = {}
            with (
                open_cache_resume_directory(KIND, key) as resume_directory,
                write_artifact(directory, KIND, VERSION, metadata) as staging_directory,
            ):
                index = cls._invert_corpus(corpus, language, resume_directory, threads)
                metadata |= index._write_postings(staging_directory)

        return cache.get_or_create_entry(
            KIND, key, write_entry, lambda directory: cls._read_postings(directory, corpus)
        )

    @classmethod
    def _invert_corpus(cls, corpus: Corpus, language: str, block_directory: Path, threads: int | None) -> Self:
        fields = corpus.table.select([field for field in _INDEXED_FIELDS if field in corpus.fields])
        postings = build_postings(fields, language, block_directory, threads)
        return cls(postings, corpus, pc.sort_indices(corpus.ids).to_numpy().astype(np.int32), language)

    @property
    def doc_ids(self) -> pa.Array:
        return self.corpus.ids

    @cached_property
    def tie_ranks(self) -> np.ndarray:
        """Each row's index in `id_order`."""
        ranks = np.empty(len(self), np.uint32)
        ranks[self.id_order] = np.arange(len(self))
        return ranks

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every input of a lexical search, including the counts, which learned term weights replace."""
        counts_hash = xxhash.xxh3_128_hexdigest(self.postings.counts.data)
        return compute_content_hash([self.corpus.fingerprint, self.language, counts_hash])

    def match(self, queries: Queries) -> Matches:
        """Return the terms of `queries`, analysed in the index's language."""
        return self.postings.match(pa.array(sanitize_queries(queries), pa.large_string()), self.language)

    def save(self, folder: StrPath, overwrite: bool = False) -> None:
        metadata: dict[str, Any] = {}
        with write_artifact(folder, KIND, VERSION, metadata, overwrite) as staging_directory:
            metadata |= self.write_files(staging_directory)

    @classmethod
    def load(cls, folder: StrPath) -> Self:
        return cls._read_postings(Path(folder), None)

    def write_files(self, directory: Path) -> dict[str, Any]:
        """Write the postings and the corpus into `directory`, and return the entries for its manifest."""
        self.corpus.save(directory / "corpus")
        return self._write_postings(directory)

    def _write_postings(self, directory: Path) -> dict[str, Any]:
        self.postings.write(directory)
        np.save(directory / "id_order.npy", self.id_order)
        sizes = {"documents": len(self), "terms": len(self.postings.terms), "postings": len(self.postings.docs)}
        return {"corpus": self.corpus.fingerprint, "analysis": self.language, **sizes}

    @classmethod
    def _read_postings(cls, directory: Path, corpus: Corpus | None) -> Self:
        manifest = read_manifest(directory, KIND, VERSION)
        corpus = corpus or Corpus.read(directory / "corpus")
        if corpus.fingerprint != manifest["corpus"]:
            raise InputError(f"The index {directory} is damaged: it was built for another corpus. Build it again.")
        language = normalize_language(manifest["analysis"])  # The installed PyStemmer may lack the stored language.
        return cls(Postings.read(directory), corpus, np.asarray(np.load(directory / "id_order.npy", "r")), language)
