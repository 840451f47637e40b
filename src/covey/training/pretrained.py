"""Reading a pretrained model's files, through Transformers or Diffusers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from covey.errors import UserError
from covey.paths import location


@contextmanager
def loading(what: str, setting: str, path: str, library: Any = transformers) -> Iterator[None]:
    """Whatever goes wrong in reading someone's model files is told as a fault of those files."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            switch = "set model.trust_remote_code=true" if "." in setting else "add --trust-remote-code"
            fix = f"It comes with its own code; if you trust that, {switch}."
        elif library is transformers and Path(location(path), "model_index.json").exists():
            fix = "It is a diffusion pipeline. To train it, set diffusion.method, for example to flow_grpo."
        elif any(Path(location(path), "model", name).exists() for name in ("config.json", "model_index.json")):
            fix = f"Did you mean {Path(path, 'model')}?"
        elif Path(location(path)).is_dir():
            release = f"{library.__name__.capitalize()} {library.__version__}"
            fix = f"Check that the folder is complete, and that {release} supports it."
        else:
            fix = (
                "There is no such folder, so it was looked for on the Hugging Face Hub. Check the name and your access."
            )
        raise UserError(f"Cannot load the {what} from {path} ({setting}). {fix}\n  {reason}") from error


def refuse_gaps(report: Mapping[str, Any], what: str, path: str, setting: str) -> None:
    """Left to themselves, the libraries fill a gap in the weights with random ones. `report` is their loading info."""
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"The {what} in {path} has no weights for {missing[0]} ({len(missing)} tensors in all). "
            f"Download it again, or set {setting} to a whole model."
        )


@contextmanager
def quietly(library: Any = transformers) -> Iterator[None]:
    """No progress bars, and no table of missing weights: callers check those themselves."""
    was_enabled, verbosity = library.logging.is_progress_bar_enabled(), library.logging.get_verbosity()
    library.logging.disable_progress_bar()
    library.logging.set_verbosity_error()
    try:
        yield
    finally:
        library.logging.set_verbosity(verbosity)
        if was_enabled:
            library.logging.enable_progress_bar()
