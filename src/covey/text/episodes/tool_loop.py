"""The episode function that serves when the user has none: verl's loop of tools and interactions."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from functools import partial

from covey.recipe.episodes import EpisodeSettings
from covey.text.episodes.episode import Episode, Turn
from covey.tools.threads import call_either
from covey.tools.toolbox import Toolbox


async def tool_loop(episode: Episode, settings: EpisodeSettings, toolbox: Toolbox) -> None:
    # Before anything else is awaited, so that the group's members ask together, and their prompt is filled once.
    first, place = await episode.generate(), episode.row.place
    if not (found := toolbox.interaction_for(place, episode.row.extra_info)):
        await _carry_on(episode, first, settings, bool(toolbox.tools))
        return
    (interaction, options), handle = found, uuid.uuid4().hex
    interact = partial(toolbox.interact, interaction=interaction, place=place)

    async def respond() -> tuple[bool, str, float | None]:
        stops, text, score, _ = await call_either(interaction.generate_response, handle, episode.messages, **options)
        return bool(stops), str(text or ""), None if score is None else float(score)

    async def answer_as_user() -> bool:
        stops, text, score = await interact(respond)
        if score is not None:
            episode.info["turn_scores"].append(score)
        return episode.reply(text) and not stops

    await interact(partial(call_either, interaction.start_interaction, handle, **options))
    await _carry_on(episode, first, settings, bool(toolbox.tools), answer_as_user)
    await interact(partial(call_either, interaction.finalize_interaction, handle))


async def _carry_on(
    episode: Episode,
    turn: Turn,
    settings: EpisodeSettings,
    has_tools: bool,
    answer_as_user: Callable[[], Awaitable[bool]] | None = None,
) -> None:
    """`answer_as_user` returns whether to go on."""
    num_replies = 0
    while episode.room and num_replies + 1 != settings.max_turns and num_replies != settings.max_replies:
        if turn.calls and has_tools:
            texts = await asyncio.gather(*(episode.call(*call) for call in turn.calls[: settings.max_calls]))
            goes_on = episode.reply(*({"role": "tool", "content": text} for text in texts))
        else:
            goes_on = answer_as_user is not None and await answer_as_user()
        if not goes_on:
            return
        turn, num_replies = await episode.generate(), num_replies + 1
