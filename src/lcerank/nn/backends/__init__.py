"""Device-specific execution of the encoder."""
