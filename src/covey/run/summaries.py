"""Groups -> metrics, under verl's names."""

import resource
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import repeat

import numpy as np

from covey.algorithms.masked import picked
from covey.report.diagnoses import STALENESS
from covey.stats import Metrics, Reduction, Stat, merge, prefixed, spread, summed
from covey.types import Column, Group, Score, T, stack

BOOTSTRAP_ROUNDS = 1000
HOST_PEAK = "perf/max_host_memory_gb"


def training_metrics(groups: Sequence[Group[T]]) -> Metrics:
    scores = [score for group in groups for score in group.scores]
    rewards = [reward for group in groups for reward in _after_penalty(group)]
    num_tied = sum(len(group.scores) > 1 and len({score.value for score in group.scores}) == 1 for group in groups)
    metrics = {
        **spread("critic/score", [score.value for score in scores]),
        **spread("critic/rewards", rewards),
        "reward/tied_groups": Stat(num_tied, len(groups)),
        "reward/failures": summed(sum(len(group.failures) for group in groups)),
        "response/aborted_ratio": Stat(sum(g.num_aborted for g in groups), sum(g.draw.n for g in groups)),
    }
    for name, values in _numeric_details(scores).items():
        metrics[f"reward/{name}/mean"] = Stat(sum(values), len(values))
    parts = [metrics, _token_metrics(groups), _source_metrics(groups), *(group.metrics for group in groups)]
    samples = [sample for group in groups for sample in group.samples]
    return merge([*parts, samples[0].metrics(samples) if samples else {}])


def lag_metrics(of_newest: Sequence[int], of_oldest: Sequence[int]) -> Metrics:
    """From the lag of each response's newest token, and of its oldest."""
    return spread(STALENESS, of_newest) | spread(f"{STALENESS}_worst", of_oldest)


def rates(values: Mapping[str, float], num_devices: int) -> dict[str, float]:
    """Of a training step: each device's speed in tokens or, for diffusion, in images."""
    seconds, num_images = values["timing_s/step"], values.get("perf/total_num_images", 0)
    phases = {name.removeprefix("timing_s/"): value for name, value in values.items() if name.startswith("timing_s/")}
    phases.pop("testing", None)  # which is of other images
    per_image = {f"timing_per_image_ms/{name}": 1000 * phases[name] / num_images for name in phases if num_images}
    done = num_images or values.get("perf/total_num_tokens", 0)
    return {"perf/time_per_step": seconds, "perf/throughput": done / seconds / num_devices, **per_image}


def host_peak() -> float:
    """The most of the host's memory that this process has held, in GiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def _after_penalty(group: Group[T]) -> list[float]:
    penalties = group.columns[Column.PENALTY].sum(1).tolist() if Column.PENALTY in group.columns else repeat(0)
    return [score.value - penalty for score, penalty in zip(group.scores, penalties, strict=False)]


def _source_metrics(groups: Sequence[Group[T]]) -> Metrics:
    by_source: dict[str, list[Group[T]]] = defaultdict(list)
    for group in groups:
        by_source[group.draw.row.data_source].append(group)
    metrics: Metrics = {}
    for source, its_groups in by_source.items() if len(by_source) > 1 else ():
        its = {"share": Stat(len(its_groups), len(groups))}
        if scores := [score.value for group in its_groups for score in group.scores]:
            its["score/mean"] = Stat(sum(scores), len(scores))
        samples = [sample for group in its_groups for sample in group.samples]
        if samples and (length := samples[0].metrics(samples).get("response_length/mean")):
            its["response_length/mean"] = length
        metrics |= prefixed(f"source/{source}/", its)
    return metrics


def _token_metrics(groups: Sequence[Group[T]]) -> Metrics:
    mask, metrics = stack(groups, Column.MASK), {}
    columns = {"advantages": Column.ADVANTAGE, "returns": Column.RETURN, "values": Column.VALUE}
    found = {name: picked(stack(groups, c), mask).double() for name, c in columns.items() if c in groups[0].columns}
    count = int(mask.count_nonzero())
    for name, values in found.items() if count else ():
        metrics[f"critic/{name}/mean"] = Stat(values.sum().item(), len(values))
        metrics[f"critic/{name}/max"] = Stat(values.max().item(), len(values), Reduction.MAX)
        metrics[f"critic/{name}/min"] = Stat(values.min().item(), len(values), Reduction.MIN)
    if "values" in found and count > 1:
        unexplained = (found["returns"] - found["values"]).var() / (found["returns"].var() + 1e-5)
        metrics["critic/vf_explained_var"] = Stat(1 - unexplained.item())
    return metrics


def validation_metrics(groups: Sequence[Group[T]]) -> Metrics:
    """`<section>/<data source>/<variable>/<statistic>`: taken over each prompt's responses, then averaged."""
    parts = [{"val-aux/failures": summed(sum(len(group.failures) + group.num_aborted for group in groups))}]
    with_accuracy = {g.draw.row.data_source for g in groups if "acc" in _numeric_details(g.scores)}
    for group in filter(lambda group: group.scores, groups):
        source, n = group.draw.row.data_source, group.draw.n
        variables = {**_numeric_details(group.scores), "reward": [score.value for score in group.scores]}
        predictions = [score.details["pred"] for score in group.scores if "pred" in score.details]
        core = "acc" if source in with_accuracy else "reward"
        for variable, values in variables.items():
            for name, value in prompt_statistics(values, predictions, n):
                is_core = variable == core and name.partition("/")[0] in (f"mean@{n}", f"best@{n}", f"maj@{n}")
                parts.append({f"{'val-core' if is_core else 'val-aux'}/{source}/{variable}/{name}": Stat(value)})
    return merge(parts)


def prompt_statistics(values: Sequence[float], predictions: Sequence[object], n: int) -> Iterator[tuple[str, float]]:
    """For one prompt that was asked `n` times. There are fewer values if some responses could not be scored."""
    array = np.array(values)
    yield f"mean@{n}", float(array.mean())
    if n == 1:
        return
    yield f"std@{n}", float(array.std())
    for k in [*(2**power for power in range(1, (n - 1).bit_length())), n]:
        picks = _bootstrap_picks(len(array), k)
        outcomes = {"best": array[picks].max(1), "worst": array[picks].min(1)}
        if len(predictions) == len(array):
            outcomes["maj"] = array[_majority_picks(tuple(map(predictions.index, predictions)), k)]
        for name, outcome in outcomes.items():
            yield f"{name}@{k}/mean", float(outcome.mean())
            yield f"{name}@{k}/std", float(outcome.std())


@cache
def _bootstrap_picks(size: int, k: int) -> np.ndarray:
    return np.random.RandomState(42).choice(size, (BOOTSTRAP_ROUNDS, k))  # verl's stream, so that figures compare


def _majority_picks(votes: Sequence[int], k: int) -> np.ndarray:
    """In each round, the first response drawn among those with the commonest vote."""
    picks = _bootstrap_picks(len(votes), k)
    drawn = np.array(votes)[picks]
    support = (drawn[:, :, None] == drawn[:, None, :]).sum(2)
    return picks[np.arange(len(picks)), support.argmax(1)]


def _numeric_details(scores: Sequence[Score]) -> dict[str, list[float]]:
    details = defaultdict(list)
    for score in scores:
        for name, value in score.details.items():
            if isinstance(value, float) and name != "pred":
                details[name].append(value)
    return details
