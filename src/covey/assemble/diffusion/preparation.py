"""All of a diffusion run that can be had, and checked, without weights or an accelerator."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from covey.assemble.diffusion.spec import Spec, read_model, switches
from covey.data.order import Plan
from covey.data.rows import encode_dataset, read_dataset
from covey.diffusion.pairs import Pairs
from covey.diffusion.prompts import Wording
from covey.diffusion.samples import DiffusionSample
from covey.errors import UserError
from covey.judge.model import Judge
from covey.judge.server import JudgeServer
from covey.recipe import Recipe
from covey.recipe.notices import diffusion_notices
from covey.rewards.images.scorer import ImageScorer, check_rows, may_ask_judge
from covey.run.console import excerpt
from covey.training import memory
from covey.types import Failure, Row

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preparation(Spec):
    plan: Plan
    scorer: ImageScorer[DiffusionSample] | Pairs
    judge: JudgeServer | None

    needs_baselines: ClassVar[bool] = False
    scores_training: ClassVar[bool] = True
    memory_advice: ClassVar[str] = (
        "Lower system.micro_batch_images, or set system.recompute=true. For drawing, lower system.sampler_images. "
        "A judge can run elsewhere, through judge.url."
    )

    def render(self, row: Row) -> str:
        return self.wording.positive(row)

    def report(self) -> None:
        """What `covey check` shows."""
        row, settings = self.plan.train_rows[0], self.recipe.denoising
        logger.info(f"The model is a {self.family.pipeline_class}. The first prompt is from {row.place}:")
        logger.info(f"  {excerpt(self.render(row), 1000)}")
        if self.judge:
            logger.info("The reward was not tried, because that needs the judge's weights.")
        elif isinstance(self.scorer, ImageScorer):
            frames = [settings.frames] * self.family.is_video
            grey = torch.full([*frames, 3, settings.height, settings.width], 128, dtype=torch.uint8)
            result = asyncio.run(self.scorer.score_solution(row, grey))
            if isinstance(result, Failure):
                raise UserError(f"The reward function failed on a grey picture for {row.place}: {result.cause}.")
            logger.info(f"A grey picture would score {result.value:g}.")
        for dtype in memory.possible_dtypes(self.recipe):
            resident = self.resident_bytes(dtype) / memory.GIB
            logger.info(f"Memory in {str(dtype)[6:]}: up to {resident:.1f} GiB for the transformer and its state.")


@contextmanager
def prepare(recipe: Recipe, reward: Callable[..., Any] | None = None) -> Iterator[Preparation]:
    """The quickest checks come first."""
    offline = recipe.diffusion.offline
    files = recipe.data.model_copy(update={"val_files": []}) if offline else recipe.data
    dataset = read_dataset(files, recipe.seed, keep_other_columns=True)
    if not offline:
        check_rows([*dataset.train, *dataset.validation], recipe.reward, recipe.judge, reward is not None)
    family, adapter = read_model(recipe)
    wording = Wording(family, recipe)
    dataset = encode_dataset(dataset, wording.tokenize, recipe.data)
    in_pairs = recipe.model_copy(update={"sampling": recipe.sampling.model_copy(update={"n": 2})})
    plan = Plan(in_pairs if offline else recipe, dataset.train, dataset.validation)

    with ExitStack() as stack:
        stack.enter_context(switches())
        scorer: ImageScorer[DiffusionSample] | Pairs
        judge, address = None, recipe.judge
        if offline:
            scorer = Pairs(family)
            scorer.check(dataset.train)
        else:
            wording.check(dataset.train, "training", recipe.denoising.guidance)
            wording.check(dataset.validation, "validation", recipe.val_denoising.over(recipe.denoising).guidance)
            if (address.model or address.url) and not (reward or may_ask_judge(recipe.reward)):
                logger.warning("The judge's settings have no effect, because no reward asks it.")
            elif recipe.judge.is_served:
                judge = stack.enter_context(closing(JudgeServer(Judge(recipe))))
                address = recipe.judge.model_copy(update={"url": judge.url})
            scorer = stack.enter_context(closing(ImageScorer(recipe.reward, address, _pixels, reward)))
        if not recipe.validation.only:
            logger.info(plan.describe())
        for notice in diffusion_notices(recipe):
            logger.warning(notice)
        yield Preparation(recipe, plan.sizes, family, wording, adapter, plan, scorer, judge)


def _pixels(sample: DiffusionSample) -> Tensor:
    assert sample.pixels is not None
    return sample.pixels
