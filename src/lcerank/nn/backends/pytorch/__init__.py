"""The plain PyTorch backend, for any device."""
