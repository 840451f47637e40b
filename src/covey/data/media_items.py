"""The many ways in which data gives an image, a video or a sound -> one record. Nothing is decoded or fetched yet."""

import base64
import io
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from covey.extras import require
from covey.limits import DOWNLOAD_BYTES
from covey.types import MediumKind

DOWNLOAD_SECONDS = 60
_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")
OPTIONS: Mapping[MediumKind, tuple[str, ...]] = {
    "image": _SIZES,
    "video": (*_SIZES, "total_pixels", "fps", "nframes", "min_frames", "max_frames", "video_start", "video_end"),
    "audio": ("sampling_rate",),
}
_OTHER_NAMES = {"sample_fps": "fps", "num_frames": "nframes", "sample_rate": "sampling_rate"}
_LABELS = ("type", "detail", "format")  # they say nothing that the content does not


class MediaError(Exception):
    """Its text goes on from the item's name, as in "image 2 is empty." """


@dataclass
class Download:
    """It is fetched once, at start-up, and travels with its row, so every use of the row sees the same bytes."""

    url: str
    content: bytes | None = field(default=None, repr=False)

    def read_bytes(self) -> bytes:
        if self.content is None:
            self.content = _fetch(self.url)
        return self.content


File = bytes | Path | Download


@dataclass(frozen=True, eq=False)
class Item:
    content: "File | tuple[Item, ...] | np.ndarray"  # a file, a video's frames, or a sound's samples
    options: Mapping[str, float]


@dataclass(frozen=True)
class Reach:
    """Where a row may point."""

    folder: Path  # the data file's
    allows_urls: bool


def read_item(kind: MediumKind, given: Any, reach: Reach) -> Item:
    options: dict[str, float] = {}
    if kind == "audio" and isinstance(given, tuple) and len(given) == 2:
        given = {"array": given[0], "sampling_rate": given[1]}
    while isinstance(given, Mapping):
        given, more = _unwrap(kind, given)
        options |= more
    if ("resized_height" in options) != ("resized_width" in options):
        raise MediaError("needs both of resized_height and resized_width, or neither.")
    if isinstance(given, bytes | bytearray | memoryview):
        return Item(bytes(given), options)
    if isinstance(given, str | Path):
        return Item(_locate(str(given), reach), options)
    is_array = hasattr(given, "__array__")
    if kind == "image" and (is_array or hasattr(given, "getbands")):
        return Item(_compress(given), options)
    if kind == "video" and (is_array or isinstance(given, list | tuple)) and len(given):
        return Item(tuple(read_item("image", frame, reach) for frame in given), options)
    if kind == "audio" and (is_array or isinstance(given, list)):
        if "sampling_rate" not in options:
            raise MediaError('has no rate. Give it as {"array": [...], "sampling_rate": 16000}.')
        return Item(_samples(given), options)
    other = {"image": "a PIL image", "video": "a list of frames", "audio": "an array with its sampling_rate"}[kind]
    raise MediaError(f"should be a path, a file's bytes or {other}, but is {given!r:.80}.")


def checked_number(name: str, value: Any) -> float:
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool) and math.isfinite(value)
    least = 0 if name == "video_start" else 1e-6 if name in ("fps", "video_end") else 1
    if not (is_number and value >= least):
        raise MediaError(f"has {name}={value!r:.40}, which should be a positive number.")
    return float(value)


def _unwrap(kind: MediumKind, given: Mapping[str, Any]) -> tuple[Any, dict[str, float]]:
    """The content, and the options. Where there are both bytes and a path, the path is only a name."""
    fields = {_OTHER_NAMES.get(name, name): value for name, value in given.items() if value is not None}
    holders = ("bytes", "array", "frames", "data", kind, f"{kind}_url", f"input_{kind}", "url", "path")
    holder = next((name for name in holders if name in fields), None)
    if holder is None:
        raise MediaError(f"has no content. Give it a field named bytes, path or {kind}.")
    if unknown := [name for name in fields if name not in (*holders, *_LABELS, *OPTIONS[kind])]:
        raise MediaError(f"has {unknown[0]!r}, which covey does not know. It may have {', '.join(OPTIONS[kind])}.")
    content = fields[holder]
    if holder in ("bytes", "data") and isinstance(content, str):  # JSON has no bytes
        content = _from_base64(content)
    return content, {name: checked_number(name, fields[name]) for name in OPTIONS[kind] if name in fields}


def _locate(name: str, reach: Reach) -> File:
    scheme, _, rest = name.partition(":")
    if scheme.lower() == "data":
        return _from_base64(rest.partition(",")[2])
    if scheme.lower() in ("http", "https"):
        if not reach.allows_urls:
            raise MediaError(f"is at {_shown(name)}. To have it fetched, set media.allow_urls=true.")
        return Download(name)
    names = [name.removeprefix("file://"), unquote(name.removeprefix("file://"))] if scheme == "file" else [name]
    try:
        paths = [(folder / Path(each).expanduser()).absolute() for each in names for folder in (Path(), reach.folder)]
        if found := next((path for path in paths if path.is_file()), None):
            return found
    except (OSError, RuntimeError):  # it is too long for a name, or starts with the home of no user
        paths = []
    tried = f" It was looked for at {' and '.join(map(str, dict.fromkeys(paths))):.600}." if paths else ""
    raise MediaError(f"names {name!r:.200}, which is not a file.{tried}")


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise MediaError(f"should be in base64, but is {text!r:.40}.") from None


def _compress(picture: Any) -> bytes:
    """Rows are kept for the whole run and sent to workers, so they hold no bare pixels, and no open file."""
    require("PIL", "vision", "An image")
    from PIL import Image

    try:
        image = picture if isinstance(picture, Image.Image) else Image.fromarray(np.asarray(picture))
        orientation = image.getexif()
        if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
            image = image.convert("RGBA")
        image.save(file := io.BytesIO(), "PNG", compress_level=1, exif=orientation)
    except Exception as error:  # each format's reader fails in its own way
        raise MediaError(f"is not a picture ({error}). An array should be uint8, as [height, width, 3].") from None
    return file.getvalue()


def _samples(given: Any) -> np.ndarray:
    try:
        samples = np.asarray(given)
        if samples.dtype in (np.int16, np.int32):
            samples = samples / -np.iinfo(samples.dtype).min
        samples = samples.astype(np.float32)
    except (TypeError, ValueError):
        raise MediaError(f"should be an array of numbers, but is {given!r:.80}.") from None
    if samples.ndim not in (1, 2) or not samples.size or not np.abs(samples).max() < 8:  # some overshoot is usual
        raise MediaError("should have samples between -1 and 1, in one channel or several.")
    return samples if samples.ndim == 1 else samples.mean(int(np.argmin(samples.shape)))


def _fetch(url: str) -> bytes:
    import httpx

    deadline, content = time.monotonic() + DOWNLOAD_SECONDS, bytearray()
    failure = f"could not be fetched from {_shown(url)}"
    try:
        with httpx.stream("GET", url, timeout=DOWNLOAD_SECONDS, follow_redirects=True) as response:
            if not response.is_success:
                raise MediaError(f"{failure}: the server answered {response.status_code}. Fix or remove the row.")
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > DOWNLOAD_BYTES:
                    raise MediaError(f"{failure}: it is over {DOWNLOAD_BYTES:,} bytes. Download it, and give its path.")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout(f"it took over {DOWNLOAD_SECONDS} seconds")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise MediaError(f"{failure}: {error}. Try again, or download it and give its path.") from None
    return bytes(content)


def _shown(url: str) -> str:
    """Without a password or a signature."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "a malformed address"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"[:200]
