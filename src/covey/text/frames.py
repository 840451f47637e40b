"""Videos for the Qwen models. Transformers' own video processors all need torchvision, so this one stands in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import BatchFeature

from covey.data.media_decoding import Clip, Picture
from covey.data.media_items import MediaError

_BICUBIC = 3  # Pillow's number for it
_TOKENS_PER_FRAME = (128, 768)  # the usual least and most, in Transformers and in Qwen's own tools


class FrameProcessor:
    def __init__(self, processor: str, stills: Any, fields: Mapping[str, Any], size: Mapping[str, int] | None) -> None:
        """`stills` is the image processor, `fields` are the video processor's, and `size` is the user's for those."""
        self._stills = stills
        self.merge_size, self.temporal_patch_size = stills.merge_size, stills.temporal_patch_size
        self._side = stills.patch_size * stills.merge_size
        self._bounds_whole_video = processor == "Qwen3VLProcessor"
        least, most = (count * self._side**2 for count in _TOKENS_PER_FRAME)
        self._most_per_frame = math.inf if size else most
        if size or processor == "Qwen3OmniMoeProcessor":  # that one overrules its files
            fields = {"size": size}
        edges = fields.get("size") or {}
        self._least = fields.get("min_pixels") or edges.get("shortest_edge") or least
        self._most = fields.get("max_pixels") or edges.get("longest_edge") or most

    def fit(self, clip: Clip, options: Mapping[str, float]) -> Clip:
        """The frames in the size that the model will see."""
        count = len(clip.frames)
        least, most = (bound / (count if self._bounds_whole_video else 1) for bound in (self._least, self._most))
        most = options.get("max_pixels", max(min(most, self._most_per_frame), options.get("min_pixels", 0)))
        if "total_pixels" in options:
            most = min(most, options["total_pixels"] / count * self.temporal_patch_size)
        least = options.get("min_pixels", min(least, most))
        first = fit_picture(clip.frames[0], {**options, "min_pixels": least, "max_pixels": most}, self._side)
        rest = [frame.resize(first.size, _BICUBIC) for frame in clip.frames[1:]]
        return replace(clip, frames=[first, *rest])

    def __call__(self, videos: Sequence[list[Picture]], video_metadata: Any, **_: Any) -> BatchFeature:
        depth, patches, grids = self.temporal_patch_size, [], []
        for frames in videos:
            frames = frames + frames[-1:] * (-len(frames) % depth)
            stills = self._stills(frames, do_resize=False, return_tensors="pt")
            _, height, width = stills["image_grid_thw"][0].tolist()
            # A still fills a patch's whole depth with itself. Here each frame takes one layer of it.
            layers = stills["pixel_values"].view(len(frames) // depth, depth, height * width, 3, depth, -1)[..., 0, :]
            patches.append(layers.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1))
            grids.append([len(frames) // depth, height, width])
        data = {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}
        return BatchFeature({**data, "video_metadata": video_metadata})


def fit_picture(picture: Picture, options: Mapping[str, float], multiple: int) -> Picture:
    """In its own proportions, with an area between `min_pixels` and `max_pixels`, and sides that are multiples."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    least, most = options.get("min_pixels", 1), options.get("max_pixels", math.inf)
    if least > most:
        raise MediaError(f"has min_pixels ({least:.0f}) above max_pixels ({most:.0f}). Set both.")
    width, height = picture.size
    if "resized_width" in options:
        width, height, least, most = options["resized_width"], options["resized_height"], 1, math.inf
    try:
        height, width = smart_resize(height, width, multiple, least, most)
    except ValueError as error:
        raise MediaError(f"is too narrow: {error}. Replace it, or remove the row.") from None
    return picture.resize((width, height), _BICUBIC)
