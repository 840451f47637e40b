"""Names that may be a path or a repository on the Hub."""

from pathlib import Path


def location(name: str) -> str:
    """Only a leading `~` is changed, so that a repository's name stays as it was given."""
    return str(Path(name).expanduser()) if name.startswith("~") else name
