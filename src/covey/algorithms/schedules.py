"""The learning rate through a run."""

import math
from collections.abc import Callable

from covey.recipe.training import OptimizerSettings


def schedule(settings: OptimizerSettings, num_steps: int, steps_waited: int = 0) -> Callable[[int], float]:
    """Each step's rate. Steps count from 1, and the first `steps_waited` make no update."""
    return lambda step: learning_rate(settings, step - 1 - steps_waited, num_steps)


def learning_rate(settings: OptimizerSettings, steps_done: int, num_steps: int) -> float:
    """For the step after `steps_done`. With a warm-up, the first step's is 0."""
    warmup = settings.warmup_steps or math.floor(settings.warmup_ratio * num_steps)
    if steps_done < warmup:
        return settings.lr * steps_done / warmup
    if settings.schedule == "constant":
        return settings.lr
    floor, progress = settings.min_lr_ratio, (steps_done - warmup) / max(1, num_steps - warmup)
    wave = math.cos(2 * math.pi * settings.cycles * progress)
    return settings.lr * max(floor, (1 + floor) / 2 + (1 - floor) / 2 * wave)
