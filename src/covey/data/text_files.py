"""A file in any form of Unicode -> its text, a piece at a time, with every line ending in a line feed."""

import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from covey import limits
from covey.errors import UserError

_UNDECODED = re.compile("[\udc80-\udcff\0]")  # what `surrogateescape` leaves of a bad byte, and what no text has


class TextFile:
    def __init__(self, path: Path, stream: io.TextIOWrapper) -> None:
        self.path, self._stream = path, stream
        self.line = 1  # that the next character is on

    def read(self, size: int) -> str:
        return self._checked(self._stream.read, size)

    def readline(self, size: int) -> str:
        return self._checked(self._stream.readline, size)

    def _checked(self, read: Callable[[int], str], size: int) -> str:
        try:
            text = read(size)
        except UnicodeError:
            raise UserError(f"{self.path} starts as {self._stream.encoding}, but is damaged or cut short.") from None
        if ("\0" in text or not text.isascii()) and (bad := _UNDECODED.search(text)):
            line = self.line + text.count("\n", 0, bad.start())
            raise UserError(
                f"{self.path}, line {line} is not UTF-8 text; it may be Windows-1252, or no text at all. Save the file "
                'as UTF-8, which Excel calls "CSV UTF-8".'
            )
        self.line += text.count("\n")
        return text


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        yield TextFile(path, io.TextIOWrapper(file, encoding, errors="surrogateescape"))


def read_lines(path: Path) -> Iterator[str]:
    """Without their endings, or the byte-order marks that joined files have."""
    with open_text(path) as file:
        while line := file.readline(limits.ROW_SIZE + 1):
            if len(line) > limits.ROW_SIZE:
                raise too_long(f"{path}, line {file.line - line.endswith(chr(10))}")
            yield line.removesuffix("\n").removeprefix("\ufeff")


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: the row has over {limits.ROW_SIZE:,} characters, which is the limit. Look for a quote that is never "
        "closed, or move what is large to a file of its own, and give its path."
    )
