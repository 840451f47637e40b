"""Items -> pixels and samples. Any thread may call these."""

import io
import re
import subprocess
import tempfile
import wave
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from covey import limits
from covey.data.media_items import File, Item, MediaError
from covey.extras import require

Picture = Any  # a PIL image, in RGB

FPS, MIN_FRAMES, MAX_FRAMES = 2.0, 4, 768  # the defaults of Qwen's own tools
_FFMPEG_SECONDS = 600
_MOST_DECODED_PIXELS = 2**30 // 3  # of one video. The frames of a longer or larger one are shrunk as they are read


@dataclass(frozen=True)
class Clip:
    """Some of a video's frames."""

    frames: list[Picture]
    indices: list[int]  # of each, in the whole video
    fps: float  # the whole video's
    length: int  # of the stretch that they were taken from, in frames


def decode_image(item: Item) -> Picture:
    """Upright, and on white where it is transparent."""
    require("PIL", "vision", "An image")
    from PIL import Image, ImageOps, UnidentifiedImageError

    file = _file(item)
    content = _read(file)
    try:
        opened = Image.open(io.BytesIO(content))  # which reads only its header
        if opened.width * opened.height > limits.IMAGE_PIXELS:  # another library may have turned Pillow's check off
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):  # Pillow would clip it to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise _broken(file, f"it has over {limits.IMAGE_PIXELS:,} pixels, which is the limit") from None
    except Exception as error:  # each format's reader fails in its own way
        cause = "it is in no known format" if isinstance(error, UnidentifiedImageError) else error
        raise _broken(file, cause) from None


def decode_video(item: Item, options: Mapping[str, float], multiple: int) -> Clip:
    """`fps` is the rate of a list's frames, or the rate at which a file's are taken, `multiple` at a time."""
    if not isinstance(item.content, tuple):
        return _read_video(_file(item), options, multiple)
    fps = options.get("fps", FPS)
    stretch = _stretch(len(item.content), fps, options)
    count = min(options.get("nframes", len(stretch)), options.get("max_frames", MAX_FRAMES), len(stretch))
    indices = _spread(stretch, int(count))
    return Clip([decode_image(item.content[index]) for index in indices], indices, fps, len(stretch))


def decode_audio(item: Item, rate: int) -> np.ndarray:
    """One channel of float32."""
    if isinstance(item.content, np.ndarray):
        return _resample(item.content, item.options["sampling_rate"], rate)
    file = _file(item)
    try:
        samples = _resample(*_read_wave(_read(file)), rate)
    except (wave.Error, EOFError, RuntimeError):  # it is not a WAV file of integers
        with _ffmpeg(file) as run:
            samples = np.frombuffer(run(f"-vn -ac 1 -rematrix_maxval 1 -ar {rate} -f f32le"), "<f4").copy()
    if not samples.size:
        raise _broken(file, "it has no samples")
    return samples


def _stretch(length: int, fps: float, options: Mapping[str, float]) -> range:
    first = int(np.ceil(options.get("video_start", 0) * fps))
    stretch = range(first, min(length, int(options.get("video_end", length / fps) * fps) + 1))
    if not stretch:
        raise MediaError(f"lasts {length / fps:.1f} seconds, and has no frame between video_start and video_end.")
    return stretch


