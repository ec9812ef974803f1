"""The key tree of a JSON value, for tests that pin a stored format."""


def list_key_paths(value, opaque_keys=frozenset(), prefix=""):
    """Return the dotted path of each leaf. A list's items share its path, and the `opaque_keys` are leaves."""
    if isinstance(value, list) and value:
        return set().union(*(list_key_paths(item, opaque_keys, prefix) for item in value))
    if not isinstance(value, dict) or prefix.rpartition(".")[2] in opaque_keys:
        return {prefix}
    return set().union(
        *(list_key_paths(item, opaque_keys, f"{prefix}.{key}".lstrip(".")) for key, item in value.items())
    )
