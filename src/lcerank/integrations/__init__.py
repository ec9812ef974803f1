"""Adapters for other frameworks. Each module requires the package extra of the same name."""
