"""Write one sample of each stored format from invented text: python tests/stored/make.py DIRECTORY

Run it into a new sibling directory when a format gets a new version. Existing samples never change.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from itertools import product
from pathlib import Path

import torch
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

import lcerank
from lcerank.training.state import TrainingStateStore

ANIMALS, HABITATS = ("otter", "heron", "vole", "newt"), ("river", "marsh", "pond")
DOCUMENTS = {
    f"{animal} {habitat}": {"title": animal, "text": f"the {animal} lives by the {habitat}"}
    for animal, habitat in product(ANIMALS, HABITATS)
}
QUERIES = {f"{animal}-{habitat}": f"which {animal} {habitat}" for animal, habitat in product(ANIMALS, HABITATS)}
QRELS = {query: {query.replace("-", " "): 1} for query in QUERIES}
PAIRS = [("which otter", "the otter lives by the river"), ("which newt", "the marsh")]


def save_initial_model(directory):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "which", "lives", "by", *ANIMALS, *HABITATS]
    BertTokenizer({word: token_id for token_id, word in enumerate(words)}).save_pretrained(directory)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = BertConfig(vocab_size=len(words), max_position_embeddings=32, num_labels=1, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    BertForSequenceClassification(config).save_pretrained(directory)


def write_samples(directory):
    save_initial_model("start")
    data = {"corpus": DOCUMENTS, "queries": QUERIES, "qrels": QRELS}
    settings = {"model": "start", "max_groups": 8, "max_length": 32, "depth": 4, "precision": "fp32"}
    lcerank.fit(output="fit", retriever="bm25-tuned", shortcuts=False, **data, **settings)
    lcerank.study(output="study", retriever="bm25", experiment="losses", seeds=1, **data, **settings)
    shutil.copytree("fit", directory / "fit")
    # Of a study, only these are read back, with models in the format of fit/model.
    shutil.copytree("study", directory / "study", ignore=shutil.ignore_patterns("report.*", "plots", "runs", "models"))

    index = lcerank.Index.load(directory / "fit/index")
    run = index.search(QUERIES)
    lcerank.mine(run, QRELS, index.corpus, QUERIES).save(directory / "groups")
    TrainingStateStore(directory / "states", None).save(3, {"groups": 12}, {"model": {"bias": torch.tensor([0.5])}})
    scores = lcerank.Reranker.load(directory / "fit/model", precision="fp32").score(PAIRS)
    expected = {"pairs": PAIRS, "scores": scores.tolist(), "results": run.select(["otter-river"]).take_top(3).to_dict()}
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    output = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as work_directory, chdir(work_directory):  # Keeps local paths out of reports.
        write_samples(output)
