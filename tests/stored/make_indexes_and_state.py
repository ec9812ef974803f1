"""Write the samples that complete format version 1: python tests/stored/make_indexes_and_state.py DIRECTORY

Commit cabc399 ran this script to write `retrievers`, `samples`, `exits`, `training` and `finished-study` in `1/`,
so it imports that commit's modules. The samples never change.
"""

# ruff: noqa: I001
import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from itertools import product
from pathlib import Path
from unittest.mock import patch

ANIMALS = "otter", "heron", "vole", "newt", "pike", "swan", "toad", "crab"
HABITATS = "river", "marsh", "pond", "lake"
ACTIONS = "lives", "hunts", "sleeps"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "which", "by", ".", *ANIMALS, *HABITATS, *ACTIONS]
DOCUMENTS = {
    f"{animal}-{habitat}-{action}": {
        "title": animal,
        "text": f"the {animal} {action} by the {habitat}."
        + f" the {HABITATS[row % 3]} {ACTIONS[row % 2]}." * (row % 5),
    }
    for row, (animal, habitat, action) in enumerate(product(ANIMALS, HABITATS, ACTIONS))
}
QUERIES = {document_id: "which " + document_id.replace("-", " ") for document_id in list(DOCUMENTS)[::2]}
QRELS = {query_id: {query_id: 1} for query_id in QUERIES}
SEARCH_QUERIES = {"q1": "which otter hunts by the river", "q2": "toad pond", "q3": "swan sleeps"}
PAIRS = [("which otter", "the otter lives by the river"), ("which newt", "the marsh")]
# An index stores a model directory's absolute path, so the embedder is loaded by name from a temporary Hub cache.
EMBEDDER = "samples/embedder"
RETRIEVERS = {
    "bm25-tuned": {"retriever": "bm25-tuned"},
    "ql": {"retriever": "ql", "mu": 40.0},
    "hdct": {"retriever": "hdct", "weighter": "start"},
    "dense-exact": {"retriever": "dense", "dense_model": EMBEDDER, "dense_precision": "fp32"},
    "dense-faiss": {"retriever": "dense", "dense_model": EMBEDDER, "dense_precision": "fp32", "dense_search": "faiss"},
    "hybrid": {"retriever": "hybrid", "dense_model": EMBEDDER, "dense_precision": "fp32", "document_prefix": "the "},
}
RECIPE = {"max_groups": 32, "max_length": 32, "depth": 8, "precision": "fp32", "learning_rate": 1e-2, "save_every": 1}
INTERRUPTED_STEP = 5


def write_json(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content) + "\n")


def save_random_bert(directory, layer_count):
    import torch
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    BertTokenizer({token: token_id for token_id, token in enumerate(VOCABULARY)}).save_pretrained(directory)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": layer_count}
    config = BertConfig(
        vocab_size=len(VOCABULARY), max_position_embeddings=32, num_labels=1, initializer_range=0.3, **sizes
    )
    torch.manual_seed(layer_count)
    BertForSequenceClassification(config).save_pretrained(directory)


