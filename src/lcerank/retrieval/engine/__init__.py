"""An index in OpenSearch or Elasticsearch as a retriever."""

from lcerank.retrieval.engine.connection import EngineError
from lcerank.retrieval.engine.search import Engine

__all__ = ["Engine", "EngineError"]
