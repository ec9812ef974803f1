"""Atomic, versioned artifacts, the disk cache and resume directories."""