def _spread(stretch: range, count: int) -> list[int]:
    """Evenly, from the first to the last."""
    return [stretch[index * (len(stretch) - 1) // max(count - 1, 1)] for index in range(count)]


def _read_video(file: File, options: Mapping[str, float], multiple: int) -> Clip:
    require("PIL", "vision", "A video")
    from PIL import Image

    with _ffmpeg(file) as run:
        length, fps = _measure(file, run("-map 0:v:0 -c copy -f framecrc").decode())
        stretch = _stretch(length, fps, options)
        at_rate = max(len(stretch) / fps * options.get("fps", FPS), options.get("min_frames", MIN_FRAMES))
        count = int(min(options.get("nframes", at_rate), options.get("max_frames", MAX_FRAMES), len(stretch)))
        count = count // multiple * multiple or count
        # `_spread` as a test of frame n. A list of hundreds of numbers would be too deep for ffmpeg's parser.
        steps, span, offset = max(count - 1, 1), max(len(stretch) - 1, 1), f"(n-{stretch.start})"
        chosen = f"gte({offset},0)*eq(floor(ceil({offset}*{steps}/{span})*{span}/{steps}),{offset})"
        shrink = f"min(1,sqrt({_MOST_DECODED_PIXELS // count}/(iw*ih)))"
        filters = f"select='{chosen}',scale='iw*{shrink}':'ih*{shrink}'"
        stream = run(
            f"-map 0:v:0 -vf {filters} -fps_mode passthrough -frames:v {count} -pix_fmt rgb24 -c:v ppm -f rawvideo"
        )
    if not (header := re.match(rb"P6\s(\d+) (\d+)\s255\s", stream)):
        raise _broken(file, "it has no frames")
    width, height = int(header[1]), int(header[2])
    rows = np.frombuffer(stream, np.uint8).reshape(-1, header.end() + 3 * width * height)
    frames = [Image.fromarray(row[header.end() :].reshape(height, width, 3)) for row in rows]
    return Clip(frames, _spread(stretch, count)[: len(frames)], fps, len(stretch))


def _measure(file: File, listing: str) -> tuple[int, float]:
    """The number of frames and their rate, from ffmpeg's list of packets: stream, two times, duration and more."""
    unit = re.search(r"^#tb 0: (\d+/\d+)", listing, re.MULTILINE)
    packets = [line.split(",") for line in listing.splitlines() if line.startswith("0,")]
    # A packet whose flags include 4 is there to decode others by, and is never shown.
    shown = [fields for fields in packets if not any(re.fullmatch(r" F=0x[4-7]", field) for field in fields)]
    if not (unit and shown):
        raise _broken(file, "it has no frames")
    times = [int(fields[2] if int(fields[2]) > -(2**62) else fields[1]) for fields in shown]  # the first may be unset
    seconds = (max(times) - min(times)) * Fraction(unit[1])
    return len(shown), float((len(shown) - 1) / seconds) if seconds else FPS


def _read_wave(content: bytes) -> tuple[np.ndarray, int]:
    with wave.open(io.BytesIO(content)) as sound:
        width, num_channels, rate = sound.getsampwidth(), sound.getnchannels(), sound.getframerate()
        data = np.frombuffer(sound.readframes(sound.getnframes()), np.uint8)
    if width > 4 or not rate or not data.size or data.size % (width * num_channels):
        raise wave.Error
    whole = np.zeros((data.size // width, 4), np.uint8)
    whole[:, 4 - width :] = data.reshape(-1, width) ^ (0x80 if width == 1 else 0)  # only 8-bit samples are unsigned
    return (whole.view("<i4").reshape(-1, num_channels).mean(1) / 2**31).astype(np.float32), rate


def _resample(samples: np.ndarray, rate: float, target: int) -> np.ndarray:
    """Through the spectrum, which drops exactly what the new rate cannot hold."""
    if rate == target:
        return samples
    seconds = int(len(samples) / rate) + 2  # silence is added, so that the end does not ring into the start
    before, after = round(seconds * rate), seconds * target
    resampled = np.fft.irfft(np.fft.rfft(samples, before), after) * (after / before)
    return resampled[: round(len(samples) * target / rate)].astype(np.float32)


@contextmanager
def _ffmpeg(file: File) -> Iterator[Callable[[str], bytes]]:
    """A function from ffmpeg's output options to what it writes."""
    require("imageio_ffmpeg", "video", "A video file, or a sound that is not a plain WAV file,")
    # The library's own readers run Python between fork and exec, which crashes beside torch.distributed's threads.
    from imageio_ffmpeg import get_ffmpeg_exe

    def run(output: str) -> bytes:
        # A playlist could name addresses, so only files may be opened.
        source = [*["-nostdin", "-v", "error", "-protocol_whitelist", "file", "-i"], f"file:{path}"]
        try:
            command = [get_ffmpeg_exe(), *source, *output.split(), "-"]
            done = subprocess.run(command, capture_output=True, start_new_session=True, timeout=_FFMPEG_SECONDS)
        except subprocess.TimeoutExpired:
            raise _broken(file, f"ffmpeg took over {_FFMPEG_SECONDS} seconds") from None
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
            raise _broken(file, f"ffmpeg says {lines[-1].rstrip('.')!r}")
        return done.stdout

    with tempfile.TemporaryDirectory() as folder:
        path = file if isinstance(file, Path) else Path(folder, "medium")
        if path is not file:  # most formats cannot be read from a pipe
            path.write_bytes(_read(file))
        yield run


def _file(item: Item) -> File:
    assert isinstance(item.content, File)
    return item.content


def _read(file: File) -> bytes:
    if isinstance(file, bytes):
        return file
    try:
        return file.read_bytes()
    except OSError as error:
        raise MediaError(f"cannot be read from {file}: {error.strerror}. Every node needs it at that path.") from None


def _broken(file: File, cause: object) -> MediaError:
    name = f"({file}) " if isinstance(file, Path) else ""
    return MediaError(f"{name}cannot be decoded: {cause}. Replace it, or remove the row.")
