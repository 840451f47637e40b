"""Groups on their way from sampling to training.

Sampling and scoring are coroutines on one event loop, in a thread of the buffer's own: a group is scored as soon as
it is complete, while the rest are still being generated. The training loop stays plain sequential code, and waits in
`take`. The buffer holds only the draws that it is asked for, so no group is older than the current weights.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic

from covey.errors import RunError
from covey.protocols import Sampler, Scorer
from covey.stats import Metrics, summed
from covey.types import Draw, Failure, Group, Score, T


class Buffer(Generic[T]):
    def __init__(self, sampler: Sampler[T], scorer: Scorer[T], skip_failures: bool, baselines: bool = False) -> None:
        """With `baselines`, each training group also gets the score of a greedy response."""
        self._sampler, self._scorer, self._skip_failures, self._baselines = sampler, scorer, skip_failures, baselines
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="covey-buffer", daemon=True)
        self._thread.start()

    def take(self, draws: Sequence[Draw], on_group: Callable[[], None]) -> tuple[list[Group[T]], Metrics]:
        """The sampled and scored groups, in the order of `draws`, and the time that took."""
        return asyncio.run_coroutine_threadsafe(self._fill(draws, on_group), self._loop).result()

    def close(self) -> None:
        """Cancel whatever is in flight, as after an error or an interrupt."""
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _fill(self, draws: Sequence[Draw], on_group: Callable[[], None]) -> tuple[list[Group[T]], Metrics]:
        started = last_sampled = time.perf_counter()

        async def scored(draw: Draw) -> Group[T]:
            nonlocal last_sampled
            group = await self._sampler.sample(draw)
            last_sampled = time.perf_counter()
            return self._keep_scored(group, await self._scorer.score(group))

        async def produce(draw: Draw) -> Group[T]:
            if self._baselines and not draw.validation:
                group = _with_baseline(*await asyncio.gather(scored(draw), scored(replace(draw, n=1, greedy=True))))
            else:
                group = await scored(draw)
            on_group()
            return group

        groups = await asyncio.gather(*map(produce, draws))
        # Scoring is charged only for the time that generation did not hide.
        return groups, {
            "timing_s/gen": summed(last_sampled - started),
            "timing_s/reward": summed(time.perf_counter() - last_sampled),
        }

    def _keep_scored(self, group: Group[T], results: Sequence[Score | Failure]) -> Group[T]:
        failures = [result for result in results if isinstance(result, Failure)]
        if failures and not self._skip_failures:
            raise RunError(
                f"{failures[0].describe(group.draw.row)} "
                "Fix it, or set reward.on_failure=skip to leave such responses out."
            )
        scores = {member: result for member, result in enumerate(results) if isinstance(result, Score)}
        kept = group.select(list(scores)) if failures else group
        return replace(kept, scores=list(scores.values()), failures=failures)

    async def _cancel_all(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._loop.shutdown_default_executor()


def _with_baseline(group: Group[T], greedy: Group[T]) -> Group[T]:
    if not greedy.scores:  # a failure is no baseline of 0, so the whole group goes
        return replace(group.select([]), failures=[*group.failures, *greedy.failures])
    return replace(group, baseline=greedy.scores[0].value)
