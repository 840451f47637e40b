"""Copying data files to and from any store that fsspec has a driver for."""

import posixpath

from fsspec.core import url_to_fs


def copy(source: str, target: str) -> None:
    """Copy a file or a folder as `cp -r` and `hdfs dfs -put` do: into `target` if that is a folder, else to it."""
    (source_store, source), (target_store, target) = url_to_fs(source), url_to_fs(target)
    if not source_store.exists(source):
        raise FileNotFoundError(f"there is nothing at {source}")
    if target_store.isdir(target):
        target = posixpath.join(target, posixpath.basename(source))
    for path in source_store.find(source):
        content = source_store.cat_file(path)  # not streamed, or copying a file onto itself would empty it
        destination = target + path.removeprefix(source)
        target_store.makedirs(posixpath.dirname(destination), exist_ok=True)
        target_store.pipe_file(destination, content)
