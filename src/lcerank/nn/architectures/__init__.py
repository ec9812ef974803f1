"""One module for each architecture: its config, its checkpoint's names and its forward pass."""
