"""A corpus, queries and labels from tables of examples."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_hexdigest

from lcerank.config.data import ReadOptions
from lcerank.data.corpus import Corpus
from lcerank.data.duplicates import compute_text_hashes, normalize_text
from lcerank.data.qrels import Qrels
from lcerank.data.queries import Queries, make_query_id
from lcerank.data.readers.examples import ID_PATTERN, Example, Examples, JudgedDocument
from lcerank.data.readers.grades import Judgments
from lcerank.data.readers.records import Record, Source
from lcerank.data.readers.token_ids import TokenIds
from lcerank.data.splits import SPLITS
from lcerank.errors import InputError


class ExampleTables:
    """Reads `tables`, keyed by split, into `queries` and `splits`. Call one of the two `read_` methods, once."""

    def __init__(self, tables: Mapping[str, Source], options: ReadOptions, relevance_level: int) -> None:
        self.queries: Queries = {}
        self.splits: dict[str, Qrels] = {split: {} for split in SPLITS}
        self._tables, self._options, self._relevance_level = tables, options, relevance_level
        self._digests: dict[str, str] = {}  # Each document id's content hash.
        self._inferred_ids: dict[str, str] = {}  # The id of each content hash, where the id column is inferred.

    def read_corpus(self) -> Corpus:
        """Return the corpus of the tables' distinct documents."""
        return Corpus.from_records(self._read_tables(has_corpus=False), "The table")

    def read_documents(self) -> list[Record]:
        """Return the tables' distinct documents, for `link_to_corpus`. Their texts may be only ids."""
        return list(self._read_tables(has_corpus=True))

    def link_to_corpus(self, documents: list[Record], corpus: Corpus) -> None:
        """Replace the ids of `documents` in `splits` by their ids in `corpus`."""
        corpus_ids = _find_corpus_ids(corpus, documents, prefer_text=bool(self._inferred_ids))
        for qrels in self.splits.values():
            for query_id, grades in qrels.items():  # Of two spellings of one document, use the higher grade.
                qrels[query_id] = {corpus_ids[key]: grades[key] for key in sorted(grades, key=grades.__getitem__)}

    def _read_tables(self, has_corpus: bool) -> Iterator[Record]:
        for default_split, source in self._tables.items():
            examples = Examples(source, self._options, self._relevance_level)
            judgments = {split: Judgments[str]() for split in SPLITS}
            for example in examples:
                if isinstance(example.query, TokenIds):
                    raise examples.records.create_error(
                        "the record contains token ids, which cannot be searched. Use `lcerank train`."
                    )
                if example.documents:
                    split = example.split or default_split
                    yield from self._add_example(examples, example, judgments[split], self.splits[split])
            for split, split_judgments in judgments.items():
                split_judgments.merge_repeats(examples.records.summary)
                for query_id, grades in split_judgments.qrels.items():
                    self.splits[split][query_id] |= grades
            if all(map(ID_PATTERN.fullmatch, self.queries.values())):
                raise InputError(f"{examples.records.name} contains the queries' ids, not their texts. Pass --queries.")
            if not has_corpus:
                examples.require_texts()

    def _add_example(
        self, examples: Examples, example: Example, judgments: Judgments[str], qrels: Qrels
    ) -> Iterator[Record]:
        """Yield the example's new documents. Its labelled pairs get grade 0 in `qrels`, which `judgments` overrule."""
        query_id = example.query_id or make_query_id(example.query)
        if self.queries.setdefault(query_id, example.query) != example.query:
            raise examples.records.create_error(f"query {query_id!r} already has another text. Use unique ids.")
        for document in example.documents:
            document_id, digest = self._identify_document(document, examples.has_inferred_ids)
            if document_id not in self._digests:
                yield document.make_record(document_id)
            if self._digests.setdefault(document_id, digest) != digest:
                raise examples.records.create_error(
                    f"document {document_id!r} already has another text. Use unique ids, or --id-column none."
                )
            for grade in document.grades:
                qrels.setdefault(query_id, {}).setdefault(document_id, 0)
                if not document.is_listed_negative:
                    judgments.add_grade(query_id, document_id, grade, examples.records.line_number)

    def _identify_document(self, document: JudgedDocument, has_inferred_ids: bool) -> tuple[str, str]:
        """Return the id and the content hash of `document`."""
        digest = xxh3_64_hexdigest(f"{document.title}\0{document.text}".encode())
        if not has_inferred_ids:
            return document.id or f"d-{digest}", digest
        # The column may number tickets or whole articles, so the text decides which rows are one document.
        is_available = document.id and document.id not in self._digests
        return self._inferred_ids.setdefault(digest, document.id if is_available else f"d-{digest}"), digest


def _find_corpus_ids(corpus: Corpus, documents: list[Record], prefer_text: bool) -> dict[str, str]:
    """Return the corpus id of each of `documents`: its own id, the id that is its text, or the id of the same text.

    With `prefer_text`, a document with the same text takes precedence over one with the same id.
    """
    known_ids = pa.concat_arrays([corpus.ids, corpus.parent_ids])
    corpus_ids: dict[str, str] = {}
    for field in "text", "id":
        values = pa.array([document[field] for document in documents], pa.large_string())
        pairs = zip(documents, pc.is_in(values, known_ids).to_pylist(), strict=True)
        corpus_ids |= {document["id"]: document[field] for document, is_known in pairs if is_known}
    remaining = [
        document
        for document in documents
        if document["id"] not in corpus_ids or (prefer_text and document["text"] not in ("", document["id"]))
    ]
    if remaining:
        corpus_keys = compute_text_hashes(corpus, np.arange(len(corpus)))
        keys = [hash(normalize_text(document["text"] or document.get("title", ""))) for document in remaining]
        rows = pc.index_in(pa.array(keys, pa.int64()), pa.array(corpus_keys))
        id_rows = corpus.find_rows([document["id"] for document in remaining])
        for document, key, id_row, text_id in zip(
            remaining, keys, id_rows, corpus.ids.take(rows).to_pylist(), strict=True
        ):
            if text_id and not (id_row >= 0 and corpus_keys[id_row] == key):
                corpus_ids[document["id"]] = text_id
            # Report a missing document by its text instead of its hash.
            corpus_ids.setdefault(document["id"], (document["text"] or document["title"])[:100])
    return corpus_ids
