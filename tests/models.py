"""Models and real text for the tests of the encoder, scoring and training."""

import inspect
import json
import re
import statistics
import textwrap
from functools import cache

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertTokenizer,
    PreTrainedTokenizerFast,
    RobertaTokenizer,
)

from lcerank.data import Corpus, Groups

MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"
TINY = "cross-encoder/ms-marco-TinyBERT-L2-v2"
HEADLESS_BERT = "google/bert_uncased_L-2_H-128_A-2"
MODERNBERT = "answerdotai/ModernBERT-base"

_TOKENIZERS = {"roberta": "FacebookAI/roberta-base", "xlm-roberta": "FacebookAI/xlm-roberta-base"}
_TOKENIZERS |= {"modernbert": MODERNBERT} | dict.fromkeys(
    ["gpt2", "llama", "qwen3"], "HuggingFaceTB/SmolLM2-135M-Instruct"
)


@cache
def load_passages():
    """Return (summary, body) of standard library docstrings: English text with code, of varied lengths."""
    members = [value for module in (statistics, textwrap, re, inspect) for value in vars(module).values()]
    texts = {inspect.getdoc(member) or "" for member in members if inspect.isfunction(member)}
    return sorted(tuple(text.split("\n\n", 1)) for text in texts if "\n\n" in text)


def create_pairs(count):
    """Return `count` pairs: each query with its own passage, then with another query's."""
    selected_passages = load_passages()
    return [(selected_passages[i // 2][0], selected_passages[i // 2 + i % 2 * 7][1]) for i in range(count)]


def create_groups(count=24):
    selected_passages = load_passages()[:count]
    corpus = Corpus.from_documents({f"d{i}": text for i, (_, text) in enumerate(selected_passages)})
    rows = np.arange(count, dtype=np.int32)
    ids = [f"q{i}" for i in rows]
    return Groups(
        corpus,
        ids,
        [query for query, _ in selected_passages],
        [rows[[i]] for i in rows],
        [rows[rows != i] for i in rows],
    )


def load_reference(model):
    """Return transformers' model, without dropout, and a function from pairs to its logits."""
    network = AutoModelForSequenceClassification.from_pretrained(model).eval()
    tokenizer = AutoTokenizer.from_pretrained(model)

    def compute_logits(texts):
        queries, documents = map(list, zip(*texts, strict=True))
        inputs = tokenizer(queries, documents, padding=True, truncation="only_second", return_tensors="pt")
        return network(**inputs).logits

    return network, compute_logits


def compute_reference_scores(model, texts):
    with torch.no_grad():
        return load_reference(model)[1](texts)[:, 0].numpy()


@cache
def load_tokenizer(source):
    return AutoTokenizer.from_pretrained(source, model_max_length=512)


@cache
def create_synthetic_tokenizer(source):
    """Build a tokenizer of the same type as that of `source`, without a download."""
    texts = [" ".join(passage) for passage in load_passages()]
    if source == TINY:
        words = sorted(set(re.findall(r"[a-z]+|\S", " ".join(texts).lower())))
        ids = {word: token_id for token_id, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
        return BertTokenizer(vocab=ids, model_max_length=512)
    bpe_tokenizer = ByteLevelBPETokenizer()
    bpe_tokenizer.train_from_iterator(texts, 2000, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    bpe = json.loads(bpe_tokenizer.to_str())["model"]
    roberta = RobertaTokenizer(vocab=bpe["vocab"], merges=list(map(tuple, bpe["merges"])), model_max_length=512)
    if source != MODERNBERT:
        return roberta
    return PreTrainedTokenizerFast(tokenizer_object=roberta.backend_tokenizer, pad_token="<pad>", model_max_length=512)


def save_random_model(directory, model_type="bert", model_class=AutoModelForSequenceClassification, **settings):
    """Save a small model with a real tokeniser, and weights large enough for every layer to affect the score."""
    tokenizer = load_tokenizer(_TOKENIZERS.get(model_type, TINY))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 3}
    if model_type in _TOKENIZERS:
        sizes |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    if "roberta" in model_type:
        sizes |= {"max_position_embeddings": 514, "type_vocab_size": 1}
    config = AutoConfig.for_model(model_type, **sizes | {"num_labels": 1} | settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = model_class.from_config(config)
        for weight in network.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def edit_json(path, *removed_keys, **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed_keys}
    path.write_text(json.dumps(content | changes))
