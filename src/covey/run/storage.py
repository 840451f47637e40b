"""One checkpoint on disk. Nothing in it is a pickle, so opening one runs no code.

global_step_<s>/
  checkpoint.json          the format, the step, the recipe, each role's small state, and every file's size
  <role>/<part>/           tensors by name, as safetensors files written by torch.distributed.checkpoint
  <role>/...               whatever else the role writes, such as its model's config
"""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from covey.errors import UserError
from covey.types import State
from covey.version import __version__

FORMAT = 1
MANIFEST = "checkpoint.json"
DESCRIPTION, ADAPTER = "huggingface", "lora_adapter"  # folders within a role's, named as verl's are
FILE_BYTES = 2**27  # a file is put together in memory, under the interpreter's lock, which sampling then waits for

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    recipe: dict[str, Any]
    roles: dict[str, dict[str, Any]]  # each one's `values` and `origin`
    files: dict[str, int]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise UserError(
                    f"{path} has format {manifest['format']}, from covey {manifest['covey']}. "
                    f"This is covey {__version__}, which reads up to format {FORMAT}. Upgrade it."
                )
            kinds = {"step": int, "recipe": dict, "roles": dict, "files": dict}
            return cls(path, *(kind(manifest[name]) for name, kind in kinds.items()))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(path, f"{MANIFEST} cannot be read ({type(error).__name__}: {error})") from None

    def check_files(self, within: str = "") -> None:
        for name, size in self.files.items():
            file = self.path / name
            if name.startswith(within) and not (file.is_file() and file.stat().st_size == size):
                raise _damaged(self.path, f"{name} is {'cut short or changed' if file.exists() else 'missing'}")

    def load_into(self, role: str, state: State) -> None:
        """Fill the role's own tensors, one at a time, so that no second copy is ever held."""
        import torch.distributed.checkpoint as dcp  # it is slow to import, and no first step needs it

        if state.origin != self.roles[role]["origin"]:
            setting = "critic.path" if role == "critic" else "model.path (with lora.adapter, if any)"
            raise UserError(
                f"{self.path} was trained from other weights than those in {setting}. To resume it, set that as it "
                "was. To start a new run, set run.dir to another folder."
            )
        for part, tensors in state.tensors.items():
            reader = dcp.HuggingFaceStorageReader(str(self.path / role / part))
            try:
                dcp.load(dict(tensors), storage_reader=reader, no_dist=True)
            except (dcp.CheckpointException, safetensors.SafetensorError) as error:
                raise _damaged(self.path, f"{role}/{part} does not load ({_cause(error)})") from None

    def read(self, role: str, part: str) -> dict[str, Tensor]:
        """Whole tensors, on the host."""
        self.check_files(f"{role}/{part}/")
        try:
            files = [self.path / name for name in self.files if name.startswith(f"{role}/{part}/")]
            shards = [safetensors.torch.load_file(file) for file in files if file.suffix == ".safetensors"]
        except safetensors.SafetensorError as error:
            raise _damaged(self.path, f"{role}/{part} does not load ({error})") from None
        return {name: tensor for shard in shards for name, tensor in shard.items()}


def write_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    import torch.distributed.checkpoint as dcp

    files, number, used = {}, 1, 0
    for name, tensor in tensors.items():
        if used and used + tensor.nbytes > FILE_BYTES:
            number, used = number + 1, 0
        files[name], used = number, used + tensor.nbytes
    try:
        dcp.save(dict(tensors), storage_writer=dcp.HuggingFaceStorageWriter(str(folder), files), no_dist=True)
    except dcp.CheckpointException as error:  # it is not an `Exception`
        raise _cause(error) from None


def seal(folder: Path, step: int, recipe: Mapping[str, Any], states: Mapping[str, State]) -> None:
    """Write the manifest for what is in the folder, and see all of it onto the disk."""
    manifest = {
        "format": FORMAT,
        "covey": __version__,
        "step": step,
        "recipe": recipe,
        "roles": {role: {"values": state.values, "origin": state.origin} for role, state in states.items()},
        "files": {str(p.relative_to(folder)): p.stat().st_size for p in sorted(folder.rglob("*")) if p.is_file()},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
    for path in (*folder.rglob("*"), folder):
        sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot do it for a folder
            raise
    finally:
        os.close(descriptor)


def _cause(error: BaseException) -> BaseException:
    import torch.distributed.checkpoint as dcp

    return next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error


def _damaged(path: Path, problem: str) -> UserError:
    return UserError(
        f"The checkpoint {path} is damaged: {problem}. Restore it, or use an earlier one: to resume from that, set "
        "checkpoint.resume to its folder."
    )
