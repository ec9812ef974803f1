"""Small sentence-transformers checkpoints, written as files so that most tests need not import that library."""

import json

from models import save_random_model


def save_embedder(directory, settings=None, encoder=None, pooling=None, modules=("Normalize",), **sizes):
    """Save a random one-layer BERT in the layout of sentence-transformers 2."""
    save_random_model(directory, num_hidden_layers=1, **sizes)
    module_entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, kind in enumerate(["Pooling", *modules], 1):
        module_entries.append(
            {
                "idx": index,
                "name": str(index),
                "path": f"{index}_{kind}",
                "type": f"sentence_transformers.models.{kind}",
            }
        )
    (directory / "1_Pooling").mkdir()
    files = {
        "modules.json": module_entries,
        "config_sentence_transformers.json": settings or {},
        "sentence_bert_config.json": {"max_seq_length": 48, **(encoder or {})},
        "1_Pooling/config.json": {"word_embedding_dimension": 64, **(pooling or {"pooling_mode_mean_tokens": True})},
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return directory
