"""The settings for the model, and for an adapter on it."""

from typing import Any, Literal

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
    field_validator,
)

from covey.recipe.section import Section


class ModelSettings(Section):
    path: str
    """A model on the Hugging Face Hub, or a folder that Transformers or Diffusers loads."""
    tokenizer: str | None = None
    """Where the tokenizer is, if not with the model."""
    chat_template: str | None = None
    """Jinja text that replaces the tokenizer's chat template."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""
    config_options: dict[str, Any] = {}
    """Fields of the model's config to change, such as `max_position_embeddings`."""

    @field_validator("chat_template")
    @classmethod
    def _is_jinja(cls, template: str | None) -> str | None:
        if template and "{{" not in template and "{%" not in template:
            raise ValueError(
                "it has no Jinja in it, so every prompt would be this text. To use a file, give what it holds: "
                'model.chat_template="$(cat FILE)"'
            )
        return template


class LoraSettings(Section):
    rank: NonNegativeInt = 0
    """Train an adapter of this rank, and leave the model's own weights alone. 0 trains all weights."""
    alpha: PositiveFloat = 16.0
    """The adapter's output is scaled by alpha / rank."""
    targets: str | list[str] = "all-linear"
    """The modules to adapt, as PEFT takes them: a list of names, or a regular expression."""
    exclude: str | list[str] | None = None
    """Modules to leave out, in the same form."""
    target_parameters: list[str] = []
    """Weights that are no module of their own to adapt as well, such as fused experts' `gate_up_proj`."""
    init: Literal["uniform", "gaussian"] = "uniform"
    """How a new adapter's first matrix is drawn. Its second starts at zero."""
    adapter: str | None = None
    """Start from this PEFT adapter. Its own rank, alpha and targets apply."""
    reference: Literal["base", "start"] = "base"
    """What KL terms measure from: the model with no adapter, or with `lora.adapter` as it was at the start."""

    @property
    def enabled(self) -> bool:
        return bool(self.rank or self.adapter)
