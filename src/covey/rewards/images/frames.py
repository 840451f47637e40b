"""A reward's `solution_image`, as pictures."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

Pixels = Any  # a uint8 tensor or array, [3, height, width] or [frames, 3, height, width]; channels may also come last


def frames(pixels: Pixels, every: int = 1, extra_info: Mapping[str, Any] | None = None) -> list[Image.Image]:
    """The one picture of an image, or some of a video's. A row's own `frame_interval` comes before `every`."""
    array = np.asarray(pixels.cpu() if hasattr(pixels, "cpu") else pixels)
    if array.dtype != np.uint8 or array.ndim not in (3, 4) or 3 not in (array.shape[-3], array.shape[-1]):
        raise ValueError(
            f"solution_image should be uint8, [3, H, W] or [frames, 3, H, W], but is {array.dtype}, {list(array.shape)}"
        )
    video = array if array.ndim == 4 else array[None]
    if video.shape[1] == 3:
        video = video.transpose(0, 2, 3, 1)
    interval = int((extra_info or {}).get("frame_interval") or every)
    return [Image.fromarray(frame) for frame in video[::interval]]
