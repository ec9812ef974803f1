"""LangChain's Cohere class. Reads a request as JSON, and prints each client's [text, score] results."""

import json
import sys

from langchain_cohere import CohereRerank
from langchain_core.documents import Document

url, key, query, texts = json.load(sys.stdin)
client = CohereRerank(model="rerank-v3.5", top_n=2, cohere_api_key=key, base_url=url)
ranked = client.compress_documents([Document(text) for text in texts], query)
json.dump({"cohere": [[result.page_content, result.metadata["relevance_score"]] for result in ranked]}, sys.stdout)
