"""Pictures small enough to go inside the page."""

import base64
import io
import subprocess
from pathlib import Path

from covey import extras
from covey.errors import UserError

SIDE = 320


def thumbnail(path: Path) -> dict[str, str]:
    """The `picture` as a data URL, or a `note` on why there is none. A video gives its first frame."""
    is_video = path.suffix == ".mp4"
    try:
        extras.require("PIL", "vision", "Showing a picture")
        from PIL import Image

        with Image.open(_first_frame(path) if is_video else path) as image:
            image.thumbnail((SIDE, SIDE))
            image.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=80)
    except UserError as error:
        return {"note": str(error)}
    except (OSError, subprocess.SubprocessError):
        return {"note": f"{path.parent.name}/{path.name} is missing or cannot be read."}
    picture = {"picture": f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"}
    return picture | ({"note": f"The first frame of {path.parent.name}/{path.name}"} if is_video else {})


def _first_frame(path: Path) -> io.BytesIO:
    extras.require("imageio_ffmpeg", "video", "Showing a video")
    from imageio_ffmpeg import get_ffmpeg_exe

    # With its format fixed, the file cannot be a playlist that names others.
    source, target = (
        ["-f", "mp4", "-i", str(path.absolute())],
        ["-frames:v", "1", "-f", "image2pipe", "-c:v", "png", "-"],
    )
    command = [get_ffmpeg_exe(), "-nostdin", "-v", "error", *source, *target]
    return io.BytesIO(subprocess.run(command, capture_output=True, check=True, timeout=30).stdout)
