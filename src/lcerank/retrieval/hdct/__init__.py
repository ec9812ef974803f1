"""HDCT (hierarchical document term weighting; Dai and Callan, WWW 2020): BM25 over weights that BERT predicts."""
