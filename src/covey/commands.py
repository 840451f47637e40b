"""What `covey train` and `covey check` do with a recipe."""

import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from covey import assemble, devices, loop
from covey.buffer import Buffer
from covey.errors import RunError, UserError
from covey.protocols import PolicyLearner
from covey.recipe import Recipe
from covey.rewards.scorer import GIVEN_IN_PYTHON
from covey.run import resume
from covey.run.checkpoints import Checkpoints
from covey.run.console import Console
from covey.run.folder import PROFILES, RunFolder, as_json
from covey.run.interrupts import Interrupts
from covey.run.journal import Journal
from covey.run.profiling import Profiler
from covey.run.storage import Checkpoint
from covey.run.trackers import Trackers
from covey.stats import in_phase, phases_of
from covey.supply import Supply

logger = logging.getLogger(__name__)

_PHASES = {
    "load": "loading the models",
    "resume": "loading the checkpoint",
    "gen": "sampling",
    "ref": "the reference's pass",
    "values": "the critic's pass",
    "old_log_prob": "the pass for old log-probabilities",
    "adv": "computing advantages",
    "update_critic": "the critic's update",
    "update_actor": "the policy's update",
    "update_weights": "handing the weights to the sampler",
    "testing": "validation",
    "save_checkpoint": "saving",
}
_LOADING_ADVICE = "Stop other programs that use the device, use a smaller model, or train an adapter with lora.rank=32."


def train(
    recipe: Recipe,
    reward: Callable[..., Any] | None = None,
    notices: Sequence[str] = (),
    spell: Callable[[str], str] = str,
) -> Path:
    """A recipe that was translated comes with notices, and with a way to `spell` warnings in its user's own terms."""
    if reward is not None:
        recipe = _naming(reward, recipe)
    console = Console(spell)
    for notice in notices:
        console.print(f"Notice: {notice}")
    resume.check_not_verls(recipe)  # before the lock, which is a file
    with console.attached(), RunFolder.claim(recipe) as folder:
        recipe, start = resume.find_start(recipe)
        with assemble.prepare(recipe, reward) as preparation:
            logger.info(f"The run folder is {folder.path}, and the seed is {recipe.seed}.")
            if start:
                resume.describe_start(recipe, start, preparation.plan.num_steps)
            try:
                _run(preparation, start, folder, console)
            except torch.OutOfMemoryError as error:
                raise RunError(_out_of_memory(error, preparation.memory_advice)) from error
    return folder.path


def _out_of_memory(error: torch.OutOfMemoryError, advice: str) -> str:
    phase = next((phase for phase in phases_of(error) if phase in _PHASES), None)
    where, amounts = f" in {_PHASES[phase]}" if phase else "", ". ".join(str(error).split(". ")[:3])
    return f"Memory ran out{where}. {amounts}. {_LOADING_ADVICE if phase in ('load', 'resume') else advice}"


def _run(preparation: assemble.Preparation, start: Checkpoint | None, folder: RunFolder, console: Console) -> None:
    recipe, plan = preparation.recipe, preparation.plan
    with in_phase("load"):
        roles = assemble.build_roles(preparation)
    with ExitStack() as stack:
        interrupts = stack.enter_context(Interrupts(recipe.checkpoint.grace_seconds))
        buffer = Buffer(roles.sampler, roles.scorer, recipe.reward.on_failure == "skip", preparation.needs_baselines)
        supply = Supply(plan, stack.enter_context(closing(buffer)))
        checkpoints = Checkpoints(recipe, folder.shelf, roles.learners, {"data": supply, **roles.stateful}, interrupts)
        if start:
            with in_phase("resume"):
                checkpoints.restore(start)
        # Only now, when nothing is left that could refuse the run, does its folder change.
        with interrupts.held():
            history = folder.begin(recipe, start.path if start else None, checkpoints.step)
        checkpoints.recall(history)
        # Under the run's own name, a look at one of its checkpoints would replace its curves.
        name = f"{recipe.run.name}-validation" if recipe.validation.only else recipe.run.name
        trackers = Trackers(
            recipe.run.model_copy(update={"name": name}), folder.path, as_json(recipe), folder.run_id(), history
        )
        stack.push(lambda kind, *_: trackers.close(succeeded=kind is None))
        steps = plan.steps_after(checkpoints.step)
        on_device = devices.is_accelerator(devices.choose(recipe.system.device))
        profiler = Profiler(folder.path / PROFILES, recipe.run.profile_step, steps, on_device)
        try:
            with console.bar("steps", len(steps)) as on_step:
                journal = Journal(recipe, folder, console, trackers, history, on_step)
                loop.train(plan, roles, supply, journal, checkpoints, profiler)
        except BaseException:
            with interrupts.held():
                buffer.close()
                _keep_work(recipe, roles.policy, folder, checkpoints)
            raise
        with interrupts.held(), in_phase("save_checkpoint"):
            try:
                checkpoints.finish()
            finally:  # the model is a third of the size, and may fit where that did not
                if recipe.run.save_model and not recipe.validation.only:
                    folder.save_model(roles.policy.export, finished=True)
        journal.summarize()


def _keep_work(recipe: Recipe, policy: PolicyLearner[Any], folder: RunFolder, checkpoints: Checkpoints) -> None:
    """Save what a stopped run has learnt. A failure here must not hide what stopped it."""
    if recipe.validation.only or not recipe.saves:
        return
    with _as_warning():
        checkpoints.save_now()
    weights = policy.weights()
    if recipe.run.save_model and weights.version and all(tensor.isfinite().all() for _, tensor in weights.tensors):
        with _as_warning():
            folder.save_model(policy.export, finished=False)
    if steps := folder.shelf.steps():
        again = recipe.run.dir and recipe.checkpoint.resume == "auto"
        command = f"covey train {shlex.quote(str(folder.path / 'recipe.yaml'))}"
        logger.info(f"To go on from step {steps[-1]}, run {'the same command' if again else command}")


@contextmanager
def _as_warning() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        logger.warning(error)


def check(recipe: Recipe) -> None:
    resume.check_not_verls(recipe)
    with Console().attached(), ExitStack() as stack:
        recipe, start = resume.find_start(recipe)
        preparation = stack.enter_context(assemble.prepare(recipe))
        if start:
            resume.describe_start(recipe, start, preparation.plan.num_steps)
        preparation.report()
        logger.info("The recipe is ready to train.")


def _naming(reward: Callable[..., Any], recipe: Recipe) -> Recipe:
    """Record the function in the recipe, so that running that again cannot fall back on the built-in rules."""
    if not callable(reward):
        raise UserError(f"`reward` should be a function, but is {reward!r}. To name a file, set reward.function.")
    name = f"{GIVEN_IN_PYTHON} {getattr(reward, '__qualname__', type(reward).__name__)}"
    return recipe.model_copy(update={"reward": recipe.reward.model_copy(update={"function": name})})
