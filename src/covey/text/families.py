"""What covey knows of each family of vision-language models. One that is not here takes the plain path.

It goes by name, since a look-alike can differ where no short check would see it: some let an image's tokens see each
other, which a slight image need not show.
"""

from typing import Any, NamedTuple


class Family(NamedTuple):
    packs: bool = False  # prompts with media may take the fast path
    has_windows: bool = False  # its tower puts many images, or windows of them, in one sequence
    tiles: bool = False  # its processor enlarges any picture, and cuts it into as many as 17 tiles
    video_processor: str | None = None  # the class of its whole processor, if `frames.py` can make videos for that
    # These two are for a decoder that exists only inside the family. Others, such as SmolVLM's, go by their own names.
    fuses: bool = False  # it differs from those in `fused.py` only in giving each token a position on three axes
    splits: bool = False  # `tensor_parallel.py` can cut it


# By the config's `model_type`.
FAMILIES = {
    "qwen2_vl": Family(packs=True, has_windows=True, video_processor="Qwen2VLProcessor"),
    "qwen2_5_vl": Family(packs=True, has_windows=True, video_processor="Qwen2_5_VLProcessor", fuses=True, splits=True),
    "qwen3_vl": Family(packs=True, has_windows=True, video_processor="Qwen3VLProcessor", fuses=True),
    "qwen3_vl_moe": Family(packs=True, has_windows=True, video_processor="Qwen3VLProcessor"),
    "qwen3_omni_moe_thinker": Family(packs=True, has_windows=True, video_processor="Qwen3OmniMoeProcessor"),
    "idefics2": Family(tiles=True),
    "idefics3": Family(packs=True, tiles=True),
    "smolvlm": Family(packs=True, tiles=True),
}


def family_of(config: Any) -> Family:
    """`config` is the whole model's."""
    return FAMILIES.get(config.model_type, Family())


def takes_videos(processor: type) -> bool:
    """Other families borrow these processors, as Qwen3.5 does Qwen3-VL's."""
    return any(family.video_processor == processor.__name__ for family in FAMILIES.values())
