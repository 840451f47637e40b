"""One process at a time in a run folder. The kernel frees the lock when its process ends, however it ends."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from covey.errors import UserError

logger = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = folder / ".lock"
    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another run is using the folder {folder}. Set run.dir to another.") from None
            except OSError as error:  # some cluster file systems have no locks
                logger.warning(f"Cannot lock {folder} ({error.strerror}). Take care that no other run uses it.")
            if not os.fstat(file.fileno()).st_nlink:
                continue  # its last holder removed it after we opened it, so it no longer keeps anyone out
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return
