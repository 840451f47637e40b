"""VeOmni's own class for a language model, with its kernels."""

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import fields
from typing import Any

import torch
from veomni.arguments import OpsImplementationConfig
from veomni.models import build_foundation_model

from covey import devices
from covey.backends.veomni.state import join
from covey.errors import UserError
from covey.kernels.checks import briefly
from covey.recipe.model import LoraSettings
from covey.recipe.system import Kernel
from covey.text.models import CausalModel
from covey.training import lora
from covey.training.pretrained import quietly
from covey.training.team import Team


def rebuilt(
    stock: CausalModel, adapter: LoraSettings, kernels: Mapping[Kernel, str], team: Team, device: torch.device
) -> CausalModel:
    """The same model, on the same parameters. The `kernels` that are not named are torch's own."""
    join(team, device)
    try:
        _try_one_layer(stock, kernels, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each kernel's package fails in its own way
        named = ", ".join(f"{name}={value}" for name, value in kernels.items()) or "torch's own kernels"
        instead = "Set those in system.trainer_kernels to eager, or set" if kernels else "Set"
        raise UserError(
            f"VeOmni's {stock.config.model_type} model does not run here with {named}: "
            f"{briefly(error).removesuffix('.')}. {instead} system.trainer=covey."
        ) from None
    model = _build(stock, kernels, "meta")
    if hasattr(stock, "peft_config"):
        lora.attach(model, adapter)
    model.load_state_dict(stock.state_dict(keep_vars=True), assign=True)
    return model


def _try_one_layer(stock: CausalModel, kernels: Mapping[Kernel, str], device: torch.device) -> None:
    # Transformers prints complaints about VeOmni's docstrings when a model's module is first imported.
    with redirect_stdout(io.StringIO()), devices.current(device), torch.enable_grad():
        model = _build(stock, kernels, device.type, num_hidden_layers=1)
        model(input_ids=torch.arange(16, device=device)[None], use_cache=False).logits.sum().backward()
        devices.synchronize(device)


def _build(stock: CausalModel, kernels: Mapping[Kernel, str], device_type: str, **changes: Any) -> CausalModel:
    config = type(stock.config).from_dict(stock.config.to_dict())  # without Transformers' choice of kernel for experts
    config.update({"architectures": [type(stock).__name__], **changes})
    plain = {field.name: "eager" for field in fields(OpsImplementationConfig)} | {"qat_implementation": "none"}
    named = {f"{name}_implementation": value for name, value in kernels.items()}
    ops = OpsImplementationConfig(**plain | named | {"attn_implementation": stock.config._attn_implementation})
    dtype = str(stock.dtype).removeprefix("torch.")
    with quietly():  # VeOmni calls Transformers in ways that are deprecated
        return build_foundation_model(config, torch_dtype=dtype, init_device=device_type, ops_implementation=ops).eval()
