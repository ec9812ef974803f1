import pytest


@pytest.fixture
def file(tmp_path):
    """Return a function that writes `content` (text or bytes) to the file `name` and returns its path."""

    def write_file(content, name="input.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file
