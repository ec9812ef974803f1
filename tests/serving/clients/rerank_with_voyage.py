"""Voyage's SDK. Reads a request as JSON, and prints each client's [text, score] results."""

import json
import sys

import voyageai

url, key, query, texts = json.load(sys.stdin)
response = voyageai.Client(key, base_url=f"{url}/v1").rerank(query, texts, model="rerank-2.5", top_k=2)
json.dump({"voyage": [[result.document, result.relevance_score] for result in response.results]}, sys.stdout)
