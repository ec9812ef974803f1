"""LlamaIndex's classes for the three APIs. Reads a request as JSON, and prints each client's [text, score] results."""

import json
import sys

from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.postprocessor.cohere_rerank import CohereRerank
from llama_index.postprocessor.jinaai_rerank import JinaRerank
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

url, key, query, texts = json.load(sys.stdin)
clients = {
    "cohere": CohereRerank(top_n=2, api_key=key, base_url=url),
    "jina": JinaRerank(top_n=2, api_key=key, base_url=f"{url}/v1"),
    "text-embeddings-inference": TextEmbeddingInference(top_n=2, auth_token=f"Bearer {key}", base_url=url),
}
results = {}
for name, client in clients.items():
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in texts]
    results[name] = [[result.text, result.score] for result in client.postprocess_nodes(nodes, query_str=query)]
json.dump(results, sys.stdout)
