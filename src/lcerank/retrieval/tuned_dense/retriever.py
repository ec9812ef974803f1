"""A dense retriever that stores its tuned model in the saved index."""

from pathlib import Path
from typing import Any

from lcerank.config.runtime import RuntimeConfig
from lcerank.nn.hub import get_public_name
from lcerank.retrieval.dense.retriever import DenseRetriever
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.spec import SavedIndex
from lcerank.retrieval.tags import compute_retriever_tag
from lcerank.retrieval.tuned_dense.config import BiEncoderTrainingConfig, TunedDenseConfig
from lcerank.storage.manifest import list_files

MODEL_DIRECTORY = "encoder"


class TunedDenseRetriever(DenseRetriever):
    """Searches with the model in `model_directory`, which was trained from `config.dense_model`.

    The setting `tuned_model` is a hash of the trained model. No setting is a path, so the tag survives a move.
    """

    def __init__(
        self,
        index: InvertedIndex,
        config: TunedDenseConfig,
        runtime: RuntimeConfig,
        model_directory: Path,
        saved_index: SavedIndex | None = None,
    ) -> None:
        self._model_directory = model_directory
        # A new model is in the cache, from which the corpus vectors can evict it before `save` is called.
        self._model_files = None if saved_index else self._read_model_files()
        super().__init__(index, config.replace(dense_model=model_directory), runtime, saved_index, True)
        self.settings |= {name: getattr(config, name) for name in BiEncoderTrainingConfig.get_setting_names()}
        if saved_index:
            self.settings |= {name: saved_index.retriever_settings[name] for name in ("dense_model", "tuned_model")}
        else:
            self.settings["dense_model"] = get_public_name(config.dense_model)
            self.settings["tuned_model"] = self._embedder.fingerprint[:8]
        self.tag = compute_retriever_tag("dense", self.settings, index.language)

    def save(self, directory: Path) -> dict[str, Any]:
        for name, content in (self._model_files or self._read_model_files()).items():
            path = directory / MODEL_DIRECTORY / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return super().save(directory)

    def _read_model_files(self) -> dict[str, bytes]:
        return {name: (self._model_directory / name).read_bytes() for name in list_files(self._model_directory)}
