"""LoRA, through PEFT's layers inside the stock model.

The adapter is never merged while training: in bf16, merging a small delta distorts it, and unmerging does not undo
that. The sampler runs the same layers on the same storage.
"""

import copy
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from covey import extras
from covey.errors import UserError
from covey.paths import location
from covey.recipe.model import LoraSettings
from covey.training.weights import load_into, trained_parameters

logger = logging.getLogger(__name__)

PREFIX = "base_model.model."  # of every name in an adapter's file


class Adapter(NamedTuple):
    config: Any  # PEFT's
    tensors: Mapping[str, Tensor]  # named as in PEFT's files


def attach(model: nn.Module, settings: LoraSettings, stored: Adapter | None = None) -> None:
    """Change the model in place, and freeze the rest of it. It may be a skeleton.

    `stored` is `settings.adapter`, where that has been read from another format than PEFT's.
    """
    extras.require("peft", "lora", "LoRA")
    import peft

    config = _stored_config(settings.adapter, stored) if settings.adapter else _new_config(settings, model)
    frozen = tuple(f"{part}." for part in _frozen_parts(model))
    try:
        peft.inject_adapter_in_model(config, model).eval()
    except (ValueError, re.error) as error:
        source = "lora.adapter" if settings.adapter else "lora.targets and lora.exclude"
        raise UserError(f"Cannot attach the adapter: {str(error)[:400]} Check {source}.") from None
    if name := next((name for name in trained_parameters(model) if name.startswith(frozen)), None):
        raise UserError(
            f"{settings.adapter} adapts {name}, in a tower that this run does not train: it is frozen, or the data has "
            "nothing for it. Merge the adapter into its base with PEFT, and set model.path to the result."
        )


def add_adapter(model: Any, settings: LoraSettings, seed: int, stored: Adapter | None = None) -> dict[str, Tensor]:
    """Attach a new or a stored adapter. Returns its weights in fp32, by name."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        attach(model, settings, stored)
    masters = {name: parameter.detach().float() for name, parameter in trained_parameters(model).items()}
    if settings.adapter:
        tensors = stored.tensors if stored else _read_weights(settings.adapter)
        _fill(_by_stored_name(model, masters), tensors, settings.adapter)
        load_into(trained_parameters(model), masters.items())
    elif isinstance(settings.targets, list) and (idle := [t for t in settings.targets if not _is_adapted(t, masters)]):
        logger.warning(f"lora.targets has {', '.join(idle)}, but no such layer of this model was adapted.")
    if not model.peft_config["default"].target_parameters:
        if _has_experts(model) and settings.targets == "all-linear" and not settings.adapter:
            logger.warning("The adapter leaves out this model's experts, whose fused weights are not linear layers.")
    elif model.dtype != torch.float32:
        logger.warning(
            "PEFT adapts fused experts by adding to their weights, and in bf16 that rounds small changes away. "
            "Leave the experts out of lora.targets and lora.target_parameters, or set system.dtype=float32."
        )
    return masters


def merge(model: Any, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> nn.Module:
    """The model with a stored adapter added to its weights."""
    extras.require("peft", "lora", "Merging an adapter")
    import peft

    adapted = peft.get_peft_model(model, peft.LoraConfig.from_peft_type(**{**config, "inference_mode": False}))
    if _is_language_model(model):
        _untie(model)
    places = {name: parameter.detach() for name, parameter in trained_parameters(model).items()}
    _fill(_by_stored_name(model, places), tensors, "in this checkpoint")
    return adapted.merge_and_unload()


def save(model: Any, masters: Mapping[str, Tensor], base: str, folder: Path) -> None:
    config, tensors = adapter_of(model, masters)
    config.base_model_name_or_path = base
    config.save_pretrained(folder)
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def adapter_of(model: Any, masters: Mapping[str, Tensor]) -> Adapter:
    return Adapter(model.peft_config["default"], _by_stored_name(model, masters))


def _is_adapted(target: str, masters: Mapping[str, Tensor]) -> bool:
    return any(f".{target}." in f".{name}" for name in masters)


def _is_language_model(model: nn.Module) -> bool:
    return hasattr(model, "get_output_embeddings")


def _untie(model: Any) -> None:
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head.weight is embeddings.weight and any(hasattr(module, "base_layer") for module in (head, embeddings)):
        # Each has its own adapter, or none, so they can no longer be one matrix.
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _new_config(settings: LoraSettings, model: Any) -> Any:
    import peft

    alpha = int(settings.alpha) if settings.alpha.is_integer() else settings.alpha
    targets = {"target_modules": settings.targets, "exclude_modules": _excluded(settings.exclude, _frozen_parts(model))}
    if settings.targets == "all-linear" and _has_experts(model):  # or PEFT would take their fused weights too
        head, modules = model.get_output_embeddings(), model.named_modules()
        targets["target_modules"] = [name for name, m in modules if isinstance(m, nn.Linear) and m is not head]
    return peft.LoraConfig(
        task_type="CAUSAL_LM" if _is_language_model(model) else None,
        r=settings.rank,
        lora_alpha=alpha,
        init_lora_weights="gaussian" if settings.init == "gaussian" else True,
        target_parameters=settings.target_parameters or None,
        **targets,
    )


def _frozen_parts(model: nn.Module, prefix: str = "") -> list[str]:
    """The largest that were frozen while the rest was not, such as a vision tower."""
    if not trained_parameters(model):
        return [prefix.removesuffix(".")] if prefix and next(model.parameters(), None) is not None else []
    return [part for name, child in model.named_children() for part in _frozen_parts(child, f"{prefix}{name}.")]


def _excluded(given: str | list[str] | None, parts: list[str]) -> str | list[str] | None:
    """PEFT matches an expression with a module's whole name, and a list with its ending."""
    if not parts:
        return given
    patterns = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(ending)}" for ending in given or ()]
    return "|".join([*patterns, *(rf"{re.escape(part)}(\..*)?" for part in parts)])


