"""What the adapter can run, as far as that shows without weights and without importing VeOmni."""

import logging

from covey.backends import versions
from covey.errors import UserError
from covey.text.models import CausalModel

logger = logging.getLogger(__name__)

TESTED_VERSIONS = ("0.1.12",)
TESTED_MODELS = ("gemma3_text", "llama", "qwen2", "qwen3", "qwen3_moe")


def check_installed() -> None:
    versions.require("VeOmni", TESTED_VERSIONS, "system.trainer")
    logger.info("VeOmni is the training engine.")


def check_model(skeleton: CausalModel) -> None:
    if skeleton.is_remote_code():
        obstacle = "a model that brings its own code"
    elif (kind := skeleton.config.model_type) not in TESTED_MODELS:
        obstacle = f"a {kind} model. Of language models, it takes {', '.join(TESTED_MODELS)}"
    else:
        return
    raise UserError(f"system.trainer=veomni cannot train {obstacle}. Set system.trainer=covey.")
