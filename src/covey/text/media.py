"""A prompt's images, videos and sounds as a model takes them, and the positions that they give its tokens."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from covey import devices


@dataclass(frozen=True, eq=False)
class Media:
    """It belongs to a stream's first tokens. All that follow them are text."""

    inputs: Mapping[str, Tensor]  # the processor's outputs, apart from those with a value for each token
    marks: Mapping[str, Tensor]  # those, each [prompt], such as which tokens are an image's. Text has 0
    positions: Tensor | None  # [axes, prompt], if they do not simply count the tokens

    @classmethod
    def of(cls, model: Any, processed: Mapping[str, Tensor]) -> Self:
        """`processed` is a batch of one. No weights are read, so `model` may be a skeleton."""
        others = {name: values for name, values in processed.items() if name not in ("input_ids", "attention_mask")}
        marks = {name: values[0] for name, values in others.items() if name.endswith("token_type_ids")}
        inputs = {name: values for name, values in others.items() if name not in marks}
        return cls(inputs, marks, _positions(model, processed))

    def rounded(self, dtype: torch.dtype) -> Self:
        """As the model would round its pixels and sounds."""
        return replace(self, inputs={name: _rounded(values, dtype) for name, values in self.inputs.items()})

    @property
    def shift(self) -> float:
        """A later token's position, less its index. An image takes fewer positions than it has tokens."""
        return 0.0 if self.positions is None else _following(self.positions).item() - self.positions.shape[1]


def positions_of(media: Media | None, length: int) -> Tensor:
    """[length], or [axes, length], for a stream that starts with the prompt."""
    if media is None or media.positions is None:
        return torch.arange(length)
    known = media.positions
    later = _following(known) + torch.arange(length - known.shape[1])
    return torch.cat([known, later.expand(len(known), -1)], dim=1)


def join_positions(parts: Sequence[Tensor]) -> Tensor:
    """Text has the same position on every axis."""
    axes = max(part.shape[:-1] for part in parts)
    return torch.cat([part.expand(*axes, -1) for part in parts] if axes else list(parts), dim=-1)


def collate(media: Sequence[Media], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """The inputs of several prompts, joined as their processor would have: end to end, and padded with zeros."""
    batch = {}
    for name in dict.fromkeys(name for each in media for name in each.inputs):
        parts = [each.inputs[name] for each in media if name in each.inputs]
        widest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
        batch[name] = _rounded(devices.upload(torch.cat([_padded(part, widest) for part in parts]), device), dtype)
    return batch


def padded_inputs(
    media: Sequence[Media | None], starts: Sequence[int], width: int, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """What the library takes beside a batch of ids of this `width`, in whose rows the prompts have these `starts`."""
    marks: dict[str, Tensor] = {}
    for row, (each, start) in enumerate(zip(media, starts, strict=True)):
        for name, values in each.marks.items() if each else ():
            marks.setdefault(name, values.new_zeros(len(media), width))[row, start : start + len(values)] = values
    # Left to work out the positions, the omni models would take a sampled opening token for one more sound or image.
    if any(each and each.positions is not None for each in media):
        rows = [pad(positions_of(each, width - start), (start, 0)) for each, start in zip(media, starts, strict=True)]
        marks["position_ids"] = join_positions(rows).unflatten(-1, (len(rows), width))
    inputs = collate([each for each in media if each], device, dtype)
    return inputs | {name: values.to(device) for name, values in marks.items()}


def _following(positions: Tensor) -> Tensor:
    """Text counts on from the prompt's last token. In Qwen2.5-VL, a long video's times are larger than that."""
    return positions[:, -1].max() + 1


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Not a list of times, which positions come from."""
    return values.to(dtype) if values.is_floating_point() and values.ndim > 1 else values


def _padded(values: Tensor, sizes: Sequence[int]) -> Tensor:
    missing = [count for size, had in zip(sizes, values.shape[1:], strict=True) for count in (size - had, 0)]
    return pad(values, missing[::-1]) if any(missing) else values


def _positions(model: Any, processed: Mapping[str, Tensor]) -> Tensor | None:
    owner = next((part for part in (model, model.base_model) if hasattr(part, "get_rope_index")), None)
    if owner is None:
        return None
    known = {"attention_mask": torch.ones_like(processed["input_ids"]), **processed}
    if "video_second_per_grid" in known:  # the omni models' names for two of their processors' outputs
        known["second_per_grids"] = known["video_second_per_grid"]
    if "feature_attention_mask" in known:
        known["audio_seqlens"] = known["feature_attention_mask"].sum(-1)
    wanted = inspect.signature(owner.get_rope_index).parameters
    return owner.get_rope_index(**{name: values for name, values in known.items() if name in wanted})[0][:, 0]
