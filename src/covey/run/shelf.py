"""The checkpoints in a run folder: finding, committing and deleting them so that a kill at any moment does no harm.

A checkpoint is written under another name, and renaming it is what commits it. The pointer's next text is on disk
before that, so if the process dies between the two renames, the pointer can still be brought up to date.
"""

import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from covey.errors import UserError
from covey.run.storage import MANIFEST, sync

logger = logging.getLogger(__name__)

LATEST, BEST = "latest_checkpointed_iteration.txt", "best_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Shelf:
    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"global_step_{step}"

    def partial_path(self, step: int) -> Path:
        return self.path(step).with_suffix(".partial")

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"global_step_([0-9]+)", path.name) for path in self.folder.glob("global_step_*"))
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> Path | None:
        """The one that the pointer names, which a user may have set back."""
        steps, pointer = self.steps(), self.folder / LATEST
        if (committed := _read_step(_next(pointer))) in steps:
            return self.path(committed)
        if not pointer.exists():
            return self.path(steps[-1]) if steps else None
        if (step := _read_step(pointer)) not in steps:
            others = f"Write one of {', '.join(map(str, steps))} in it" if steps else "Delete it to start afresh"
            raise UserError(f"{pointer} does not name a checkpoint that is there. {others}.")
        return self.path(step)

    def commit(self, step: int) -> None:
        pointer = self.folder / LATEST
        _next(pointer).write_text(str(step))
        sync(_next(pointer))
        self.partial_path(step).rename(self.path(step))
        _next(pointer).replace(pointer)
        sync(self.folder)

    def pointed_at(self, name: str) -> int:
        return _read_step(self.folder / name)

    def point(self, name: str, step: int) -> None:
        _next(self.folder / name).write_text(str(step))
        _next(self.folder / name).replace(self.folder / name)

    def delete(self, step: int) -> None:
        shutil.rmtree(self.path(step).rename(self.path(step).with_suffix(".deleted")))

    def sweep(self) -> None:
        """Remove what a killed run left half written or half deleted."""
        for path in self.folder.glob("global_step_*.partial"):
            logger.warning(f"Passing over {path}, a save that was never finished, and removing it.")
            shutil.rmtree(path)
        for path in self.folder.glob("global_step_*.deleted"):
            shutil.rmtree(path)
        _next(self.folder / LATEST).unlink(missing_ok=True)


def is_verls(checkpoint: Path) -> bool:
    return not (checkpoint / MANIFEST).exists() and any(
        any(checkpoint.glob(pattern)) for pattern in ("*.pt", "*/*.pt", "*/dist_ckpt", "*/fsdp_config.json")
    )


def _next(pointer: Path) -> Path:
    return pointer.with_suffix(".next")


def _read_step(pointer: Path) -> int:
    """-1 if it names none."""
    try:
        return int(pointer.read_text("utf-8-sig"))
    except (OSError, ValueError):
        return -1
