"""`covey train`: the run's folder, roles and restarts, around the loop."""

import itertools
import logging
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey import assemble, devices, loop
from covey.buffer import Buffer
from covey.commands.functions import naming, step_function
from covey.commands.machine import explaining_memory, for_this_machine
from covey.errors import RunError, WorkerError
from covey.protocols import PolicyLearner
from covey.recipe import Recipe
from covey.run import resume
from covey.run.checkpoints import Checkpoints
from covey.run.console import Console
from covey.run.folder import PROFILES, RunFolder, as_json
from covey.run.interrupts import Interrupts
from covey.run.journal import Journal
from covey.run.live_page import live_page
from covey.run.profiling import Profiler
from covey.run.requeue import Bookmark
from covey.run.storage import Checkpoint
from covey.run.trackers import Trackers
from covey.stats import in_phase
from covey.step import Run, StepFunction
from covey.supply import Supply

logger = logging.getLogger(__name__)

_LOADING_ADVICE = "Stop other programs that use the device, use a smaller model, or train an adapter with lora.rank=32."


@dataclass
class _Job:
    """What outlasts a restart of the workers."""

    preparation: assemble.Preparation
    step: StepFunction
    folder: RunFolder
    console: Console
    environment: Mapping[str, str]
    bookmark: Bookmark
    has_begun: bool = False  # from then on, every checkpoint in the folder is this run's


def train(
    recipe: Recipe,
    reward: Callable[..., Any] | None = None,
    notices: Sequence[str] = (),
    spell: Callable[[str], str] = str,
    environment: Mapping[str, str] | None = None,
    step: StepFunction | None = None,
) -> Path:
    """A translated recipe comes with notices, a way to `spell` warnings in its user's terms, and workers' variables."""
    if reward is not None:
        recipe = naming(reward, "reward", "reward.function", recipe)
    if step is not None:
        recipe = naming(step, "step", "train.step_function", recipe)
    step = step_function(recipe, step)
    console = Console(spell)
    for notice in notices:
        console.print(f"Notice: {notice}")
    bookmark = Bookmark.of(recipe)
    recipe = bookmark.follow(recipe)
    resume.check_not_verls(recipe)  # before the lock, which is a file
    with console.attached(), RunFolder.claim(recipe) as folder:
        recipe, start = resume.find_start(for_this_machine(recipe))
        with assemble.prepare(recipe, reward) as preparation:
            logger.info(f"The run folder is {folder.path}, and the seed is {recipe.seed}.")
            if start:
                resume.describe_start(recipe, start, preparation.plan.num_steps)
            with explaining_memory(preparation.memory_advice, _LOADING_ADVICE):
                _run_with_restarts(_Job(preparation, step, folder, console, environment or {}, bookmark), start)
    return folder.path


def _run_with_restarts(job: _Job, start: Checkpoint | None) -> None:
    recipe = job.preparation.recipe
    for count in itertools.count(1):
        try:
            _run(job, start)
            return
        except BaseException as error:
            if count > recipe.cluster.restarts or not isinstance(error, WorkerError):
                if job.has_begun:
                    _say_how_to_go_on(recipe, job.folder)
                raise
            if job.has_begun and (latest := job.folder.shelf.latest()):
                start = Checkpoint.open(latest)
            plan = f"going on from {start.path if start else 'the start'}, with new workers"
            logger.warning(f"{error}\nRestart {count} of {recipe.cluster.restarts}: {plan}.")


def _run(job: _Job, start: Checkpoint | None) -> None:
    preparation, folder, console = job.preparation, job.folder, job.console
    recipe, plan = preparation.recipe, preparation.plan
    with ExitStack() as stack:
        with in_phase("load"), loop.placing_faults("While loading the models"):
            roles = stack.enter_context(assemble.running(preparation, folder.path, job.environment))
        interrupts = stack.enter_context(Interrupts(recipe.checkpoint.grace_seconds))
        buffer = Buffer(roles.sampler, roles.scorer, recipe.reward.on_failure == "skip", preparation.needs_baselines)
        supply = Supply(plan, stack.enter_context(closing(buffer)))
        stateful = {"data": supply, **roles.stateful}
        checkpoints = Checkpoints(recipe, folder.shelf, roles.learners, stateful, interrupts, plan.steps_per_epoch)
        if start:
            with in_phase("resume"), loop.placing_faults(f"While loading step {start.step}"):
                checkpoints.restore(start)
        # Only now, when nothing is left that could refuse the run, does its folder change.
        with interrupts.held():
            history = folder.begin(recipe, start.path if start else None, checkpoints.step)
        job.has_begun = True
        job.bookmark.place(folder.path)
        checkpoints.recall(history)
        stack.enter_context(live_page(folder.path, plan.num_steps))
        # Under the run's own name, a look at one of its checkpoints would replace its curves.
        name = f"{recipe.run.name}-validation" if recipe.validation.only else recipe.run.name
        trackers = Trackers(
            recipe.run.model_copy(update={"name": name}), folder.path, as_json(recipe), folder.run_id(), history
        )
        stack.push(lambda kind, *_: trackers.close(succeeded=kind is None))
        steps = plan.steps_after(checkpoints.step)
        on_device = not recipe.cluster.has_workers and devices.is_accelerator(devices.choose(recipe.system.device))
        profiler = Profiler(folder.path / PROFILES, recipe.run.profile_step, steps, on_device)
        try:
            with console.bar("steps", checkpoints.step + len(steps), checkpoints.step) as on_step:
                journal = Journal(recipe, folder, console, trackers, history, on_step)
                loop.train(Run(plan, roles, supply, journal, checkpoints), job.step, profiler)
        except BaseException as error:
            with interrupts.held():
                buffer.close()
                try:
                    _keep_work(recipe, roles.policy, folder, checkpoints)
                except WorkerError as fault:
                    if not isinstance(error, WorkerError):  # or else it is the same news
                        logger.warning(f"The run's last work could not be saved. {fault}")
            raise
        with interrupts.held(), in_phase("save_checkpoint"), loop.placing_faults(f"After step {checkpoints.step}"):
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
    with _as_warning():
        if recipe.run.save_model and policy.weights().version and policy.is_finite():
            folder.save_model(policy.export, finished=False)


def _say_how_to_go_on(recipe: Recipe, folder: RunFolder) -> None:
    if (steps := folder.shelf.steps()) and not recipe.validation.only:
        again = recipe.run.dir and recipe.checkpoint.resume == "auto"
        command = f"covey train {shlex.quote(str(folder.path / 'recipe.yaml'))}"
        logger.info(f"To go on from step {steps[-1]}, run {'the same command' if again else command}")


@contextmanager
def _as_warning() -> Iterator[None]:
    try:
        yield
    except WorkerError:
        raise  # with the workers gone, nothing more can be saved
    except RunError as error:
        logger.warning(error)
