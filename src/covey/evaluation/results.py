"""Scored groups -> each data source's results, as lines or as JSON."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from covey.evaluation.statistics import Estimate, estimate, pass_at_k, range_of
from covey.run.console import excerpt
from covey.types import Draw, Group, Score

Problem = Sequence[Sequence[Score]]  # of each row that asks it


@dataclass(frozen=True)
class Results:
    """Of one data source."""

    num_problems: int
    num_responses: int
    num_cut_off: int
    num_unscored: int  # these are in none of the other figures
    metrics: Mapping[str, Estimate]

    def as_json(self) -> dict[str, Any]:
        counts = {name.removeprefix("num_"): count for name, count in vars(self).items() if name.startswith("num_")}
        return counts | {"metrics": {name: found._asdict() for name, found in self.metrics.items()}}

    def lines(self) -> Iterator[str]:
        counts = {"problems": self.num_problems, "responses": self.num_responses}
        mishaps = {"cut off": self.num_cut_off, "unscored and left out": self.num_unscored}
        yield ", ".join(f"{name} {count:,}" for name, count in (counts | mishaps).items() if count or name in counts)
        # A reward that returns one number gives it as `acc` too.
        shown = {excerpt(n, 40): m for n, m in self.metrics.items() if n != "acc" or m != self.metrics["score"]}
        width = max(map(len, shown), default=0)
        for name, (mean, interval) in shown.items():
            yield f"{name:{width}}  {mean:6.3f}  " + (
                "[{:.3f}, {:.3f}]".format(*interval) if interval else "no interval"
            )


def results_by_source(groups: Sequence[Group[Any]], pass_score: float | None = None) -> dict[str, Results]:
    """A response passes with `pass_score` or more. Without one, if its `acc`, or else its score, is 1 or more."""
    by_source = defaultdict[str, list[Group[Any]]](list)
    for group in groups:
        by_source[group.draw.row.data_source].append(group)
    return {source: _results(its_groups, pass_score) for source, its_groups in by_source.items()}


def _results(groups: Sequence[Group[Any]], pass_score: float | None) -> Results:
    problems = defaultdict[Hashable, list[Sequence[Score]]](list)
    for group in filter(lambda group: group.scores, groups):
        problems[_identity(group.draw)].append(group.scores)
    samples = [sample for group in groups for sample in group.samples]
    cut_off = samples[0].metrics(samples).get("response_length/clip_ratio") if samples else None
    return Results(
        num_problems=len(problems),
        num_responses=len(samples),
        num_cut_off=round(cut_off.value * len(samples)) if cut_off else 0,
        num_unscored=sum(len(group.failures) + group.num_aborted for group in groups),
        metrics=dict(_metrics(list(problems.values()), groups[0].draw.n, pass_score)),
    )


def _identity(draw: Draw) -> Hashable:
    """Some benchmarks repeat each problem 32 times. With no answer, or with media, equal text proves nothing."""
    row = draw.row
    return draw.index if row.media or row.ground_truth is None else repr((row.messages, row.ground_truth))


def _metrics(problems: Sequence[Problem], n: int, pass_score: float | None) -> Iterator[tuple[str, Estimate]]:
    scores = [score for rows in problems for row in rows for score in row]
    for name in dict.fromkeys(name for score in scores for name in _outputs(score)):
        by_problem = _by_problem(problems, partial(_mean, name))
        yield name, estimate(by_problem, range_of(_values(name, scores), len(by_problem)))
    for k in [*(2**power for power in range((n - 1).bit_length())), n]:
        if by_problem := _by_problem(problems, partial(_pass_rate, k, pass_score)):
            yield f"pass@{k}", estimate(by_problem, (0.0, 1.0))


def _by_problem(problems: Sequence[Problem], of_row: Callable[[Sequence[Score]], float | None]) -> list[list[float]]:
    """Rows with no value are left out, and so are problems with no such rows."""
    values = ([value for value in map(of_row, rows) if value is not None] for rows in problems)
    return list(filter(None, values))


def _outputs(score: Score) -> dict[str, float]:
    details = {name: value for name, value in score.details.items() if isinstance(value, float)}
    return {"score": score.value} | {name: details[name] for name in details if name not in ("score", "pred")}


def _values(name: str, scores: Sequence[Score]) -> list[float]:
    return [outputs[name] for outputs in map(_outputs, scores) if name in outputs]


def _mean(name: str, scores: Sequence[Score]) -> float | None:
    return fmean(values) if (values := _values(name, scores)) else None


def _pass_rate(k: int, pass_score: float | None, scores: Sequence[Score]) -> float | None:
    if pass_score is None:
        num_passed = sum(_outputs(score).get("acc", score.value) >= 1 for score in scores)
    else:
        num_passed = sum(score.value >= pass_score for score in scores)
    return pass_at_k(len(scores), num_passed, k) if len(scores) >= k else None
