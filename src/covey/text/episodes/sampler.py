"""The sampler role for many turns: a draw -> an episode for each member -> a group.

Episodes are tasks on the engine's event loop. Each waits for the engine or a tool's thread, never for another.
"""

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np
import torch

from covey.errors import RunError, UserError
from covey.functions import describe_error
from covey.recipe import Recipe
from covey.stats import Metrics, Stat, merge, spread, summed
from covey.text.engine.engine import Engine
from covey.text.engine.requests import Request
from covey.text.episodes.episode import Episode, Record
from covey.text.episodes.replies import Replies
from covey.text.episodes.stream import Stream
from covey.text.media import positions_of
from covey.text.sampler import TextSampler, as_group
from covey.text.samples import Prompt, TextSample
from covey.text.tokenizer import Tokenizer
from covey.tools.toolbox import Toolbox
from covey.types import Draw, Group, Row

EpisodeFunction = Callable[[Episode], Awaitable[object]]


class EpisodeSampler(TextSampler):
    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, recipe: Recipe, function: EpisodeFunction, toolbox: Toolbox
    ) -> None:
        super().__init__(engine, tokenizer, recipe)
        self._function, self._toolbox, self._replies = function, toolbox, Replies(tokenizer)

    async def sample(self, draw: Draw) -> Group[TextSample]:
        if not self._recipe.episode.applies_to(draw.row.agent):
            return await super().sample(draw)
        prompt, request = await self._prepare(draw)
        tasks = [asyncio.create_task(self._play(draw.row, prompt, replace(request, keys=[k]))) for k in request.keys]
        try:
            samples, streams = zip(*await asyncio.gather(*tasks), strict=True)
        except Exception:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            raise
        return as_group(draw, list(samples), [s.versions for s in streams], [s.logprobs for s in streams])

    async def _play(self, row: Row, prompt: Prompt, request: Request) -> tuple[TextSample, Stream]:
        settings, stream = self._recipe.episode, Stream(self.engine, request, self._tokenizer.placeholders)
        clock = asyncio.timeout(None)
        # The tool loop waits only for what has a limit of its own.
        record = Record(stream, clock, settings.max_wait if settings.function else None)
        episode = Episode(row, record, self._tokenizer, self._replies, self._toolbox)
        blame = f"The episode function failed in a response to {row.place}"
        try:
            async with clock:
                record.start_clock()
                await self._function(episode)
        except (UserError, RunError):
            raise
        except (Exception, SystemExit) as error:
            if record.fault is error:
                raise
            overdue = f"it went on for {settings.max_wait:g} s, which is episode.max_wait, without a turn or a call"
            raise UserError(f"{blame}: {overdue if clock.expired() else describe_error(error)}.") from None
        finally:
            stream.close()
        if record.fault:
            raise record.fault
        if not record.num_turns:
            raise UserError(f"{blame}: it returned with nothing sampled. It must `await episode.generate()`.")
        try:
            pickle.dumps(episode.info)
        except Exception as error:
            raise UserError(f"{blame}: its info cannot be sent to the reward: {error}. Keep to plain data.") from None
        return self._as_sample(prompt, record, episode), stream

    def _as_sample(self, prompt: Prompt, record: Record, episode: Episode) -> TextSample:
        stream, num_turns = record.stream, 1 + record.num_turns + record.num_replies
        return TextSample(
            prompt,
            response_ids=torch.from_numpy(np.array(stream.ids, np.int64)),
            response_mask=torch.from_numpy(np.array(stream.mask, np.bool_)),
            positions=positions_of(prompt.media, len(prompt.ids) + len(stream.ids)),
            text=self._tokenizer.decode_response(stream.ids),
            ending=stream.ending,
            num_turns=num_turns,
            reward_info={"num_turns": num_turns, **episode.info},
            episode_metrics=_metrics(record, bool(self._toolbox.tools)),
        )


def _metrics(record: Record, has_tools: bool) -> Metrics:
    mask, outcomes = record.stream.mask, record.outcomes
    metrics = {
        "episode/sampled_ratio": Stat(sum(mask), len(mask)),
        "episode/dropped_reply_ratio": Stat(record.lacked_room),
    }
    if not has_tools:
        return metrics
    metrics |= {
        "tools/used_ratio": Stat(bool(outcomes)),
        "tools/malformed": summed(record.num_malformed),
        **{f"tools/{f}": summed(sum(o.fault == f for o in outcomes)) for f in ("errors", "timeouts", "unknown")},
        **spread("tools/calls", [len(outcomes)]),
        **spread("tools/seconds", [outcome.seconds for outcome in outcomes if outcome.fault != "unknown"]),
    }
    if outcomes:
        metrics["tools/failed_ratio"] = Stat(sum(bool(outcome.fault) for outcome in outcomes), len(outcomes))
    own = [{f"tools/{o.name}/{name}": Stat(value) for name, value in o.reply.metrics.items()} for o in outcomes]
    return merge([metrics, *own])
