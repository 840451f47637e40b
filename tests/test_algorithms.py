"""The maths, by hand. `test_vectors.py` has the same against numbers from verl's own functions."""

import math

import pytest
import torch

from covey.algorithms import advantages, losses
from covey.algorithms.annotators import Advantages
from covey.algorithms.corrections import accepted, importance_weights
from covey.algorithms.kl import adapted_coefficient, estimate_kl
from covey.algorithms.objectives import PolicyLoss
from covey.algorithms.reductions import Counts
from covey.algorithms.schedules import learning_rate
from covey.recipe import load_recipe
from covey.recipe.algorithm import ADVANTAGES, LOSSES, AlgorithmSettings, CorrectionSettings
from covey.recipe.training import OptimizerSettings
from covey.seeds import derive_key
from covey.stats import Stat, merge, spread
from covey.types import Column, Draw, Group, Row, Score


def grpo(scores):
    return advantages.grpo(scores[:, None], torch.zeros(len(scores), dtype=torch.long), normalize_by_std=True)


def double(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_n5_advantages(dtype):
    assert grpo(torch.tensor([1, 0, 0, 0], dtype=dtype)).tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-3)
    assert grpo(torch.tensor([2, 2.001], dtype=dtype)).tolist() == pytest.approx([-0.706, 0.706], abs=1e-3)
    for tied in ([0.3] * 3, [0.1] * 7, [1e9 / 7] * 5):
        assert not grpo(torch.tensor(tied, dtype=dtype)).any()


def test_n5_groups_are_found_by_identity_whatever_their_size_and_order():
    row = Row("", [], "", None, {})  # one row drawn three times is three groups
    groups = [
        Group(
            Draw(index, row, 4),
            [],
            {Column.MASK: torch.ones(len(rewards), 1, dtype=torch.bool)},
            [*map(Score, rewards)],
        )
        for index, rewards in [(2, [2.000, 2.001]), (0, [1, 0, 0, 0]), (1, [0.3, 0.3, 0.3])]
    ]
    annotated = Advantages(AlgorithmSettings()).annotate(groups)
    found = {group.draw.index: group.columns[Column.ADVANTAGE][:, 0].tolist() for group in annotated}
    assert found == {
        0: pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-3),
        1: [0, 0, 0],
        2: pytest.approx([-0.706, 0.706], abs=1e-3),
    }


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.6, 0), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0), (2, -2, 4, 4), (9, -2, 6, 0)],
)
def test_the_clipped_loss(ratio, advantage, loss, gradient):
    log_ratio = double(math.log(ratio)).requires_grad_()
    value, _ = losses.ppo(log_ratio, double(0), double(advantage), clip_low=0.2, clip_high=0.3, dual_clip=3)
    value.backward()
    assert (value.item(), log_ratio.grad.item()) == pytest.approx((loss, gradient))


def test_the_kl_and_entropy_terms_divide_by_the_minibatchs_count():
    zeros = torch.zeros(1, 2)
    columns = {Column.OLD_LOGPROB: zeros, Column.ADVANTAGE: zeros, Column.REFERENCE_LOGPROB: zeros + 1}
    loss = PolicyLoss(load_recipe("quickstart", ["algorithm.kl_coef=0.5", "algorithm.entropy_coef=0.1"]))
    value = loss(zeros, zeros + 3, {Column.MASK: torch.tensor([[True, False]]), **columns}, Counts(4, 2)).value
    assert value.item() == pytest.approx((0.5 * (math.e - 2) - 0.1 * 3) / 4)


def test_l2_a_metrics_reduction_does_not_depend_on_its_name():
    parts = [{"minutes/max": Stat(2.0, 2), **spread("x", [1, 5])}, {"minutes/max": Stat(18.0, 6), **spread("x", [0])}]
    values = {name: stat.value for name, stat in merge(parts).items()}
    assert values == {"minutes/max": 2.5, "x/mean": 2, "x/max": 5, "x/min": 0}


def test_a_seeds_streams_never_change():
    assert derive_key(0, "train", 1, 2) == 6532432334001506813


def test_every_name_in_the_settings_has_its_function():
    assert (tuple(advantages.ESTIMATORS), tuple(losses.POLICY_LOSSES)) == (ADVANTAGES, LOSSES)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rloo", [1, -0.5, -0.5]),
        ("opo", [5 / 6, -1 / 6, -1 / 6]),
        ("gpg", [2.0, -1, -1]),
        ("grpo_passk", [3**0.5, 0, 0]),
        ("remax", [0.75, -0.25, -0.25]),
    ],
)
def test_the_estimators_of_one_number_for_each_response(name, expected):
    mask = torch.arange(3) < torch.tensor([[1], [2], [3]])
    group = Group(
        Draw(0, Row("", [], "", None, {}), 3), [], {Column.MASK: mask}, [*map(Score, [1, 0, 0])], baseline=0.25
    )
    (group,) = Advantages(AlgorithmSettings(advantage=name)).annotate([group])
    torch.testing.assert_close(group.columns[Column.ADVANTAGE], torch.tensor(expected)[:, None] * mask)


