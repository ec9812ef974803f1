"""Dense retrieval: nearest-neighbour search over the vectors of a sentence-transformers model."""
