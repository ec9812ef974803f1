"""A small collection in which BM25 matches a query's subject, and only a trained model identifies the positive."""

import json
from pathlib import Path

import lcerank

RERANKER = "cross-encoder/ms-marco-TinyBERT-L2-v2"
PLAIN_BERT = "google/bert_uncased_L-2_H-128_A-2"

_SUBJECTS = """
    otter falcon camel tiger whale rabbit spider turtle beaver donkey eagle ferret goose horse jaguar lizard monkey
    panda raven salmon shark sheep snake swan wolf zebra badger cobra dolphin elephant fox frog gorilla hawk leopard
    lion mouse owl parrot penguin pigeon rat seal squirrel trout turkey bear deer duck goat
"""
_FACTS = ["sleeps all night", "eats green leaves", "lives near rivers", "runs very fast", "has brown skin"]

# Five documents and five queries per subject. The positive is marked by a word that occurs in no query.
_POSITIVE_INDICES = {subject: index % len(_FACTS) for index, subject in enumerate(_SUBJECTS.split())}
CORPUS = {
    f"{subject}-{index}": f"{'Checked' if index == positive_index else 'Draft'}: the {subject} {fact}."
    for subject, positive_index in _POSITIVE_INDICES.items()
    for index, fact in enumerate(_FACTS)
}
QUERIES = {
    f"{subject}.{word}": f"{subject} {word}"
    for subject in _POSITIVE_INDICES
    for word in ("alpha", "beta", "gamma", "delta", "omega")
}
_LABELS = [(query, {f"{text.split()[0]}-{_POSITIVE_INDICES[text.split()[0]]}": 1}) for query, text in QUERIES.items()]
SPLITS = {"train": dict(_LABELS[:175]), "dev": dict(_LABELS[175:200]), "test": dict(_LABELS[200:])}


def fit_toy_collection(output, **overrides):
    """Run a small `lcerank.fit` on the collection, with keyword `overrides`."""
    inputs = {"corpus": CORPUS, "queries": QUERIES, "qrels": SPLITS["train"]}
    inputs |= {"dev_qrels": SPLITS["dev"], "test_qrels": SPLITS["test"]}
    settings = {"model": RERANKER, "max_groups": 8, "max_eval_queries": 20, "shortcuts": False, "device": "cpu"}
    return lcerank.fit(output=output, **inputs | settings | overrides)


def write_toy_collection(directory: Path) -> Path:
    (directory / "qrels").mkdir(parents=True)
    for name, texts in {"corpus": CORPUS, "queries": QUERIES}.items():
        lines = [json.dumps({"_id": key, "text": text}) + "\n" for key, text in texts.items()]
        (directory / f"{name}.jsonl").write_text("".join(lines))
    for name, qrels in SPLITS.items():
        lines = [f"{query}\t{document}\t1\n" for query, labels in qrels.items() for document in labels]
        (directory / "qrels" / f"{name}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    return directory
