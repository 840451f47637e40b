"""A checkpoint, ours or verl's -> a folder that plain Transformers, PEFT or Diffusers loads."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors
import torch

from covey import extras
from covey.errors import UserError
from covey.export.text import AdapterForm, export_text
from covey.export.verl_shards import has_shards
from covey.paths import obey_umask
from covey.run.shelf import Shelf
from covey.run.storage import ADAPTER, DESCRIPTION, MANIFEST, Checkpoint


def export(
    source: Path, out: Path, form: AdapterForm = "alone", dtype: str | None = None, trust_remote_code: bool = False
) -> str:
    """`source` is a run folder, a checkpoint, or a role's folder in one. Returns a line that says what was done."""
    role = _find_role(source)
    with _new_folder(out, may_join=out.resolve() == (role / DESCRIPTION).resolve()) as folder:
        checkpoint = Checkpoint.open(role.parent) if (role.parent / MANIFEST).exists() else None
        if checkpoint and checkpoint.recipe.get("diffusion", {}).get("method"):
            extras.require_diffusion()
            from covey.diffusion.saving import export_checkpoint

            rounded_to = getattr(torch, dtype) if dtype else None
            is_adapter = export_checkpoint(checkpoint, folder, form != "alone", rounded_to)
        else:
            is_adapter = export_text(checkpoint, role, folder, form, dtype, trust_remote_code)
    return f"Wrote {'the adapter of ' if is_adapter else ''}{role} to {out}."


def _find_role(source: Path) -> Path:
    if not source.is_dir():
        raise UserError(f"There is no folder {source}. Give a run folder, or a global_step_<s> folder in one.")
    source = Shelf(source).latest() or source
    for role in (source / "actor", source.resolve()):
        if role.is_dir() and ((role.parent / MANIFEST).exists() or has_shards(role)):
            return role
    if any(source.glob("model/*.json")) or any(source.glob("model/*.safetensors")):
        raise UserError(f"{source} has no checkpoints, but its model is ready to load as it is, at {source / 'model'}.")
    raise UserError(f"{source} holds no checkpoint. Give a run folder, or a global_step_<s> folder in one.")


@contextmanager
def _new_folder(out: Path, may_join: bool) -> Iterator[Path]:
    """It gets its name only when it is whole. Or it joins a checkpoint's own description, whose files all stay."""
    if may_join and (any(out.glob("*.safetensors")) or (out / ADAPTER).exists()):
        raise UserError(f"{out} holds the weights already.")
    if not may_join and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists, and is not an empty folder. Choose another.")
    partial = out.resolve().with_name(f".{out.resolve().name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        obey_umask(partial)
        if not may_join:
            partial.rename(out.resolve())
            return
        for path in list(partial.iterdir()):
            if not (out / path.name).exists():
                path.rename(out / path.name)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
