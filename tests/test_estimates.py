"""The statistics of `covey eval`, against independent calculations and simulated benchmarks."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from covey.evaluation.results import results_by_source
from covey.evaluation.statistics import estimate, pass_at_k, range_of
from covey.types import Draw, Failure, Group, Row, Score

Z = 1.959963984540054
ROUNDS = 1500  # a coverage of 95% is then measured to within 0.6%


class Blank:
    @classmethod
    def metrics(cls, samples):
        return {}


def groups_of(table, source="a", questions=None):
    """A row of the table holds the scores of one group."""
    groups = []
    for index, values in enumerate(table):
        row = Row("", [{"role": "user", "content": str(questions[index] if questions else index)}], source, "1", {})
        scores = [value if isinstance(value, Score) else Score(float(value)) for value in values]
        groups.append(Group(Draw(index, row, len(values), validation=True), [Blank()] * len(values), {}, scores))
    return groups


def metrics_of(groups, **options):
    return results_by_source(groups, **options)["a"].metrics


def test_pass_at_k_is_the_share_of_all_choices_that_hold_a_pass():
    for n in range(1, 9):
        for passed, k in itertools.product(range(n + 1), range(1, n + 1)):
            choices = list(itertools.combinations([True] * passed + [False] * (n - passed), k))
            assert pass_at_k(n, passed, k) == pytest.approx(sum(map(any, choices)) / len(choices), abs=1e-15)
    assert pass_at_k(4096, 1, 2048) == 0.5  # the binomials here are far beyond a float


@pytest.mark.parametrize("chance", [0.02, 0.3, 0.9])
def test_pass_at_k_has_no_bias(chance):
    n = 12
    for k in range(1, n + 1):
        expected = sum(math.comb(n, c) * chance**c * (1 - chance) ** (n - c) * pass_at_k(n, c, k) for c in range(n + 1))
        assert expected == pytest.approx(1 - (1 - chance) ** k, abs=1e-12)


@pytest.mark.parametrize(("right", "total"), [(0, 20), (1, 29), (15, 148), (81, 263), (5, 5)])
def test_one_response_a_problem_gives_agresti_and_coulls_interval(right, total):
    adjusted = (right + Z**2 / 2) / (total + Z**2)
    margin = Z * math.sqrt(adjusted * (1 - adjusted) / (total + Z**2))
    found = metrics_of(groups_of([[1]] * right + [[0]] * (total - right)))
    assert found["score"] == found["pass@1"]
    assert found["score"].mean == pytest.approx(right / total)
    assert found["score"].interval == pytest.approx((max(0, adjusted - margin), min(1, adjusted + margin)))


def test_with_many_problems_the_interval_is_a_bootstrap_of_problems():
    random = np.random.default_rng(0)
    table = random.normal(random.normal(0, 2, (3000, 1)), 1, (3000, 4))
    means = table.mean(1)
    resampled = [random.choice(means, len(means)).mean() for _ in range(4000)]
    found = metrics_of(groups_of(table))["score"]
    assert found.mean == pytest.approx(table.mean())
    assert found.interval == pytest.approx(np.quantile(resampled, [0.025, 0.975]), abs=0.004)  # of a width of 0.15


@pytest.mark.parametrize(
    ("a", "b", "num_problems", "n"),
    [(0.3, 0.3, 30, 16), (0.2, 3, 30, 16), (0.05, 2, 100, 8), (3, 0.2, 10, 4), (2, 2, 200, 8), (1, 1, 5, 4)],
)
def test_the_interval_covers_the_true_pass_rate(a, b, num_problems, n):
    """Each problem has its own chance, from a beta distribution, whose moments give the true pass@k."""
    random = np.random.default_rng(1)
    passes = random.binomial(n, random.beta(a, b, (ROUNDS, num_problems)))
    for k in (1, n // 2):
        truth = 1 - math.prod((b + i) / (a + b + i) for i in range(k))
        rates = np.array([pass_at_k(n, passed, k) for passed in range(n + 1)])[passes]
        low, high = np.array([estimate(values[:, None].tolist(), (0, 1)).interval for values in rates]).T
        assert np.mean((low <= truth) & (truth <= high)) >= 0.94
        assert rates.mean() == pytest.approx(truth, abs=0.01)


@pytest.mark.parametrize(("kind", "truth"), [("normal", 0), ("exponential", 1)])
@pytest.mark.parametrize(("num_problems", "n"), [(10, 4), (30, 1), (100, 2)])
def test_the_interval_covers_the_mean_of_scores_with_no_known_range(kind, truth, num_problems, n):
    random = np.random.default_rng(2)
    tables = getattr(random, kind)(size=(ROUNDS, num_problems, 1)) + random.normal(0, 0.5, (ROUNDS, num_problems, n))
    found = [estimate(t.mean(1, keepdims=True).tolist(), range_of(t.ravel().tolist(), num_problems)) for t in tables]
    low, high = np.array([each.interval for each in found]).T
    assert 0.93 <= np.mean((low <= truth) & (truth <= high)) <= 0.99


def test_responses_that_only_repeat_each_other_do_not_narrow_the_interval():
    outcomes = [1, 0, 0, 1, 0, 1, 0, 0, 0, 1, 1, 0]
    once = metrics_of(groups_of([[outcome] for outcome in outcomes]))["score"]
    assert metrics_of(groups_of([[outcome] * 32 for outcome in outcomes]))["score"] == once

    [in_rows] = results_by_source(groups_of([[o] for o in outcomes] * 32, questions=[*range(12)] * 32)).values()
    assert (in_rows.num_problems, in_rows.num_responses, in_rows.metrics["score"]) == (12, 384, once)


def test_a_problem_that_fills_many_rows_weighs_as_in_validation_and_widens_the_interval():
    table, questions = [[1]] * 50 + [[0], [1]] * 25, [0] * 50 + [*range(1, 51)]
    found = metrics_of(groups_of(table, questions=questions))["score"]
    assert found.mean == 0.75
    assert found.interval[1] - found.interval[0] > 0.4  # as 100 problems, it would be 0.17


def test_scores_that_show_no_range_get_no_interval():
    assert metrics_of(groups_of([[0.1]] * 50))["score"] == (pytest.approx(0.1), None)
    assert metrics_of(groups_of([[0.2], [0.6]]))["score"] == (pytest.approx(0.4), None)


def test_what_passes():
    table = [[Score(1.5, {"acc": 0.0}), Score(0.5, {"acc": 1.0}), Score(0.9, {"acc": 0.0})]]
    assert {name: found.mean for name, found in metrics_of(groups_of(table)).items()} == pytest.approx(
        {"score": 2.9 / 3, "acc": 1 / 3, "pass@1": 1 / 3, "pass@2": 2 / 3, "pass@3": 1}
    )
    assert metrics_of(groups_of(table), pass_score=0.9)["pass@1"].mean == pytest.approx(2 / 3)


def test_an_unscored_response_is_counted_and_is_no_zero():
    whole, part, none = groups_of([[0, 0], [1, 1], [1, 1]])
    groups = [whole, replace(part.select([0]), failures=[Failure("")]), replace(none.select([]), num_aborted=2)]
    lost = replace(groups_of([[1, 1]], source="b")[0].select([]), num_aborted=2)
    found = results_by_source([*groups, lost])
    assert (found["a"].num_problems, found["a"].num_responses, found["a"].num_unscored) == (2, 3, 3)
    assert {name: its.mean for name, its in found["a"].metrics.items()} == {"score": 0.5, "pass@1": 0.5, "pass@2": 0}
    assert list(found["b"].lines()) == ["problems 0, responses 0, unscored and left out 2"]
