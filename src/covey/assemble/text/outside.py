"""The generator of an outside engine."""

import logging
from typing import Any

import torch

from covey import devices
from covey.assemble.text.spec import Spec
from covey.backends.vllm.starting import started
from covey.recipe.system import SystemSettings
from covey.text.engine.engine import Generator
from covey.text.models import CausalModel
from covey.training.memory import GIB
from covey.training.weights import twin

logger = logging.getLogger(__name__)


def vllm_generator(spec: Spec, policy: CausalModel) -> Generator:
    """vLLM is asleep by the time that this returns, and runs until the spec is cleaned up."""
    recipe, model = spec.recipe, twin(policy)
    logger.info("Starting vLLM, which does the sampling.")
    options = _defaults(recipe.system, model.device) | recipe.system.engine_options
    vllm = spec.cleanup.enter_context(
        started(model, spec.tokenizer.size, spec.sizes.longest_sequence, recipe.cluster.tensor_parallel, options)
    )
    from covey.backends.vllm.generator import VllmGenerator  # `started` must be the first to import vLLM

    return VllmGenerator(model, vllm)


def _defaults(settings: SystemSettings, device: torch.device) -> dict[str, Any]:
    if not devices.is_accelerator(device):
        return {"enforce_eager": True, "kv_cache_memory_bytes": GIB, "max_num_seqs": settings.max_sequences or 64}
    return {
        "enforce_eager": not (settings.compile and settings.graphs),
        "gpu_memory_utilization": 0.5,  # the trainer's weights and state stay on the device
        "max_num_seqs": settings.max_sequences,
    }
