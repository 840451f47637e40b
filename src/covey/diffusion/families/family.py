"""What covey needs to know of a model family. Sampler and trainer both ask here, so they cannot drift apart."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from diffusers.pipelines.qwenimage.pipeline_qwenimage import calculate_shift  # SD3's own copy warns on import
from torch import Tensor, nn

from covey.diffusion.source import Pipeline, Source, Transformer
from covey.errors import UserError
from covey.recipe.diffusion import DenoisingSettings

Messages = Sequence[Mapping[str, Any]]


class Text(NamedTuple):
    """One prompt, as the transformer takes it. A pass serves one prompt, so it needs no mask of its own."""

    states: Tensor  # [tokens, width]
    pooled: Tensor | None = None  # [width]


class Family(ABC):
    """Building one reads configs and tokenizers, and no weights.

    Latents are fp32, in the VAE's own layout: [images, channels, (frames,) height, width]. A latent at noise fraction
    `sigma` is `(1 - sigma) * image + sigma * noise`, and a velocity is its derivative by `sigma`.
    """

    pipeline_class: ClassVar[str]  # the stock pipeline that it must agree with
    encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)  # the components that `encode` runs
    kept_in_float32: ClassVar[tuple[str, ...]] = ()  # components
    default_negative: ClassVar[str | None] = ""  # None if, without a negative prompt, there is no guidance
    guides_dpo: ClassVar[bool] = True
    is_video: ClassVar[bool] = False
    sees_padding: ClassVar[bool] = True  # whether it was trained to attend to its text's padding
    # A first block's inputs are views that need no gradient, so it would take compiled code of its own.
    compiles_first_block: ClassVar[bool] = False

    tokenizer: Any  # the one whose tokens data.max_prompt_length counts
    pixels_per_latent: int  # along a side
    scheduler: Any  # a FlowMatchEulerDiscreteScheduler as it was built, whose `sigmas` are pre-training's table

    def __init__(self, source: Source) -> None:
        self.source = source
        self.skeleton = source.skeleton("transformer")

    def load(self, dtype: torch.dtype, **models: Any) -> Pipeline:
        """On the host, around any components that have been loaded already."""
        for name in ("transformer", "vae", *filter(self.source.has, self.encoders)):
            if name not in models:
                models[name] = self.source.load_model(name, torch.float32 if name in self.kept_in_float32 else dtype)
        return self.source.load_pipeline(models)

    def render(self, messages: Messages) -> str:
        """The text that the encoders read."""
        return "\n".join(message["content"] for message in messages if message["role"] == "user")

    def doubt(self, prompt: str) -> str | None:
        """Why this rendered prompt may not reach the model whole, if so."""
        return None

    @abstractmethod
    def latent_shape(self, settings: DenoisingSettings) -> tuple[int, ...]:
        """Of one image. Raises `UserError` for a size that the model cannot draw."""

    @abstractmethod
    def num_tokens(self, settings: DenoisingSettings) -> int:
        """That the transformer makes of one latent."""

    @abstractmethod
    def sigmas(self, settings: DenoisingSettings) -> Tensor:
        """The noise fraction before each step, and a last 0."""

    @abstractmethod
    def encode(self, pipeline: Pipeline, prompt: str, max_length: int, device: torch.device) -> Text: ...

    @abstractmethod
    def velocity(self, transformer: Transformer, latents: Tensor, sigma: Tensor, text: Text) -> Tensor:
        """One pass. Each image has its own `sigma`. The other inputs come in the transformer's dtype."""

    def joins_texts(self, transformer: Transformer, latents: Tensor) -> bool:
        """Whether a trained step's two passes should be one. It must not depend on the number of images."""
        return False

    def joint_velocity(self, transformer: Transformer, latents: Tensor, sigma: Tensor, texts: Sequence[Text]) -> Tensor:
        """If it `joins_texts`: each text's `velocity`, up to rounding, one after another."""
        raise NotImplementedError

    def guide(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        return negative + scale * (positive - negative)

    @abstractmethod
    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """Pixels from -1 to 1, as [images, (frames,) 3, height, width]."""

    def blocks(self, transformer: Transformer) -> list[nn.Module]:
        """The repeated layers, to compile and to recompute."""
        return list(transformer.transformer_blocks)

    def specialize(self, transformer: Transformer, sigmas: Tensor) -> None:  # noqa: B027
        """A chance to change the transformer in place, for a run that meets only these noise fractions.

        It may call the layers, but not read their weights: on several devices, a layer has them only during a call.
        """


def dynamic_shift(scheduler: Any, num_tokens: int) -> float:
    """The `mu` of a scheduler that spends more of its steps at high noise, the larger the image is."""
    line = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
    return calculate_shift(num_tokens, *(scheduler.config[name] for name in line))


def check_size(settings: DenoisingSettings, multiple: int, is_video: bool = False) -> None:
    if settings.height % multiple or settings.width % multiple:
        raise UserError(
            f"This model cannot draw {settings.width} x {settings.height} pixels. Set denoising.height and "
            f"denoising.width, and those of val_denoising, to multiples of {multiple}."
        )
    if settings.frames > 1 and not is_video:
        raise UserError(f"This model draws still images, not {settings.frames} frames. Set denoising.frames=1.")
