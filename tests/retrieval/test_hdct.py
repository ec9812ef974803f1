import math
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from models import HEADLESS_BERT, load_passages, save_random_model
from transformers import AutoModel, AutoTokenizer

from lcerank import BM25, Corpus, Index, evaluate
from lcerank.errors import InputError
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.retrieval import analyse
from lcerank.retrieval.hdct import retriever
from lcerank.retrieval.hdct.inference import TermWeighter
from lcerank.retrieval.hdct.passages import MAX_PASSAGE_WORDS, PassageReader
from lcerank.retrieval.hdct.targets import compute_targets, group_queries_by_row
from lcerank.retrieval.hdct.weights import reweight_postings


def generate_sentences(count, seed):
    words = [word for _, text in load_passages() for word in re.findall(r"\b[a-z]{2,9}\b", text)]
    rng = random.Random(seed)
    return [rng.choices(words, k=rng.randint(4, 30)) for _ in range(count)]


def get_counts(postings):
    terms = np.repeat(postings.terms.to_pylist(), np.diff(postings.offsets))
    return dict(zip(zip(terms, postings.docs.tolist(), strict=True), postings.counts.tolist(), strict=True))


@pytest.mark.parametrize("decay", [False, True])
def test_term_weights_match_reference_computed_with_transformers(tmp_path, decay):
    model_directory = save_random_model(tmp_path)
    documents = [
        (["blue", "kettles"], generate_sentences(45, 0)),
        ([], generate_sentences(2, 1)),
        ([], []),
        (["the", "end"], []),
    ]
    texts = [{"title": " ".join(title), "text": ". ".join(map(" ".join, body))} for title, body in documents]
    index = Index.build(Corpus.from_documents(dict(zip("abcd", texts, strict=True))))
    weighter = load_checkpoint(model_directory, per_token_output=True)
    weighter = replace(weighter, weights=weighter.weights | {"classifier.bias": torch.tensor([0.5])})
    query_frequencies = np.random.default_rng(0).random(len(index.postings.terms)) / 5
    backend = select_backend(weighter.config, "cpu", "fp32", None)
    weights = TermWeighter(index, weighter, backend, query_frequencies, decay, trained_on_titles=False).compute_weights(
        str(tmp_path)
    )

    network, tokenizer = (
        AutoModel.from_pretrained(model_directory).eval(),
        AutoTokenizer.from_pretrained(model_directory),
    )
    frequency_by_term = dict(zip(index.postings.terms.to_pylist(), query_frequencies, strict=True))
    expected, baseline = Counter(), get_counts(index.postings)
    for row, (title, body) in enumerate(documents):
        segments_by_passage = [[title, []]]
        for sentence in body:
            if sum(map(len, segments_by_passage[-1])) + len(sentence) > MAX_PASSAGE_WORDS:
                segments_by_passage.append([[], []])
            segments_by_passage[-1][1] += sentence
        assert len(segments_by_passage) == (3 if row == 0 else 1)
        for number, (first, second) in enumerate(segments_by_passage, 1):
            tokens, token_indices = [tokenizer.cls_token_id], []
            for side in first, second:
                middle = len(tokens)
                for word in side:
                    token_indices.append(len(tokens))
                    tokens += tokenizer.encode(word, add_special_tokens=False)
                tokens.append(tokenizer.sep_token_id)
            segments = (torch.arange(len(tokens)) >= middle).long()
            with torch.no_grad():
                states = network(torch.tensor([tokens]), token_type_ids=segments[None]).last_hidden_state[0]
            max_weights = Counter()
            for word, token_index in zip(first + second, token_indices, strict=True):
                for term in analyse(word):
                    y = (
                        float(states[token_index] @ weighter.weights["classifier.weight"][0])
                        + 0.5
                        - frequency_by_term[term]
                    )
                    max_weights[term] = max(max_weights[term], round(10 * math.sqrt(max(y, 0))))
            expected.update({(term, row): weight / (number if decay else 1) for term, weight in max_weights.items()})

    assert len(set(expected.values())) > 10
    for count_multiplier in 0, 2:
        postings = reweight_postings(index.postings, weights, count_multiplier)
        expected_counts = {
            key: max(round(expected[key]) + count_multiplier * count, 1) for key, count in baseline.items()
        }
        assert get_counts(postings) == expected_counts
        assert postings.lengths.tolist() == [
            sum(n for (_, doc), n in expected_counts.items() if doc == row) for row in range(4)
        ]


