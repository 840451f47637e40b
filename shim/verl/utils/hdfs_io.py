"""Files and folders, named by a local path or by any URL that fsspec has a driver for."""

import os
import shutil
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs

from covey.data import remote

Location = str | os.PathLike[str]


def exists(path: Location, **kwargs: Any) -> bool:
    store, inner = url_to_fs(os.fspath(path))
    return store.exists(inner)


def makedirs(name: Location, mode: int = 0o777, exist_ok: bool = False, **kwargs: Any) -> None:
    """As in verl, a folder that is named by a URL may always exist already."""
    if _is_url(name):
        store, inner = url_to_fs(name)
        store.makedirs(inner, exist_ok=True)
    else:
        Path(name).mkdir(mode, parents=True, exist_ok=exist_ok)


def copy(src: Location, dst: Location, **kwargs: Any) -> Any:
    """Between local paths this is `shutil`'s copy. With a URL it returns True; a failure raises."""
    if _is_url(src) or _is_url(dst):
        remote.copy(os.fspath(src), os.fspath(dst))
        return True
    return shutil.copytree(src, dst, **kwargs) if Path(src).is_dir() else shutil.copy(src, dst, **kwargs)


def _is_url(location: Location) -> bool:
    return "://" in os.fspath(location)
