"""Loading a judge or a reward model, in this process or on each worker of its pool.

On a device that trains, it waits on the host and visits. CUDA graphs freeze the weights' addresses, and cannot be
recorded beside another thread's work, so only a judge with a device of its own has them.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from covey import devices
from covey.errors import UserError
from covey.judge.batcher import Batcher
from covey.judge.classifier import Classifier, ignores_padding
from covey.judge.footprints import FILL_TOKENS, cache_tokens, classifier_bytes, judge_bytes
from covey.judge.model import Judge
from covey.judge.protocol import Chat, RequestError
from covey.judge.rater import Rater
from covey.judge.scorer import ClassifierScorer
from covey.judge.server import JudgeServer
from covey.protocols import Scorer
from covey.ranks import Place
from covey.recipe import Recipe
from covey.text import fused, models, parity
from covey.text.attention import use_our_attention
from covey.text.engine.engine import Generator
from covey.text.engine.paged import Capacity, PagedGenerator
from covey.text.engine.plain import PlainGenerator
from covey.text.models import CausalModel
from covey.text.parity import PlainPath
from covey.training import memory
from covey.training.offload import park_on_host, visiting

if TYPE_CHECKING:
    from covey.cluster.worker import Host
    from covey.cluster.workers import Workers

logger = logging.getLogger(__name__)

_until_exit = ExitStack()


def load_judge(recipe: Recipe, judge: Judge, place: Place, encoder_bytes: int = 0) -> Batcher:
    """Once everything that stays on the device is there. `encoder_bytes` are of a text encoder that visits it too."""
    device, dtype = place.device, memory.choose_dtype(recipe, place.device)
    who, needed = "The judge needs", judge_bytes(recipe, judge, dtype)
    if encoder_bytes:
        who, needed = "The judge and the text encoder need", needed + encoder_bytes
    elif recipe.reward_model.path and not recipe.is_diffusion and place.pool != "judge":
        who, needed = "The judge and the reward model need", needed + classifier_bytes(Classifier(recipe), dtype)
    fixes = "Use a smaller judge.model or judge.max_length, serve it elsewhere and set judge.url"
    _check_room(needed, place, who, fixes)
    plain = _choose_path(recipe, judge, device)
    if devices.is_accelerator(device):
        devices.reclaim_memory(device)
    model = judge.load(dtype, device)
    _settle(model, "judge", place)
    with visiting(model, device):
        generator = _generator(recipe, judge, model, plain, place)
        devices.Mark(device).wait()  # it will run in another queue
    if (judge.defaults.repetition_penalty or 1) != 1:
        logger.warning(f"The judge's own repetition_penalty, {judge.defaults.repetition_penalty}, is not applied.")
    batcher = Batcher(judge, generator, recipe.judge.batch_size, device)
    if devices.runs_triton(device):
        _warm_up(batcher)
    return batcher


def load_classifier(recipe: Recipe, classifier: Classifier, place: Place) -> Rater:
    """Once everything that stays on the device is there."""
    device, dtype = place.device, memory.choose_dtype(recipe, place.device)
    fixes = "Use a smaller reward_model.path"
    _check_room(classifier_bytes(classifier, dtype), place, "The reward model needs", fixes)
    model = classifier.load(dtype)
    _settle(model, "reward model", place)
    with visiting(model, device):
        if not (pads := ignores_padding(classifier, model)):
            logger.warning("Padding changes this reward model's scores, so it batches only equal lengths, more slowly.")
    return Rater(classifier, model, device, pads)


@contextmanager
def judged_on(
    workers: "Workers",
    recipe: Recipe,
    scorer: Scorer[Any],
    server: JudgeServer | None,
    classifier: ClassifierScorer | None = None,
) -> Iterator[Scorer[Any]]:
    """The scorer, while these workers answer for the server and the classifier. Their other models are built."""
    from covey.cluster.judge import CheckedScorer, RemoteJudge, RemoteRater

    pool = recipe.cluster.pool_of("judge")
    with ExitStack() as stack:
        if classifier:
            classifier.attach(RemoteRater(workers, pool, partial(_classifier_on, recipe)))
            stack.callback(classifier.close)
        if server:
            server.attach(judge := RemoteJudge(workers, pool, recipe.judge.batch_size, partial(_judge_on, recipe)))
            stack.callback(server.detach)
            scorer = CheckedScorer(scorer, judge)
        yield scorer


def _judge_on(recipe: Recipe, host: "Host") -> Batcher:
    # Another worker's pictures may come while this one is encoding its prompts.
    sampler = host.held.get("sampler") if recipe.is_diffusion else None
    return load_judge(recipe, Judge(recipe), host.place, sampler.encoder_bytes if sampler else 0)


def _classifier_on(recipe: Recipe, host: "Host") -> Rater:
    return load_classifier(recipe, Classifier(recipe), host.place)


def _check_room(needed: int, place: Place, who: str, fixes: str) -> None:
    if devices.is_accelerator(place.device) and needed > (free := devices.free_memory(place.device)):
        has_own = place.pool == "judge"
        raise UserError(
            f"{who} {needed / memory.GIB:.1f} GiB, but only {free / memory.GIB:.1f} GiB is free "
            f"{'on its own device' if has_own else 'beside the policy'}. {fixes}, or give it "
            f"{'a larger device' if has_own else 'devices of its own with cluster.pools.judge'}."
        )


def _settle(model: nn.Module, what: str, place: Place) -> None:
    if place.pool == "judge":
        _until_exit.enter_context(devices.attention_for_changing_shapes())
        model.to(place.device)
    else:
        park_on_host([model], what, place.device, min(place.pool_per_node, place.sharing_host))


def _choose_path(recipe: Recipe, judge: Judge, device: torch.device) -> PlainPath | None:
    """None for the fast path, or else how to take the plain one."""
    model, probes = judge.for_parity(device)
    if parity.takes_fast_path(model, "judge", recipe.system, judge.vocabulary, judge.max_length, probes):
        return None
    try:
        return parity.plain_path(model, judge.vocabulary.size, judge.max_length, probes)
    except UserError as error:
        raise UserError(
            f"covey cannot serve {judge.path} (judge.model). Serve it yourself, and set judge.url.\n  {error}"
        ) from None


def _generator(recipe: Recipe, judge: Judge, model: CausalModel, plain: PlainPath | None, place: Place) -> Generator:
    settings, batch_size = recipe.system, recipe.judge.batch_size
    if plain:
        model = models.with_attention(model, plain.attention)
        return PlainGenerator(model, judge.vocabulary.size, batch_size, plain.batching)
    capacity = Capacity(judge.max_length, batch_size, cache_tokens(recipe, judge))
    records = place.pool == "judge" and settings.graphs and devices.uses(devices.Feature.GRAPHS, place.device)
    if devices.is_accelerator(place.device):
        # Without graphs, a step costs the host as much as the device, so few are spent on replies that have ended.
        capacity = replace(capacity, max_fill_tokens=FILL_TOKENS, burst=8 if records else 4, runs_ahead=records)
        if place.pool == "judge":
            capacity = replace(capacity, cache_tokens=recipe.judge.cache_tokens, memory_share=0.8)
    model = use_our_attention(model)
    generator = PagedGenerator(model, judge.vocabulary, capacity, settings.compile and fused.fits(model))
    if records and (obstacle := generator.runner.try_graphs()):
        logger.warning(f"The judge decodes without graphs, because {obstacle}.")
    return generator


def _warm_up(batcher: Batcher) -> None:
    """Its kernels compile now, and not on a reward's clock."""
    outcome = batcher.submit(Chat([], [], 1.0, 0.9, None, max_tokens=2, prompt_ids=[0, 1, 2])).result()
    batcher.release()
    if isinstance(outcome, RequestError):
        batcher.close()
        raise UserError(f"{outcome} To serve it yourself, set judge.url.")
