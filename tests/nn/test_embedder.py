import json

import numpy as np
import pytest
import torch
from embedders import save_embedder
from models import load_passages, save_random_model
from sentence_transformers import SentenceTransformer

from lcerank.errors import ModelError
from lcerank.nn.embedder import Embedder

TEXTS = ["", "  Spaces  and\nLINES ", "北京 café 😀", "word " * 700, *(text for _, text in load_passages()[:12])]
PROMPTS = {"prompts": {"query": "Find this: ", "document": "passage: "}}
LEGACY_POOLING_MODES = (
    "cls_token",
    "mean_tokens",
    "max_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)


def assert_same_vectors(model, device="cpu"):
    embedder, reference = Embedder(model, "fp32", device), SentenceTransformer(str(model), device="cpu")
    prefixes = embedder.modules.query_prefix, embedder.modules.document_prefix
    for prefix, encode in zip(prefixes, (reference.encode_query, reference.encode_document), strict=True):
        np.testing.assert_allclose(embedder.encode(TEXTS, prefix), encode(TEXTS), rtol=0, atol=1e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_encode_equals_sentence_transformers_for_every_pooling_mode(tmp_path, include_prompt):
    pooling = {f"pooling_mode_{mode}": True for mode in LEGACY_POOLING_MODES} | {"include_prompt": include_prompt}
    assert_same_vectors(save_embedder(tmp_path, PROMPTS, {"do_lower_case": True}, pooling, modules=()))


def test_encode_equals_sentence_transformers_with_layers_after_pooling(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, Normalize

    model = SentenceTransformer(str(save_embedder(tmp_path / "start", PROMPTS, modules=())), truncate_dim=20)
    norm = LayerNorm(32)
    torch.nn.init.normal_(norm.norm.weight)
    residual = Dense(48, 32, bias=False, activation_function=torch.nn.GELU(), use_residual=True)
    for module in Dense(64, 48), residual, Dropout(), norm, Normalize():
        model.append(module)
    model.save(str(tmp_path / "model"), create_model_card=False)
    assert_same_vectors(tmp_path / "model")


def test_embedder_uses_mean_pooling_and_logs_for_plain_encoder(tmp_path, capsys):
    assert_same_vectors(save_random_model(tmp_path, num_hidden_layers=1))
    assert "not a sentence-transformers model" in capsys.readouterr().err


def test_encode_equals_sentence_transformers_for_default_model():
    assert_same_vectors("sentence-transformers/all-MiniLM-L6-v2")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-mpnet-base-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_encode_equals_sentence_transformers_for_other_architectures(name):
    assert_same_vectors(f"sentence-transformers/{name}")


@pytest.mark.cuda
def test_encode_equals_sentence_transformers_on_gpu(tmp_path):
    assert_same_vectors(
        save_embedder(tmp_path, pooling={f"pooling_mode_{m}": True for m in LEGACY_POOLING_MODES}), "cuda"
    )


def test_embedder_supplies_unlisted_e5_prefixes(tmp_path):
    modules = Embedder(save_embedder(tmp_path / "e5-small-v2")).modules
    assert (modules.query_prefix, modules.document_prefix) == ("query: ", "passage: ")


def test_embedder_names_unsupported_setting(tmp_path):
    save_embedder(tmp_path, modules=["Dense"])
    dense = {"activation_function": "my_package.Swish"}
    module_entries = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "2_Dense").mkdir()
    for file, content, message in [
        ("2_Dense/config.json", {}, "module 2_Dense has no weights"),
        ("2_Dense/config.json", dense, "activation is 'my_package.Swish'"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name is 'token_embeddings'"),
        ("modules.json", [*module_entries[:2], module_entries[2] | {"type": "other.Dense"}], "module is 'other.Dense'"),
        ("modules.json", [module_entries[0], module_entries[2]], "followed by Dense, not by a Pooling"),
        ("modules.json", module_entries[:2], None),
        ("config_sentence_transformers.json", {"similarity_fn_name": "manhattan"}, "'manhattan'"),
        ("config_sentence_transformers.json", {"similarity_fn_name": "euclidean"}, "'euclidean'"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling is 'median'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type is 'SparseEncoder'"),
    ]:
        (tmp_path / file).write_text(json.dumps(content))
        if message:
            with pytest.raises(ModelError, match=message):
                Embedder(tmp_path)