def test_target_is_fraction_of_document_queries_with_term():
    index = Index.build(Corpus.from_documents({"a": "The kettles boil water", "b": "water"}))
    queries = {"1": "the kettle", "2": "boiling a kettle", "3": "water", "4": "water"}
    queries_by_document = group_queries_by_row(
        index.corpus, queries, {"1": {"a": 1}, "2": {"a": 2}, "3": {"b": 1}, "4": {"a": 0}}
    )
    actual_passages = PassageReader(
        index, load_checkpoint(HEADLESS_BERT, per_token_output=True), include_titles=True
    ).read_passages(np.arange(2))

    assert [target.tolist() for target in compute_targets(actual_passages, queries_by_document, index)] == [
        [0, 1, 0.5, 0],
        [1],
    ]


def test_read_passages_covers_every_word_within_token_limit():
    texts = {"a": "antidisestablishmentarianism " * 700, "b": "重排序模型" * 200, "c": "x" * 5000}
    index = Index.build(Corpus.from_documents(texts))
    actual_passages = PassageReader(
        index, load_checkpoint(HEADLESS_BERT, per_token_output=True), include_titles=True
    ).read_passages(np.arange(3))

    assert max(len(passage.pair) for passage in actual_passages) <= 512
    assert [sum(len(p.terms) for p in actual_passages if p.row == row) for row in range(3)] == [700, 999, 1]


@pytest.fixture(scope="module")
def topics():
    """Each document is about one animal, and mentions others more often."""
    animals = "cat dog horse sheep goat tiger lion bear wolf fox deer mouse rabbit eagle shark whale".split()  # noqa: SIM905
    colours = "red green blue black white yellow".split()  # noqa: SIM905
    rng, documents, queries = random.Random(0), {}, {}
    for animal in animals:
        for colour in colours:
            others = [f"{rng.choice(colours)} {rng.choice(animals)}" for _ in range(3)]
            text = f"This is about the {colour} {animal}. We once saw {' and '.join(others * 2)}."
            documents[f"{colour}-{animal}"] = {"title": "", "text": text}
            queries[f"{colour}-{animal}"] = f"{colour} {animal}"
    return documents, queries, {query: {query: 1} for query in queries}


def test_hdct_improves_unseen_queries_and_caches_weighter(topics, monkeypatch):
    documents, queries, qrels = topics
    index = Index.build(Corpus.from_documents(documents))
    test = {query: qrels[query] for query in list(queries)[::5]}
    train = {query: labels for query, labels in qrels.items() if query not in test}
    monkeypatch.setattr("lcerank.retrieval.hdct.task._EPOCH_COUNT", 12)

    def compute_mrr(searcher):
        return evaluate(test, searcher.search(queries), "MRR@10").mean["MRR@10"]

    learned = compute_mrr(index.retriever("hdct", train_queries=queries, qrels=train))
    assert learned > compute_mrr(BM25(index)) + 0.3

    monkeypatch.setattr(retriever, "train_weighter", None)
    assert compute_mrr(index.retriever("hdct", train_queries=queries, qrels=train)) == learned


def test_hdct_learns_from_titles_without_labels_or_raises(topics):
    documents, queries, qrels = topics
    titled_documents = {name: document | {"title": queries[name]} for name, document in documents.items()}
    index = Index.build(Corpus.from_documents(titled_documents))

    baseline, learned = (
        evaluate(qrels, r.search(queries), "MRR@10").mean["MRR@10"] for r in (BM25(index), index.retriever("hdct"))
    )
    assert learned > baseline
    with pytest.raises(InputError, match="labelled queries or document titles"):
        Index.build(Corpus.from_documents(documents)).retriever("hdct")


def test_hdct_raises_on_negative_seed():
    with pytest.raises(InputError, match=r"`seed` must be .*; got -1"):
        Index.build(Corpus.from_documents({"a": "Kettles boil water."})).retriever("hdct", seed=-1)
