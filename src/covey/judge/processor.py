"""A vision-language model's processor, with or without torchvision."""

import importlib
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import is_torchvision_available

from covey.errors import UserError

Processor = Any


def load_processor(path: str, config: Any, trust_remote_code: bool) -> Processor:
    try:
        processor = transformers.AutoProcessor.from_pretrained(path, trust_remote_code=trust_remote_code)
    except (ImportError, ValueError) as error:
        if is_torchvision_available() or "torchvision" not in str(error).lower():
            raise
        processor = _without_torchvision(path, config, trust_remote_code)
    if not (hasattr(processor, "image_processor") and processor.chat_template):
        raise UserError(f"{path} (judge.model) has no image processor with a chat template. Choose an instruct model.")
    if processor.tokenizer.pad_token is None:
        processor.tokenizer.pad_token = processor.tokenizer.eos_token
    if hasattr(processor.image_processor, "do_image_splitting"):
        # SmolVLM and Idefics would enlarge any picture, however small, and read it as 17 tiles.
        processor.image_processor.do_image_splitting = False
    return processor


def _without_torchvision(path: str, config: Any, trust_remote_code: bool) -> Processor:
    """Put together from its parts, leaving out the one for video, which always needs torchvision and is never used."""
    try:
        whole = transformers.PROCESSOR_MAPPING[type(config)]
        parts = {"image_processor": _pillow_image_processor(path, config)}
    except (ImportError, KeyError, AttributeError):
        raise UserError(
            f"The processor of {path} (judge.model) needs torchvision. Install the build of it that matches your "
            "torch, or serve the model yourself and set judge.url."
        ) from None
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)

    class StillsOnly(whole):  # type: ignore[valid-type, misc]
        def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
            return None if argument is None else super().check_argument_for_proper_class(name, argument)

    fields, options = whole.get_processor_dict(path)
    return StillsOnly.from_args_and_dict([parts.get(name) for name in whole.get_attributes()], fields, **options)


def _pillow_image_processor(path: str, config: Any) -> Any:
    """Transformers 5.17 hides these classes as if they needed torchvision, so each is taken from its own module."""
    try:
        return AutoImageProcessor.from_pretrained(path, trust_remote_code=False)
    except ValueError:  # as for SmolVLM
        family, name = config.model_type, type(config).__name__.removesuffix("Config")
        module = importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")
        return getattr(module, f"{name}ImageProcessorPil").from_pretrained(path)
