"""How small a picture is as a JPEG."""

import io
from statistics import fmean

from PIL import Image

from covey.rewards.images.frames import Pixels, frames

QUALITY = 95
BYTES_PER_POINT = 500_000


def compute_score(solution_image: Pixels) -> float:
    return -fmean(map(_num_bytes, frames(solution_image))) / BYTES_PER_POINT


def _num_bytes(picture: Image.Image) -> int:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=QUALITY)
    return file.tell()
