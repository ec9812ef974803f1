"""A reranker behind the HTTP routes of the hosted rerank services."""
