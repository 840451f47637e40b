"""A language model's or a critic's checkpoint, ours or verl's -> the files that Transformers or PEFT loads."""

import json
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
import transformers
from torch import Tensor

from covey.errors import UserError
from covey.export.verl_shards import read_shards
from covey.run.storage import ADAPTER, DESCRIPTION, Checkpoint
from covey.text import models
from covey.text.values import HEAD, head_name
from covey.training import lora
from covey.training.pretrained import loading, quietly
from covey.training.weights import fingerprint

# What to do with LoRA: write the adapter alone, merge it into its base, or write the base with the adapter inside it.
AdapterForm = Literal["alone", "merged", "beside"]


@dataclass(frozen=True)
class _Stored:
    """What one role's folder holds."""

    description: Path  # its config and tokenizer
    weights: dict[str, Tensor]  # empty if only an adapter was saved
    adapter: tuple[dict[str, Any], dict[str, Tensor]] | None = None  # the config and the tensors, as in PEFT's files
    base: str | None = None  # where the run's model came from
    origin: str | None = None  # that model's fingerprint


def export_text(
    checkpoint: Checkpoint | None,
    role: Path,
    folder: Path,
    form: AdapterForm,
    dtype: str | None,
    trust_remote_code: bool,
) -> bool:
    """Returns whether it wrote an adapter alone."""
    stored = _read_ours(checkpoint, role) if checkpoint else _read_verls(role)
    if stored.adapter is None or form != "alone":
        model = _build(stored, trust_remote_code)
        if stored.adapter and form == "merged":
            model = lora.merge(model.float(), *stored.adapter)
        models.save_model(model.to(getattr(torch, dtype)) if dtype else model, folder)
    if stored.adapter and form == "alone":
        config, tensors = stored.adapter
        _write_adapter(config, {n: t.to(getattr(torch, dtype)) if dtype else t for n, t in tensors.items()}, folder)
    elif stored.adapter and form == "beside":
        _write_adapter(*stored.adapter, folder / ADAPTER)
    _copy_the_rest(stored.description, folder)
    return bool(stored.adapter) and form == "alone"


def _read_ours(checkpoint: Checkpoint, role: Path) -> _Stored:
    for part in (DESCRIPTION, ADAPTER):
        checkpoint.check_files(f"{role.name}/{part}/")
    base, origin = checkpoint.recipe["model"]["path"], checkpoint.roles[role.name]["origin"].partition("+")[0]
    if role.name == "actor" and (checkpoint.recipe["lora"]["rank"] or checkpoint.recipe["lora"]["adapter"]):
        config = _read_json(role / ADAPTER / "adapter_config.json")
        return _Stored(role / DESCRIPTION, {}, (config, checkpoint.read(role.name, ADAPTER)), base, origin)
    return _Stored(role / DESCRIPTION, checkpoint.read(role.name, "model"))


def _read_verls(role: Path) -> _Stored:
    weights, adapter = {}, {}
    for name, tensor in read_shards(role).items():
        if ".lora_" in name:
            adapter[name.replace(".default", "")] = tensor
        else:
            weights[name.removeprefix(lora.PREFIX).replace(".base_layer.", ".")] = tensor
    description = role / DESCRIPTION if (role / DESCRIPTION).is_dir() else role  # the oldest keep it beside the shards
    stored = _Stored(description, weights)
    if not adapter:
        return stored
    if (path := role / ADAPTER / "adapter_config.json").exists():
        config = _read_json(path)
    elif (path := role / "lora_train_meta.json").exists():
        targets = sorted({name.removeprefix(lora.PREFIX).partition(".lora_")[0] for name in adapter})
        config = {"peft_type": "LORA", "target_modules": targets, **_read_json(path)}
    else:
        raise UserError(
            f'{role} holds an adapter, but does not record its alpha. Write {path}, such as {{"r": 32, "lora_alpha": '
            "16}, with the values that it was trained with."
        )
    return replace(stored, adapter=(config, adapter), base=config.get("base_model_name_or_path"))


def _build(stored: _Stored, trust_remote_code: bool) -> Any:
    """Through the library's own loader, which knows each model's tied weights and older names."""
    if not stored.weights:
        if not stored.base:
            raise UserError("This checkpoint holds an adapter and not its base model. Export the adapter alone.")
        source = models.Source("model", stored.base, {}, trust_remote_code)
        config = models.load_config(replace(source, path=str(stored.description)))
        model, missing = models.from_files(_auto_class(config), source, torch.float32, config=config)
        if stored.origin and fingerprint(model.parameters()) != stored.origin:
            raise UserError(
                f"{stored.base} no longer holds the weights that this adapter was trained on. Put them back, or export "
                "the adapter alone."
            )
    else:
        model, missing = _from_tensors(stored, trust_remote_code)
    if missing:
        raise UserError(f"The checkpoint has no weights for {missing[0]} ({len(missing)} tensors in all).")
    return model


def _from_tensors(stored: _Stored, trust_remote_code: bool) -> tuple[Any, list[str]]:
    weights, is_critic = stored.weights, bool({f"{HEAD}.weight", "classifier.weight"} & stored.weights.keys())
    dtype = max((t.dtype for t in weights.values() if t.is_floating_point()), key=lambda dtype: dtype.itemsize)
    with loading("model", "the checkpoint's config", str(stored.description)), quietly():
        config = transformers.AutoConfig.from_pretrained(stored.description, trust_remote_code=trust_remote_code)
        kind = transformers.AutoModelForTokenClassification if is_critic else _auto_class(config)
        if is_critic:
            if type(config) not in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
                raise UserError(
                    f"Transformers has no token classifier for {config.model_type} to write this critic as."
                )
            config.num_labels = 1
        with torch.device("meta"):
            skeleton = kind.from_config(config, trust_remote_code=trust_remote_code)
        if is_critic:
            weights = {re.sub(rf"^{HEAD}\.", f"{head_name(skeleton)}.", name): t for name, t in weights.items()}
        model_class = type(skeleton)
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True
        )
    if unexpected := sorted(report["unexpected_keys"]):
        raise UserError(f"{model_class.__name__} has no place for {unexpected[0]}, which the checkpoint holds.")
    return model, sorted(report["missing_keys"])


def _auto_class(config: Any) -> Any:
    """A model that was loaded without its towers has saved only its decoder's config."""
    return (
        transformers.AutoModelForImageTextToText if models.is_multimodal(config) else transformers.AutoModelForCausalLM
    )


def _write_adapter(config: dict[str, Any], tensors: dict[str, Tensor], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _copy_the_rest(description: Path, folder: Path) -> None:
    """The tokenizer, its template and the end tokens, as files: loading them could run the model's own code."""
    not_wanted = r"config\.json|fsdp_config\.json|.*\.(safetensors|bin|pt)(\.index\.json)?"
    for path in description.iterdir():
        if path.is_file() and not re.fullmatch(not_wanted, path.name):
            shutil.copyfile(path, folder / path.name)
        elif path.name == "additional_chat_templates":
            shutil.copytree(path, folder / path.name)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None
