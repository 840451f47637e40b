"""LoRA adapters in the file that a stock pipeline's `load_lora_weights` reads."""

import json
from pathlib import Path

import diffusers
import huggingface_hub
import peft
import safetensors
import safetensors.torch
from huggingface_hub.errors import EntryNotFoundError

from covey.errors import UserError
from covey.paths import location
from covey.training.lora import PREFIX, Adapter
from covey.training.pretrained import quietly

FILE = "pytorch_lora_weights.safetensors"
_COMPONENT, _CONFIG = "transformer.", "lora_adapter_metadata"
_PEFT_CONFIG = "adapter_config.json"


def write_adapter(adapter: Adapter, folder: Path) -> None:
    """With its config, without which Diffusers would take alpha to equal the rank."""
    config = {_COMPONENT + name: value for name, value in adapter.config.to_dict().items()}
    tensors = {_COMPONENT + name.removeprefix(PREFIX): tensor.cpu() for name, tensor in adapter.tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, folder / FILE, {"format": "pt", _CONFIG: json.dumps(config, default=sorted)})


def read_adapter(name: str, pipeline_class: str | None = None) -> Adapter | None:
    """From a file, a folder or the Hub; None if it is in PEFT's own format.

    Given the stock pipeline's name, it also takes the other trainers' layouts that that converts.
    """
    path = Path(location(name))
    try:
        if path.name == "adapter_model.safetensors":
            raise ValueError("PEFT keeps an adapter's alpha in another file")
        if (file := _find_file(name, path)) is None:
            return None
        with safetensors.safe_open(file, "pt") as stored:
            config = json.loads((stored.metadata() or {}).get(_CONFIG, "{}"))
        tensors = safetensors.torch.load_file(file)
        if pipeline_class:
            with quietly():
                tensors = getattr(diffusers, pipeline_class).lora_state_dict(tensors)
        tensors = {key.removeprefix(_COMPONENT): value for key, value in tensors.items()}
        ranks = {key.partition(".lora_A")[0]: len(value) for key, value in tensors.items() if ".lora_A" in key}
        if not ranks:
            raise ValueError("it has no lora_A tensors")
        # Where a file has no config, Diffusers scales every layer by 1.
        fields = {key.removeprefix(_COMPONENT): value for key, value in config.items()}
        fields = fields or {"target_modules": list(ranks), "rank_pattern": ranks, "alpha_pattern": ranks}
        tensors = {PREFIX + key: value for key, value in tensors.items()}
        return Adapter(peft.LoraConfig.from_peft_type(**{"peft_type": "LORA", **fields}), tensors)
    except Exception as error:  # from the Hub's client, the file's format, or PEFT's config
        raise UserError(
            f"Cannot read the adapter {name}: {' '.join(str(error).split())[:300]}. "
            f"Set lora.adapter to a folder that holds {FILE}, or PEFT's {_PEFT_CONFIG}."
        ) from None


def _find_file(name: str, path: Path) -> Path | None:
    if path.exists():
        return None if (path / _PEFT_CONFIG).exists() else path / FILE if path.is_dir() else path
    try:
        return Path(huggingface_hub.hf_hub_download(name, FILE))
    except EntryNotFoundError:  # the repository may be PEFT's
        return None
