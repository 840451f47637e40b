"""One checkpoint on disk. Nothing in it is a pickle, so opening one runs no code.

global_step_<s>/
  checkpoint.json          the format, the step, the recipe, each role's small state, and every file's size
  <role>/<part>/           tensors by name, as safetensors files written by torch.distributed.checkpoint
    shard-<i>-of-<n>/      in their place, the same from each rank: a tensor is its pieces' rows, in this order
  <role>/...               whatever else the role writes, such as its model's config
"""

import json
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from covey import pulse
from covey.errors import UserError
from covey.paths import obey_umask
from covey.types import ShardRows, State
from covey.version import __version__

FORMAT = 2  # it added shards. A checkpoint with none still says 1, so that older releases read it
MANIFEST = "checkpoint.json"
DESCRIPTION, ADAPTER = "huggingface", "lora_adapter"  # folders within a role's, named as verl's are
SHARD = "shard-"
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
        """Fill the role's own tensors, a piece at a time, however many ranks wrote them and however many read."""
        if state.origin != self.roles[role]["origin"]:
            setting = "critic.path" if role == "critic" else "model.path (with lora.adapter, if any)"
            raise UserError(
                f"{self.path} was trained from other weights than those in {setting}. To resume it, set that as it "
                "was. To start a new run, set run.dir to another folder."
            )
        for part, tensors in state.tensors.items():
            self._fill(role, part, tensors, state.rows)

    def read(self, role: str, part: str) -> dict[str, Tensor]:
        """Whole tensors, on the host."""
        pieces = defaultdict[str, list[Tensor]](list)
        for name, piece in self._pieces(role, part):
            pieces[name].append(piece)
        return {name: torch.cat(its) if len(its) > 1 else its[0] for name, its in pieces.items()}

    @torch.no_grad()
    def _fill(self, role: str, part: str, tensors: Mapping[str, Tensor], sharded: Mapping[str, ShardRows]) -> None:
        targets = {name: torch.atleast_1d(tensor) for name, tensor in tensors.items()}
        wanted = {name: sharded.get(name, ShardRows(0, len(target), len(target))) for name, target in targets.items()}
        seen = Counter[str]()
        for name, piece in self._pieces(role, part):
            piece, first = torch.atleast_1d(piece), seen[name]
            if name in targets and piece.shape[1:] == targets[name].shape[1:]:
                rows, seen[name] = wanted[name], first + len(piece)
                if (start := max(first, rows.start)) < (stop := min(seen[name], rows.stop)):
                    targets[name][start - rows.start : stop - rows.start].copy_(piece[start - first : stop - first])
        if wrong := [name for name, rows in wanted.items() if seen[name] != rows.total]:
            raise _damaged(self.path, f"{role}/{part} does not load ({wrong[0]} is missing, or has another shape)")

    def _pieces(self, role: str, part: str) -> Iterator[tuple[str, Tensor]]:
        """The files are mapped, so only the rows that are used get read."""
        self.check_files(within := f"{role}/{part}/")
        for name in sorted(name for name in self.files if name.startswith(within) and name.endswith(".safetensors")):
            try:
                yield from safetensors.torch.load_file(self.path / name).items()
            except safetensors.SafetensorError as error:
                raise _damaged(self.path, f"{name} does not load ({error})") from None
            pulse.beat()


def write_state(folder: Path, state: State, shard: int = 0, num_shards: int = 1) -> None:
    """Each shard's rank calls it. The first also writes the tensors that are not sharded."""
    own_folder = f"{SHARD}{shard + 1:05}-of-{num_shards:05}" if num_shards > 1 else ""
    for part, tensors in state.tensors.items():
        if own := {name: t for name, t in tensors.items() if (len(t) if name in state.rows else shard == 0)}:
            write_tensors(folder / part / own_folder, own)
        pulse.beat()


def write_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    import torch.distributed.checkpoint as dcp  # it is slow to import, and no first step needs it

    files, number, used = {}, 1, 0
    for name, tensor in tensors.items():
        if used and used + tensor.nbytes > FILE_BYTES:
            number, used = number + 1, 0
        files[name], used = number, used + tensor.nbytes
    try:
        dcp.save(dict(tensors), storage_writer=dcp.HuggingFaceStorageWriter(str(folder), files), no_dist=True)
    except dcp.CheckpointException as error:  # it is not an `Exception`
        raise next(iter(error.failures.values()))[0] from None


def seal(folder: Path, step: int, recipe: Mapping[str, Any], states: Mapping[str, State]) -> None:
    """Write the manifest for what is in the folder, and see all of it onto the disk."""
    manifest = {
        "format": FORMAT if any(folder.glob(f"*/*/{SHARD}*")) else 1,
        "covey": __version__,
        "step": step,
        "recipe": recipe,
        "roles": {role: {"values": state.values, "origin": state.origin} for role, state in states.items()},
        "files": {str(p.relative_to(folder)): p.stat().st_size for p in sorted(folder.rglob("*")) if p.is_file()},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
    obey_umask(folder)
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


def _damaged(path: Path, problem: str) -> UserError:
    return UserError(
        f"The checkpoint {path} is damaged: {problem}. Restore it, or use an earlier one: to resume from that, set "
        "checkpoint.resume to its folder."
    )
