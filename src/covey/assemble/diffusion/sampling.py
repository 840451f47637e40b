"""A diffusion model's sampler, with no trainer beside it."""

import logging
from contextlib import ExitStack

from covey import devices
from covey.assemble.diffusion.loading import add_adapter, every_sigma
from covey.assemble.diffusion.roles import Drawing, encoder_of, models_of
from covey.assemble.diffusion.spec import Spec, switches
from covey.assemble.diffusion.trials import attention_trial, make_example
from covey.assemble.trained import trained_weights
from covey.diffusion.attention import choose_attention
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.sampler import DiffusionSampler
from covey.diffusion.samples import DiffusionSample
from covey.protocols import Models
from covey.ranks import Place
from covey.run.storage import Checkpoint
from covey.training import memory
from covey.training.offload import park_on_host
from covey.training.weights import fingerprint, trained_parameters

logger = logging.getLogger(__name__)

_until_exit = ExitStack()


def build_sampler(spec: Spec, place: Place, checkpoint: Checkpoint | None) -> DiffusionSampler:
    """It holds the checkpoint's weights, or else those that a run starts from. Every rank of the pool calls it."""
    recipe, device = spec.recipe, place.device
    dtype = memory.choose_dtype(recipe, device)
    pipeline = spec.family.load(dtype)
    transformer = pipeline.transformer.to(device)
    origin = fingerprint(transformer.parameters())
    if recipe.lora.enabled:
        add_adapter(spec, transformer, origin)
    spec.family.specialize(transformer, every_sigma(spec))
    weights = trained_weights(checkpoint, origin, trained_parameters(transformer)) if checkpoint else None

    encoder = encoder_of(spec, pipeline, device)
    park_on_host(encoder.models, "text encoder", device, min(place.pool_per_node, place.sharing_host))
    example, denoiser = make_example(spec, encoder).to(device, dtype), Denoiser(spec.family, transformer, dtype)
    attention = choose_attention(
        transformer, recipe.system.attention, lambda: attention_trial(denoiser, example), place.ranks
    )
    logger.info(f"Sampling on {devices.describe(device)}, in {str(dtype)[6:]}, with {attention} attention.")
    drawing = Drawing(denoiser, None, pipeline.vae.to(device), encoder)
    sampler = models_of(spec, place, example, None, None, drawing).sampler
    assert isinstance(sampler, DiffusionSampler)
    if weights:
        sampler.load(weights)
    return sampler


def build_on_worker(spec: Spec, place: Place, checkpoint: Checkpoint | None) -> Models[DiffusionSample]:
    _until_exit.enter_context(switches())
    return Models(build_sampler(spec, place, checkpoint))
