"""Haystack's Jina ranker. Reads a request as JSON, and prints each client's [text, score] results."""

import json
import sys

from haystack import Document
from haystack.utils import Secret
from haystack_integrations.components.rankers.jina import JinaRanker

url, key, query, texts = json.load(sys.stdin)
client = JinaRanker(top_k=2, api_key=Secret.from_token(key), base_url=f"{url}/v1/rerank")
ranked = client.run(query, [Document(content=text) for text in texts])["documents"]
json.dump({"jina": [[result.content, result.score] for result in ranked]}, sys.stdout)
