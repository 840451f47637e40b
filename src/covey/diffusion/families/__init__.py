"""The model families, one file each."""

from covey.diffusion.families.family import Family, Text
from covey.diffusion.families.qwen_image import QwenImage
from covey.diffusion.families.sd3 import StableDiffusion3
from covey.diffusion.families.wan import Wan
from covey.diffusion.source import Source
from covey.errors import UserError

__all__ = ["Family", "Text", "family_of"]

_FAMILIES = {family.pipeline_class: family for family in (QwenImage, StableDiffusion3, Wan)}


def family_of(source: Source) -> Family:
    name = source.index.get("_class_name") if isinstance(source.index, dict) else None
    if not name:
        raise UserError(
            f"{source.path}/model_index.json names no pipeline class. Download it again, or set model.path to a "
            "Diffusers pipeline."
        )
    if not (isinstance(name, str) and name in _FAMILIES):
        raise UserError(
            f"{source.path} is a {name}, which covey cannot train. It trains {', '.join(_FAMILIES)}. "
            "docs/extending.md shows how to add another, in one file."
        )
    return _FAMILIES[name](source)
