"""Loading stock Transformers models, and reading their shapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from covey.errors import UserError
from covey.recipe.settings import ModelSettings
from covey.training.memory import Footprint

CausalModel = Any  # an instance of whichever class `AutoModelForCausalLM` picks
Config = Any


def location(path: str) -> str:
    return str(Path(path).expanduser()) if path.startswith("~") else path


@contextmanager
def loading(what: str, setting: str, path: str) -> Iterator[None]:
    """Whatever goes wrong in reading someone's model files is told as a fault of those files."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            fix = "It comes with its own code; if you trust that, set model.trust_remote_code=true."
        elif Path(location(path), "model", "config.json").exists():
            fix = f"Did you mean {Path(path, 'model')}?"
        elif Path(location(path)).is_dir():
            fix = f"Check that the folder is complete, and that Transformers {transformers.__version__} supports it."
        else:
            fix = (
                "There is no such folder, so it was looked for on the Hugging Face Hub. Check the name and your access."
            )
        raise UserError(f"Cannot load the {what} from {path} ({setting}). {fix}\n  {reason}") from error


def load_config(settings: ModelSettings) -> Config:
    with loading("model", "model.path", settings.path):
        return transformers.AutoConfig.from_pretrained(
            location(settings.path), trust_remote_code=settings.trust_remote_code
        )


def load_skeleton(settings: ModelSettings, config: Config) -> CausalModel:
    """The model's structure, with no weights read and no memory taken."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "auto_map"):
        raise UserError(f"{settings.path} is a {config.model_type} model. model.path must be a causal language model.")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{settings.path} is quantised, so it cannot be trained. Set model.path to the original.")
    with loading("model", "model.path", settings.path), torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)


def load_model(settings: ModelSettings, config: Config, dtype: torch.dtype) -> CausalModel:
    """On the host, with the library's own attention, and in evaluation mode, so that dropout is off for good."""
    options = {"attn_implementation": "eager"} if caps_attention(config) else {}
    with loading("model", "model.path", settings.path), _no_progress_bars():
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            location(settings.path),
            dtype=dtype,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{settings.path} has no weights for {missing[0]} ({len(missing)} tensors in all), which would start as "
            "noise. Set model.path to a complete causal language model."
        )
    return model.eval()


def caps_attention(config: Config) -> bool:
    """Only the library's eager attention honours the cap. Its default one ignores it without a word."""
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def with_attention(model: CausalModel, name: str) -> CausalModel:
    if model.config._attn_implementation != name:
        model.set_attn_implementation(name)
    return model


def exact_weights(model: CausalModel, settings: ModelSettings, config: Config) -> dict[str, Tensor]:
    """The parameters in fp32, on the model's device. If loading the model rounded them, they are read again."""
    unrounded = model.dtype in (torch.float32, config.dtype)
    source = model if unrounded else load_model(settings, config, torch.float32)
    return {name: parameter.detach().to(model.device, torch.float32) for name, parameter in source.named_parameters()}


def save_model(model: CausalModel, folder: Path) -> None:
    # Transformers loads sampling defaults that contradict each other, but refuses to save them.
    defaults = model.generation_config
    model.generation_config = transformers.GenerationConfig()
    with _no_progress_bars():
        model.save_pretrained(folder)
    model.generation_config = defaults
    defaults.to_json_file(folder / "generation_config.json")


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers.logging.enable_progress_bar()


def layers_of(model: CausalModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def context_length(config: Config) -> int | None:
    """The longest sequence that the model can be trained on, if it has a limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit <= 0:
        return None
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    unscaled = rope.get("original_max_position_embeddings") or limit
    if rope.get("rope_type") in ("dynamic", "longrope"):
        # Past this, every position's encoding changes with the batch's longest sequence. The trainer would not see
        # what the sampler saw, and the gradient would depend on the micro-batches.
        return unscaled
    if rope.get("rope_type") == "yarn":  # it is often switched on by hand, with the stated limit left as it was
        return max(limit, int((rope.get("factor") or 1) * unscaled))
    return limit


def layer_bytes_per_token(model: CausalModel, dtype: torch.dtype) -> int:
    """A layer's activations: each matrix's input and output, and about half as much again for norms and gates."""
    vocabulary_size = len(model.get_input_embeddings().weight)
    experts_per_token = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    widths = sum(
        sum(parameter.shape[-2:]) * (experts_per_token if parameter.ndim == 3 else 1)
        for parameter in model.parameters()
        if parameter.ndim >= 2 and len(parameter) != vocabulary_size
    )
    return int(1.5 * widths * dtype.itemsize) // max(1, len(layers_of(model)))


def footprint(model: CausalModel, dtype: torch.dtype, padded_length: int | None = None) -> Footprint:
    """An estimate for the fast path or, given the length of its sequences, for the plain one."""
    config = model.config.get_text_config()
    vocabulary_size, hidden_size = model.get_input_embeddings().weight.shape
    num_layers, layer_bytes = max(1, len(layers_of(model))), layer_bytes_per_token(model, dtype)
    head_bytes = 16 * hidden_size
    if padded_length:
        head_bytes += 32 * vocabulary_size  # the table of logits, several times over in fp32
        if model.config._attn_implementation == "eager":
            layer_bytes += 12 * getattr(config, "num_attention_heads", 1) * padded_length
    return Footprint(
        num_parameters=sum(parameter.numel() for parameter in model.parameters()),
        bytes_per_token=(num_layers + 1) * layer_bytes + head_bytes,
        bytes_per_recomputed_token=num_layers * hidden_size * dtype.itemsize + 2 * layer_bytes + head_bytes,
    )
