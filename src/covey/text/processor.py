"""Text with images, videos and sounds -> token ids and tensors, by a model's own processor.

It is put together from its parts, so that it needs no torchvision, and gives the same pixels with it as without.
"""

import copy
import importlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.video_utils import VideoMetadata

from covey.data.media import KINDS, name_of
from covey.data.media_decoding import Clip, Picture, decode_audio, decode_image, decode_video
from covey.data.media_items import Item, MediaError
from covey.errors import UserError
from covey.extras import require
from covey.text import families, frames
from covey.text.processor_files import PARTS, ProcessorFiles
from covey.text.processor_options import SETTING, Options, sort_options
from covey.text.templates import ChatTemplate
from covey.types import Medium, MediumKind


class Processor:
    """Once it is made, any number of threads may use it."""

    def __init__(
        self,
        files: ProcessorFiles,
        tokenizer: Any,
        config: Any,
        trust_remote_code: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        require("PIL", "vision", "A model that takes images or sound")
        if not files.parts:
            raise UserError(f"{files.path} has no preprocessor_config.json. Copy it from the model's original.")
        self.tokenizer, self._files, self._options = tokenizer, files, Options()
        self._config = getattr(config, "thinker_config", config)
        self._frames: frames.FrameProcessor | None = None
        self._processor = self._assemble(config, options or {}, trust_remote_code)
        self._stills: Any = getattr(self._processor, "image_processor", None)
        self._sounds: Any = getattr(self._processor, "feature_extractor", None)
        hears = self._sounds and hasattr(self._config, "audio_config")
        parts = zip(KINDS, (self._stills, self._frames, hears), strict=True)
        self.kinds: frozenset[MediumKind] = frozenset(kind for kind, part in parts if part)  # that it takes
        ids = (getattr(self._config, f"{kind}_token_id", None) for kind in KINDS)
        self.placeholders = frozenset(index for index in ids if index is not None)  # the model puts features there
        # What the template writes for each, and the processor expands.
        self._tokens = {kind: str(token) for kind in KINDS if (token := getattr(self._processor, f"{kind}_token", ""))}
        # A user's text must spell none of these. The omni models count their media by the tokens that open them.
        openers = ("audio_start_token_id", "vision_start_token_id") if hears else ()
        reserved = [
            *self.placeholders,
            *(getattr(self._config, name) for name in openers if hasattr(self._config, name)),
        ]
        self.reserved = frozenset({*self._tokens.values(), *filter(None, tokenizer.convert_ids_to_tokens(reserved))})
        tokenizer("")  # the first call may switch off padding and truncation, which no other thread may watch

    def encode(self, text: str, media: Sequence[Medium]) -> dict[str, Tensor]:
        """The same as `process`, of media as the data gives them. A `MediaError` says which one is at fault."""
        decoded: dict[MediumKind, list[Any]] = {kind: [] for kind in KINDS}
        for index, medium in enumerate(media):
            try:
                decoded[medium.kind].append(self._decode(medium))
            except MediaError as error:
                raise MediaError(f"{name_of(medium.kind, media[:index])} {error}") from None
        return self.process(text, decoded["image"], decoded["video"], decoded["audio"])

    def process(
        self, text: str, images: Sequence[Picture] = (), clips: Sequence[Clip] = (), sounds: Sequence[np.ndarray] = ()
    ) -> dict[str, Tensor]:
        """A batch of one. `text` is what the chat template made, and `images` are PIL's."""
        for kind, given in zip(KINDS, (images, clips, sounds), strict=True):
            if kind in self._tokens and (count := text.count(self._tokens[kind])) != len(given):
                raise MediaError(
                    f"the chat template wrote {self._tokens[kind]} {count} times, for {len(given)} of that kind. Many "
                    "templates show media only in the user's messages. Move them there, or set model.chat_template."
                )
        # The template writes the special tokens, so the tokenizer must not add its own as well.
        inputs: dict[str, Any] = {"text_kwargs": {"add_special_tokens": False, "padding": False, "verbose": False}}
        if images:  # a processor's own defaults overrule its parts' fields, so the options are given again
            inputs |= {"images": [list(images)], "images_kwargs": self._options.images}
        if clips:
            metadata = [VideoMetadata(clip.length, clip.fps, frames_indices=list(clip.indices)) for clip in clips]
            inputs |= {"videos": [clip.frames for clip in clips], "videos_kwargs": {"video_metadata": metadata}}
        if sounds:
            inputs["audio"] = list(sounds)
        try:
            outputs = self._processor(text=[text], return_tensors="pt", **inputs)
        except Exception as error:  # each refuses in its own way
            fix = f"Check the row, and {SETTING}." if self._options.images else "Fix or remove the row."
            raise MediaError(f"the model's processor failed: {' '.join(str(error).split()):.300}. {fix}") from error
        if self._frames and clips and "video_second_per_grid" in outputs:  # the omni processor assumes one rate for all
            depth = self._frames.temporal_patch_size
            outputs["video_second_per_grid"] = torch.tensor([depth / video.sampled_fps for video in metadata])
        return {name: values for name, values in outputs.items() if isinstance(values, Tensor)}

    def save(self, folder: Path) -> None:
        """With the options for images, since the model is trained to see that way. The tokenizer is not saved."""
        if "auto_map" in self._files.fields:  # its code has to go with it
            self._processor.save_pretrained(folder)
        else:
            self._files.save(folder)

    def _decode(self, medium: Medium) -> Any:
        item = medium.source
        if not isinstance(item, Item):  # it is decoded already
            return item
        if medium.kind == "image":
            side = getattr(self._stills, "merge_size", 0) and self._stills.merge_size * self._stills.patch_size
            image = decode_image(item)
            return frames.fit_picture(image, item.options, side or 1) if item.options else image
        if medium.kind == "audio":
            samples = decode_audio(item, self._sounds.sampling_rate)
            # The tower pads its chunks to the longest in the batch, and hears that padding. So that a sound's features
            # do not depend on its neighbours, it is given at least one whole chunk.
            chunk = 2 * getattr(self._config.audio_config, "n_window", 0) * self._sounds.hop_length
            return np.pad(samples, (0, max(chunk - len(samples), 0)))
        assert self._frames
        options = {**self._options.videos, **item.options}
        return self._frames.fit(decode_video(item, options, self._frames.temporal_patch_size), options)

    def _assemble(self, config: Any, given: Mapping[str, Any], trust_remote_code: bool) -> Any:
        files = self._files
        whole: Any = getattr(transformers, files.fields.get("processor_class") or "", None)
        whole = whole or transformers.PROCESSOR_MAPPING.get(type(config), None)
        names = whole.get_attributes() if whole and "auto_map" not in files.fields else []
        stills_class = _pillow_class(files.parts.get("image_processor", {}).get("image_processor_type"), config)
        if not (stills_class and "image_processor" in names and set(names) <= {"tokenizer", *PARTS}):
            sort_options(given, config, None, None, takes_videos=False)
            return _load_whole(files.path, self.tokenizer, trust_remote_code)

        described = {name: fields for name, fields in files.parts.items() if name in names}
        parts = {"tokenizer": self.tokenizer}
        if "feature_extractor" in names:
            parts["feature_extractor"] = transformers.AutoFeatureExtractor.from_pretrained(files.path)
        # The library changes these fields in place, and its class's own size if they have none.
        stills = stills_class.from_dict(copy.deepcopy({"size": stills_class.size, **described["image_processor"]}))
        takes_videos = families.takes_videos(whole)
        self._options = sort_options(given, config, stills, parts.get("feature_extractor"), takes_videos)
        if changes := self._options.images:
            kept = {name: value for name, value in stills.to_dict().items() if name not in ("min_pixels", "max_pixels")}
            stills = stills_class.from_dict(copy.deepcopy(kept | changes))
            described["image_processor"] = stills.to_dict()
        parts["image_processor"] = stills
        if takes_videos:
            self._frames = frames.FrameProcessor(
                whole.__name__, stills, described.get("video_processor", {}), self._options.video_size
            )
            parts["video_processor"] = self._frames
        fields = {**files.fields, **self._options.own, "processor_class": whole.__name__}
        self._files = replace(files, fields=fields, parts=described)

        class Assembled(whole):
            def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
                return None if name == "video_processor" else super().check_argument_for_proper_class(name, argument)

            def __repr__(self) -> str:  # the library's would have each part describe itself in JSON
                return whole.__name__

        return Assembled.from_args_and_dict([parts.get(name) for name in names], fields)


def load_processor(
    path: str, config: Any, trust_remote_code: bool, options: Mapping[str, Any] | None = None
) -> tuple[Processor, ChatTemplate]:
    """For a model that is used as it comes, with its own tokenizer and template."""
    files = ProcessorFiles.read(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
    tokenizer.chat_template = files.chat_template or tokenizer.chat_template
    if not tokenizer.chat_template:
        raise UserError(f"{path} has no chat template. Choose an instruction-tuned model.")
    processor = Processor(files, tokenizer, config, trust_remote_code, options)
    return processor, ChatTemplate(tokenizer, is_multimodal=True, adds_start=True)


def _pillow_class(stated: str | None, config: Any) -> Any:
    """Transformers hides some of these classes as if they needed torchvision, so each is taken from its own module."""
    usual = IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type, {}).get("pil")
    name = stated.removesuffix("Fast").removesuffix("Pil") + "Pil" if stated else usual
    for family, classes in IMAGE_PROCESSOR_MAPPING_NAMES.items():
        if name and classes.get("pil") == name:
            with suppress(ImportError, AttributeError):  # the family borrows the class from another
                module = importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")
                return getattr(module, name)
    return _pillow_class(None, config) if stated and usual else None


def _load_whole(path: str, tokenizer: Any, trust_remote_code: bool) -> Any:
    try:
        processor = transformers.AutoProcessor.from_pretrained(path, trust_remote_code=trust_remote_code)
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower():
            raise
        raise UserError(
            f"The processor of {path} needs torchvision. Install the build that suits your torch."
        ) from None
    processor.tokenizer = tokenizer
    return processor
