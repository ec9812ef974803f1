"""Cross-encoder fine-tuning."""
