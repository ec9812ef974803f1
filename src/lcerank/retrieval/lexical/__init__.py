"""Text analysis, the inverted index and the lexical retrievers."""
