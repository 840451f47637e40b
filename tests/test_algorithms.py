"""The maths: by hand, and against numbers from verl's own functions where those are at hand."""

import json
import math

import pytest
import torch

from covey.algorithms.advantages import GroupAdvantages, grpo
from covey.algorithms.losses import PolicyLoss, clipped_loss, low_variance_kl
from covey.recipe.settings import AlgorithmSettings
from covey.rewards import rules
from covey.run.summaries import validation_metrics
from covey.seeds import derive_key
from covey.stats import Stat, merge, spread
from covey.types import Column, Draw, Group, Row, Score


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
    found = {g.draw.index: g.columns[Column.ADVANTAGE][:, 0].tolist() for g in GroupAdvantages(True).annotate(groups)}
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
    value, _ = clipped_loss(log_ratio, double(advantage), clip_low=0.2, clip_high=0.3, dual_clip=3)
    value.backward()
    assert (value.item(), log_ratio.grad.item()) == pytest.approx((loss, gradient))


def test_the_kl_and_entropy_terms_divide_by_the_minibatchs_count():
    zeros = torch.zeros(1, 2)
    columns = {Column.OLD_LOGPROB: zeros, Column.ADVANTAGE: zeros, Column.REFERENCE_LOGPROB: zeros + 1}
    loss = PolicyLoss(AlgorithmSettings(kl_coef=0.5, entropy_coef=0.1))
    value = loss(zeros, zeros + 3, {Column.MASK: torch.tensor([[True, False]]), **columns}, num_tokens=4).value
    assert value.item() == pytest.approx((0.5 * (math.e - 2) - 0.1 * 3) / 4)


def test_l2_a_metrics_reduction_does_not_depend_on_its_name():
    parts = [{"minutes/max": Stat(2.0, 2), **spread("x", [1, 5])}, {"minutes/max": Stat(18.0, 6), **spread("x", [0])}]
    values = {name: stat.value for name, stat in merge(parts).items()}
    assert values == {"minutes/max": 2.5, "x/mean": 2, "x/max": 5, "x/min": 0}


def test_a_seeds_streams_never_change():
    assert derive_key(0, "train", 1, 2) == 6532432334001506813


@pytest.fixture(scope="module")
def cases(shared):
    vectors = json.loads((shared / "vectors" / "llm.json").read_text())

    def select(kind, **wanted):
        found = [
            (vectors["inputs"].get(case["input"]), case["params"], case["expect"])
            for case in vectors["cases"]
            if case["kind"] == kind and wanted.items() <= case["params"].items()
        ]
        assert found
        return found

    return select


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, double(expected), rtol=1e-6, atol=1e-7)


def test_advantages_match_verl(cases):
    for inputs, params, expected in cases("advantage", estimator="grpo"):
        rewards, advantages = double(inputs["rewards"]).sum(1), torch.zeros(len(inputs["group"]), dtype=torch.float64)
        for label in set(inputs["group"]):
            members = torch.tensor([group == label for group in inputs["group"]])
            advantages[members] = grpo(rewards[members], params.get("norm_adv_by_std_in_grpo", True))
        assert_matches(advantages[:, None] * double(inputs["mask"]), expected["advantages"])


def test_the_policy_loss_matches_verl(cases):
    for inputs, params, expected in cases(
        "policy_loss", loss_mode="vanilla", loss_agg_mode="token-mean", use_is_weights=False
    ):
        mask, logprob = double(inputs["mask"]).bool(), double(inputs["logp"]).requires_grad_()
        clips = {"clip_low": "clip_ratio_low", "clip_high": "clip_ratio_high", "dual_clip": "clip_ratio_c"}
        settings = AlgorithmSettings(**{ours: params[theirs] for ours, theirs in clips.items()})
        columns = {Column.OLD_LOGPROB: double(inputs["old_logp"]), Column.ADVANTAGE: double(inputs["advantages"])}
        loss = PolicyLoss(settings)(logprob, logprob, {Column.MASK: mask, **columns}, int(mask.sum()))
        if not mask.any():
            assert loss.value == 0  # verl gives NaN
            continue
        loss.value.backward()
        assert_matches(loss.value, expected["loss"])
        assert_matches(logprob.grad, expected["grad_logp"])
        for name, value in expected["metrics"].items():
            assert_matches(loss.totals[name.removeprefix("actor/")].double() / mask.sum(), value)


def test_the_kl_estimate_matches_verl(cases):
    for inputs, _, expected in cases("kl", type="low_var_kl"):
        logprob = double(inputs["logp"]).requires_grad_()
        kl = low_variance_kl(logprob, double(inputs["ref_logp"]))
        kl.sum().backward()
        assert_matches(kl, expected["kl"])
        assert_matches(logprob.grad, expected["grad_logp"])


def test_the_gsm8k_rule_matches_verl(cases):
    for _, params, expected in cases("scorer", data_source="openai/gsm8k"):
        if isinstance(params["ground_truth"], str):  # verl fails every answer that is stored as a number
            assert rules.compute_score(**params, gsm8k_rule="strict")["score"] == expected["result"]


def test_validation_statistics_match_verl(cases):
    for _, params, expected in cases("validation_metrics"):
        groups = []
        for uid in dict.fromkeys(params["uid"]):
            members = [index for index, other in enumerate(params["uid"]) if other == uid]
            details = [
                {
                    name: column[i] if name == "pred" else float(column[i])
                    for name, column in params["variables"].items()
                }
                for i in members
            ]
            groups.append(
                Group(Draw(0, Row("", [], "s", None, {}), len(members)), [], {}, [Score(0, d) for d in details])
            )
        found = {
            name.split("/", 2)[-1]: stat.value for name, stat in validation_metrics(groups).items() if "/acc/" in name
        }
        assert found == pytest.approx(expected["metrics"])
