"""Names that may be a path or a repository on the Hub, and who may read what covey writes."""

from contextlib import suppress
from pathlib import Path


def location(name: str) -> str:
    """Only a leading `~` is changed, so that a repository's name stays as it was given."""
    return str(Path(name).expanduser()) if name.startswith("~") else name


def obey_umask(folder: Path) -> None:
    """Safetensors writes files that only their owner can read. They get the access that their new folder got."""
    for path in folder.rglob("*.safetensors"):
        with suppress(OSError):  # some file systems have no modes
            path.chmod(folder.stat().st_mode & 0o666)
