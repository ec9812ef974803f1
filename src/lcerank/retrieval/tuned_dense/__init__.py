"""Dense retrieval with a bi-encoder that is fine-tuned on the training labels."""
