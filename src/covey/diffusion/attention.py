"""One attention backend for the sampler and the trainer, tried once before it is used."""

import logging
from collections.abc import Callable, Sequence

import diffusers
import torch
from torch import Tensor

from covey.diffusion.source import Transformer
from covey.errors import UserError
from covey.ranks import ALONE, Ranks
from covey.training.pretrained import quietly

logger = logging.getLogger(__name__)

NATIVE = "native"
MOST_RELATIVE_ERROR = 0.1  # far above bf16's rounding through a whole model, and far below a wrong kernel's

Trial = Callable[[], tuple[Tensor, ...]]  # gives a pass's values and gradients


def choose_attention(transformer: Transformer, wish: str | Sequence[str], trial: Trial, ranks: Ranks = ALONE) -> str:
    """Set the first of these backends under which, on every rank, `trial` agrees with torch's own."""
    problems: dict[str, str] = {}
    for name in [wish] if isinstance(wish, str) else wish:
        _set_backend(transformer, NATIVE)  # Diffusers' default can be changed by the environment
        if name != NATIVE and (found := list(filter(None, ranks.gather(_try_backend(transformer, name, trial))))):
            problems[name] = found[0]
            continue
        if problems:
            logger.warning(f"{_explained(problems)} {name} attention is used.")
        return name
    _set_backend(transformer, NATIVE)
    others = [backend.value for backend in diffusers.AttentionBackendName if backend.value not in {NATIVE, *problems}]
    raise UserError(
        f"{_explained(problems)} Set it to {NATIVE}, which is torch's own, or to [{', '.join(problems)}, {NATIVE}] to "
        f"fall back on that. Diffusers' others, of which most need a package or a device, are {', '.join(others)}."
    )


def _explained(problems: dict[str, str]) -> str:
    return " ".join(f"system.attention has {name}, which does not work here: {why}." for name, why in problems.items())


def _try_backend(transformer: Transformer, name: str, trial: Trial) -> str | None:
    """What is wrong with it, if anything."""
    expected = trial()
    try:
        if not all(hasattr(processor, "_attention_backend") for processor in transformer.attn_processors.values()):
            return "this model's attention layers take no backend"
        _set_backend(transformer, name)
        pairs = zip(trial(), expected, strict=True)
        agrees = all((found - wanted).norm() <= MOST_RELATIVE_ERROR * wanted.norm() for found, wanted in pairs)
        return None if agrees else "its results differ from torch's own"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each kernel's package fails in its own way
        return " ".join(str(error).split())[:200].removesuffix(".") or type(error).__name__


def _set_backend(transformer: Transformer, name: str) -> None:
    with quietly(diffusers):  # it calls the feature experimental each time
        transformer.set_attention_backend(name)