def _stored_config(path: str, stored: Adapter | None) -> Any:
    import peft

    try:
        config = copy.deepcopy(stored.config) if stored else peft.PeftConfig.from_pretrained(location(path))
    except Exception as error:  # from the Hub's client, JSON, or any of PEFT's config classes
        raise UserError(
            f"Cannot read the adapter {path}: {str(error)[:300]}. "
            "Set lora.adapter to a folder that holds adapter_config.json."
        ) from None
    if not isinstance(config, peft.LoraConfig) or config.init_lora_weights not in (True, False, "gaussian"):
        raise UserError(
            f"{path} is not a plain LoRA adapter, or is one that changes its base, as PiSSA does. "
            "Convert it with PEFT, and set lora.adapter to the result."
        )
    config.inference_mode = False
    return config


def _by_stored_name(model: nn.Module, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    import peft

    tensors = peft.get_peft_model_state_dict(model, dict(masters), save_embedding_layers=False)
    return {PREFIX + name: tensor for name, tensor in tensors.items()}


def _read_weights(path: str) -> dict[str, Tensor]:
    import peft

    try:
        return peft.load_peft_weights(location(path), device="cpu")
    except Exception as error:  # from the Hub's client, or either file format
        raise UserError(f"Cannot read the weights of the adapter {path}: {str(error)[:300]}.") from None


def _fill(into: Mapping[str, Tensor], stored: Mapping[str, Tensor], path: str) -> None:
    """PEFT's own loader passes over tensors that have no place, and so can attach an adapter to nothing."""
    # PEFT stores an adapted embedding's own weights too. The model's are used.
    stored = {name: tensor for name, tensor in stored.items() if ".base_layer." not in name or ".lora_" in name}
    for name in sorted(stored.keys() | into.keys()):
        if name not in stored or name not in into or stored[name].shape != into[name].shape:
            problem = "has no tensor" if name not in stored else "has no place in this model for its tensor"
            raise UserError(f"The adapter {path} {problem} {name}. Set model.path to the model that it was made for.")
        into[name].copy_(stored[name])


def _has_experts(model: nn.Module) -> bool:
    return any(parameter.ndim == 3 and "experts" in name for name, parameter in model.named_parameters())
