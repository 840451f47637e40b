"""Signs that a run is wasting its time. Each is told once."""

import logging
from collections.abc import Mapping, Sequence

from covey.run.console import excerpt
from covey.types import Column, Group, T

logger = logging.getLogger(__name__)

STEPS_WITHOUT_SIGNAL = 5


class Alerts:
    def __init__(self, max_sampler_gap: float) -> None:
        self._max_sampler_gap = max_sampler_gap
        self._steps_without_signal = 0
        self._told: set[str] = set()

    def check_groups(self, groups: Sequence[Group[T]]) -> None:
        for group in groups:
            if group.failures:
                self._warn(
                    "failure",
                    f"The reward function failed on a response to {group.draw.row.place}: {group.failures[0].cause}. "
                    "Such responses are left out, and counted in reward/failures.",
                )
        has_signal = any(group.columns[Column.ADVANTAGE].any() for group in groups)
        self._steps_without_signal = 0 if has_signal else self._steps_without_signal + 1
        example = next((group for group in groups if group.samples), None)
        if example and self._steps_without_signal >= STEPS_WITHOUT_SIGNAL:
            record = example.samples[0].record()
            self._warn(
                "signal",
                f"There is no learning signal: for {self._steps_without_signal} steps, the responses in every group "
                "have had the same reward. Check that the reward accepts answers like this one, and that "
                "sampling.max_response_length leaves room for them.\n"
                f"  prompt:   {excerpt(record['input'])}\n"
                f"  response: {excerpt(record['output'])}\n"
                f"  expected: {excerpt(str(example.draw.row.ground_truth))}\n"
                f"  reward:   {example.scores[0].value:g}",
            )

    def check_metrics(self, values: Mapping[str, float]) -> None:
        gap = values.get("training/rollout_probs_diff_mean", 0)
        if gap > self._max_sampler_gap:
            self._warn(
                "gap",
                f"The sampler's and the trainer's probabilities differ by {gap:.3g} on average, which is over "
                f"run.max_sampler_gap ({self._max_sampler_gap:g}), so the updates are biased. "
                "Try system.dtype=float32, or system.path=plain.",
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            logger.warning(message)
