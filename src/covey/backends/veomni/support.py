"""What the adapter can run, as far as that shows without weights and without importing VeOmni."""

import logging
from typing import TYPE_CHECKING

from covey.backends import versions
from covey.errors import UserError

if TYPE_CHECKING:  # a translation must not import torch
    from covey.text.models import CausalModel

logger = logging.getLogger(__name__)

OLDEST_VERSION = "0.1.12"  # that has `set_parallel_state`
TESTED_VERSIONS = ("0.1.12",)
TESTED_MODELS = ("gemma3_text", "llama", "qwen2", "qwen3", "qwen3_moe")


def missing() -> str | None:
    return versions.missing("VeOmni", OLDEST_VERSION)


def check_installed() -> None:
    versions.require("VeOmni", TESTED_VERSIONS, "system.trainer", OLDEST_VERSION)
    logger.info("VeOmni is the training engine.")


def check_model(skeleton: "CausalModel") -> None:
    if skeleton.is_remote_code():
        obstacle = "a model that brings its own code"
    elif (kind := skeleton.config.model_type) not in TESTED_MODELS:
        obstacle = f"a {kind} model. Of language models, it takes {', '.join(TESTED_MODELS)}"
    else:
        return
    raise UserError(f"system.trainer=veomni cannot train {obstacle}. Set system.trainer=covey.")