def write_embedder(output_directory):
    directory, revision = output_directory / EMBEDDER, "0" * 40
    save_random_bert(directory, 1)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    write_json(
        directory / "modules.json",
        [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
    )
    write_json(directory / "sentence_bert_config.json", {"max_seq_length": 32})
    write_json(directory / "1_Pooling/config.json", {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True})
    repository = Path("hub", "models--" + EMBEDDER.replace("/", "--"))
    shutil.copytree(directory, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)


def write_indexes(output_directory):
    import lcerank

    expected = {"queries": SEARCH_QUERIES, "results": {}}
    for name, settings in RETRIEVERS.items():
        data = {"corpus": DOCUMENTS, "queries": QUERIES, "qrels": QRELS}
        lcerank.fit(output=name, model="start", shortcuts=False, **data, **settings, **RECIPE)
        shutil.copytree(Path(name, "index"), output_directory / name)
        expected["results"][name] = lcerank.open_index(Path(name, "index"))[0].search(SEARCH_QUERIES, 5).to_dict()
    write_json(output_directory / "results.json", expected)


def write_exit_model(output_directory):
    import torch

    import lcerank
    from lcerank.nn.checkpoint import Checkpoint
    from lcerank.nn.exits import Exit, Exits
    from lcerank.nn.saving import save_model
    from lcerank.training.exit_heads import trace, train_head

    save_random_bert("deep", 4)
    query, texts = SEARCH_QUERIES["q1"], [document["text"] for document in DOCUMENTS.values()]
    scorer = lcerank.Reranker.load("deep", precision="fp32").members[0]
    with torch.no_grad():
        features, logits = trace(scorer, scorer.tokens.pairs([(query, text) for text in texts]), [1, 2])
    cuts = [
        Exit(layer_count, keep, train_head(features[:, layer_count - 1].clone(), logits.clone(), [8] * 12, 0))
        for layer_count, keep in [(1, 8), (2, 4)]
    ]
    save_model(Checkpoint.load("deep"), output_directory / "model", False, Exits(16, cuts))
    reranker = lcerank.Reranker.load(output_directory / "model", precision="fp32")
    rankings = {
        name: [[hit.index, hit.score] for hit in reranker.rank(query, texts[:16], adaptive=adaptive)]
        for name, adaptive in [("adaptive", True), ("full", False)]
    }
    write_json(output_directory / "results.json", {"query": query, "documents": texts[:16], **rankings})


def write_training_state(output_directory):
    """Write an interrupted `train` call's inputs and resume directory, and the result of an uninterrupted call."""
    import lcerank
    from lcerank.training.state import States

    index = lcerank.Index.build(lcerank.Corpus.from_documents(DOCUMENTS))
    run, dev_ids = index.search(QUERIES, 8), list(QUERIES)[::4]
    train_qrels = {query_id: grades for query_id, grades in QRELS.items() if query_id not in dev_ids}
    shutil.copytree("start", output_directory / "start")
    with chdir(output_directory):
        lcerank.mine(run, train_qrels, index.corpus, QUERIES).save("groups")
        run.select(dev_ids).write("dev.trec")
        groups = lcerank.Groups.read("groups")
        dev_queries, dev_qrels = ({query_id: table[query_id] for query_id in dev_ids} for table in (QUERIES, QRELS))
        dev = lcerank.Dev(lcerank.Run.read("dev.trec"), groups.corpus, dev_queries, dev_qrels)
        recipe, save_state = lcerank.Recipe(model="start", **RECIPE), States.save

        def save_and_interrupt(states, step, *arguments):
            save_state(states, step, *arguments)
            if step == INTERRUPTED_STEP:
                raise KeyboardInterrupt

        with patch.object(States, "save", save_and_interrupt), suppress(KeyboardInterrupt):
            lcerank.train(groups, "model", recipe, dev=dev, device="cpu", threads=1)
        training = lcerank.train(groups, "uninterrupted", recipe, dev=dev, device="cpu", threads=1)
        scores = lcerank.Reranker.load("uninterrupted", precision="fp32").score(PAIRS).tolist()
        shutil.rmtree("uninterrupted")
        inputs = {"recipe": RECIPE, "dev_queries": dev_queries, "dev_qrels": dev_qrels, "pairs": PAIRS}
        results = {"steps": training.steps, "best_step": training.best_step, "history": training.history}
        write_json("results.json", {**inputs, "interrupted_step": INTERRUPTED_STEP, **results, "scores": scores})


def write_finished_study(output_directory):
    """Write a study's keywords, and the models and scores that another call with those keywords must reuse."""
    import lcerank

    keywords = {"corpus": DOCUMENTS, "queries": QUERIES, "qrels": QRELS, "model": "start", **RECIPE}
    keywords |= {"retriever": "bm25", "k1": 2, "language": "en", "experiment": "losses", "seeds": 1, "device": "cpu"}
    lcerank.study(output="study", **keywords)
    ignore = shutil.ignore_patterns("report.html", "plots", "runs")
    shutil.copytree("study", output_directory / "study", ignore=ignore)
    write_json(output_directory / "keywords.json", keywords)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as work_directory, chdir(work_directory):
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=f"{work_directory}/hub", LCERANK_CACHE=work_directory)
        save_random_bert("start", 1)
        write_exit_model(output_directory / "exits")
        write_training_state(output_directory / "training")
        write_finished_study(output_directory / "finished-study")
        write_embedder(output_directory)
        write_indexes(output_directory / "retrievers")
