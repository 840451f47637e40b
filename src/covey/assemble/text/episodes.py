"""What makes a response: one turn, or an episode of many."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from covey.assemble.text.spec import Spec
from covey.assemble.text.template_checks import ignores_tools
from covey.data.rows import Dataset
from covey.errors import UserError
from covey.functions import describe_error, load_function
from covey.protocols import Sampler
from covey.recipe import Recipe
from covey.recipe.episodes import EpisodeSettings
from covey.text.engine.engine import Engine
from covey.text.episodes.replies import Replies
from covey.text.episodes.sampler import EpisodeFunction, EpisodeSampler
from covey.text.episodes.tool_loop import tool_loop
from covey.text.sampler import TextSampler
from covey.text.samples import TextSample
from covey.text.tokenizer import Tokenizer
from covey.tools.toolbox import Toolbox
from covey.types import Row

logger = logging.getLogger(__name__)

_BUILT_IN_AGENTS = (None, "tool_agent", "single_turn_agent")
_FOR_TOOLS = ("max_calls", "max_reply_characters", "keep_of_reply")
_FOR_THREADS = ("tool_timeout", "concurrency", "shared_loop")


def with_episodes(recipe: Recipe, dataset: Dataset) -> Dataset:
    """Check the user's tools, and show their schemas to the rows that may call them."""
    settings, rows = recipe.episode, [*dataset.train, *dataset.validation]
    if not settings.function and (odd := next((row for row in rows if row.agent not in _BUILT_IN_AGENTS), None)):
        problem = f"{odd.place} has the agent_name {odd.agent!r}, which is not tool_agent or single_turn_agent."
        if settings.enabled:
            raise UserError(f"{problem} Change it, or write that agent as episode.function.")
        logger.warning(f"{problem} It gets a single turn, unless you write that agent as episode.function.")
    toolbox = Toolbox(settings)
    _load_function(settings, toolbox)
    for notice in _notices(settings, toolbox, rows):
        logger.warning(notice)
    if not settings.enabled:
        return dataset
    schemas = {name: tool.schema.as_written() for name, tool in toolbox.tools.items()}

    def equipped(row: Row) -> Row:
        if not settings.applies_to(row.agent):
            return row
        toolbox.interaction_for(row.place, row.extra_info)
        offered = [schemas[name] for name in toolbox.tools_for(row.place, row.extra_info)]
        return replace(row, template_options={**row.template_options, "tools": offered}) if offered else row

    return replace(
        dataset, train=list(map(equipped, dataset.train)), validation=list(map(equipped, dataset.validation))
    )


def check_template(recipe: Recipe, dataset: Dataset, tokenizer: Tokenizer) -> None:
    """Stop if the model would never see its tools, or their replies."""
    settings = recipe.episode
    rows = (row for row in [*dataset.train, *dataset.validation] if settings.applies_to(row.agent))
    if not (settings.tools or settings.tool_config) or not (row := next(rows, None)):
        return
    if ignores_tools(row, tokenizer):
        raise UserError(
            f"The chat template of {recipe.model.tokenizer or recipe.model.path} ignores `tools`, so the model would "
            "never be told of them. Set model.chat_template to one that writes them."
        )
    if not settings.function:
        Replies(tokenizer).check_role(row, "tool")


def sampler_on(engine: Engine, spec: Spec) -> Sampler[TextSample]:
    """The user's files are loaded here, where they run, which may be a worker."""
    settings = spec.recipe.episode
    if not settings.enabled:
        return TextSampler(engine, spec.tokenizer, spec.recipe)
    toolbox = Toolbox(settings)
    return EpisodeSampler(engine, spec.tokenizer, spec.recipe, _load_function(settings, toolbox), toolbox)


def _load_function(settings: EpisodeSettings, toolbox: Toolbox) -> EpisodeFunction:
    if not settings.function:
        return partial(tool_loop, settings=settings, toolbox=toolbox)
    named = f"episode.function names {settings.function}, which"
    try:
        function = load_function(settings.function, "episode")
    except (Exception, SystemExit) as error:
        raise UserError(f"{named} failed to load: {describe_error(error)}") from None
    if not inspect.iscoroutinefunction(function):
        raise UserError(f"{named} is not async. Write it as `async def name(episode: covey.Episode)`.")
    try:
        inspect.signature(function).bind(None, **settings.options)
    except TypeError as error:
        raise UserError(f"{named} cannot be called with an episode and episode.options: {error}.") from None
    return partial(function, **settings.options)


def _notices(settings: EpisodeSettings, toolbox: Toolbox, rows: Sequence[Row]) -> Iterator[str]:
    changed = settings.model_dump(exclude_defaults=True)
    for names, reason in _unused(settings, toolbox, rows):
        if keys := [f"episode.{name}" for name in names if name in changed]:
            yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect, because {reason}."


def _unused(settings: EpisodeSettings, toolbox: Toolbox, rows: Sequence[Row]) -> Iterator[tuple[Sequence[str], str]]:
    everything = [name for name in EpisodeSettings.model_fields if name != "default_agent"]
    if not settings.enabled:
        yield everything, "there are no tools, interactions or episode.function"
        return
    if not (rows := [row for row in rows if settings.applies_to(row.agent)]):
        yield everything, "every row is for single_turn_agent, by its agent_name or by episode.default_agent"
        return
    if settings.function:
        yield ["max_turns", "max_replies", "max_calls", "interaction_config"], "episode.function replaces the tool loop"
    else:
        yield ["options", "max_wait"], "episode.function is not set"
        if not any(row.extra_info.get("interaction_kwargs") for row in rows):
            yield ["interaction_config"], "no row has extra_info.interaction_kwargs"
    if not toolbox.tools:
        yield [*_FOR_TOOLS, *(_FOR_THREADS if settings.function else ())], "there are no tools"