@pytest.mark.parametrize("name", ["rloo", "opo", "gpg", "grpo_passk", "reinforce_plus_plus_baseline"])
def test_n5_a_tied_group_has_no_advantage_at_all(name):
    mask = torch.arange(3) < torch.tensor([[1], [2], [3]])
    group = Group(Draw(0, Row("", [], "", None, {}), 3), [], {Column.MASK: mask}, [Score(0.1)] * 3)
    assert not Advantages(AlgorithmSettings(advantage=name)).annotate([group])[0].columns[Column.ADVANTAGE].any()


def test_gae_steps_over_masked_positions_without_discounting():
    mask, values = torch.tensor([[True, False, True]]), double([[0.5, 9, 0.25]])
    _, returns = advantages.gae(double([[0, 7, 1]]), mask, values, gamma=0.5, lam=0.5)
    assert returns[mask].tolist() == [0.5 + (0.5 * 0.25 - 0.5) + 0.25 * 0.75, 1]


def test_gdpo_normalises_each_reward_before_adding_them():
    outputs = {"large": double([100, 0, 0, 100]), "small": double([0.1, 0.1, 0, 0])}
    mask, groups = torch.ones(4, 1, dtype=torch.bool), torch.zeros(4, dtype=torch.long)
    found = advantages.gdpo(outputs, mask, groups, {"large": 1, "small": 2}, normalize_by_std=True)
    expected = double([3, 1, -3, -1])
    torch.testing.assert_close(found[:, 0], expected / expected.std(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("name", "value", "gradient"), [("k1", -1, 1), ("k3", math.e - 2, 1 - math.e), ("k1+", -1, -1)]
)
def test_kl_estimates(name, value, gradient):
    logprob = double(-3.0).requires_grad_()
    kl = estimate_kl(logprob, double(-2.0), name)
    kl.backward()
    assert (kl.item(), logprob.grad.item()) == pytest.approx((value, gradient))


def test_the_kl_controller_moves_towards_its_target_by_a_bounded_step():
    moved = [adapted_coefficient(1, kl, target=0.1, num_responses=50, horizon=100) for kl in (0, 0.11, 9)]
    assert moved == pytest.approx([0.9, 1.05, 1.1])


def test_corrections():
    log_ratio, mask = double([[0.5, 3], [1, 1]]).log(), torch.tensor([[True, True], [True, False]])
    assert importance_weights(log_ratio, mask, CorrectionSettings(weights="token")).tolist() == [[0.5, 2], [1, 0]]
    by_response = importance_weights(log_ratio, mask, CorrectionSettings(weights="sequence", normalize=True))
    torch.testing.assert_close(by_response, double([[1.2, 1.2], [0.8, 0]]))
    assert accepted(log_ratio, mask, {"token_k1": 2.5}).tolist() == [[True, False], [True, False]]
    assert accepted(log_ratio, mask, {"seq_max_k2": 0.5}).tolist() == [[False, False], [True, False]]


def test_the_rate_warms_up_from_zero_and_then_follows_a_cosine():
    settings = OptimizerSettings(lr=2, warmup_ratio=0.5, schedule="cosine", min_lr_ratio=0.5)
    assert [learning_rate(settings, done, 4) for done in range(4)] == pytest.approx([0, 1, 2, 1.5])


@pytest.mark.parametrize("name", ["gae", "reinforce_plus_plus", "remax", "grpo"])
def test_a_response_keeps_its_score_when_its_last_token_is_rejected(name):
    rejected = torch.tensor([[False, False, True], [False, False, False], [True, True, True]])
    columns = {Column.MASK: ~rejected, Column.REJECTED: rejected, Column.VALUE: torch.zeros(3, 3)}
    group = Group(Draw(0, Row("", [], "", None, {}), 3), [], columns, [*map(Score, [1, 0, 2])], baseline=0)
    (group,) = Advantages(AlgorithmSettings(advantage=name, normalize_by_std=False)).annotate([group])
    # GRPO has no returns but its advantages, whose baseline still counts the response that was rejected whole.
    expected = [[0, 0, 0], [-1, -1, -1], [0, 0, 0]] if name == "grpo" else [[1, 1, 0], [0, 0, 0], [0, 0, 0]]
    assert group.columns[Column.RETURN].tolist() == expected
