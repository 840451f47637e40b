"""Every case of the numbers that verl's own functions gave. `test_scorers.py` has the rewards' cases.

Where covey differs, the test says what it gives instead, and `docs/verl.md` lists the difference.
"""

import json

import pytest
import torch

from covey.algorithms.advantages import ESTIMATORS
from covey.algorithms.annotators import KlPenalty
from covey.algorithms.corrections import accepted, importance_weights
from covey.algorithms.formula import Formula
from covey.algorithms.kl import estimate_kl
from covey.algorithms.objectives import PolicyLoss, ValueLoss
from covey.algorithms.reductions import Counts, reduce
from covey.algorithms.schedules import learning_rate
from covey.compat import translate
from covey.errors import UserError
from covey.rewards.length import overlong_penalty
from covey.run.summaries import validation_metrics
from covey.text.policy import starting_metrics
from covey.types import Column, Draw, Group, Row, Score

ACTOR = "actor_rollout_ref.actor"
DRAW = Draw(0, Row("", [], "s", None, {}), 1)


@pytest.fixture(scope="module")
def vectors(shared):
    return json.loads((shared / "vectors" / "llm.json").read_text())


@pytest.fixture
def cases(vectors):
    def select(kind):
        found = [case for case in vectors["cases"] if case["kind"] == kind]
        assert found
        for case in found:
            print(case["id"])  # shown if it fails
            inputs = vectors["inputs"].get(case["input"], {})
            tensors = {name: double(values) for name, values in inputs.items() if name != "group"}
            tensors |= {"mask": tensors["mask"].bool()} if tensors else {}
            tensors |= (
                {"groups": torch.tensor([*map(inputs["group"].index, inputs["group"])])} if "group" in inputs else {}
            )
            yield tensors, case["params"], case["expect"]

    return select


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_matches(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual, dtype=torch.float64), double(expected), rtol=1e-6, atol=1e-7)


def recipe_of(keys):
    """Through the translator, so that verl's names for things are tested too."""
    arguments = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
    return translate("verl.trainer.main_ppo", ["actor_rollout_ref.rollout.n=2", *arguments]).recipe


def counts_of(mask):
    """The cases are of one micro-batch, which counts only its responses that have tokens."""
    return Counts(int(mask.sum()), int(mask.any(1).sum()))


def test_every_kind_of_case_has_a_test(vectors):
    assert {f"test_{case['kind']}" for case in vectors["cases"]} - globals().keys() == {"test_scorer"}


def test_advantage(cases):
    for inputs, params, expected in cases("advantage"):
        names = {"estimator": "adv_estimator"}
        settings = recipe_of({f"algorithm.{names.get(name, name)}": value for name, value in params.items()}).algorithm
        formula, mask = Formula("advantage", ESTIMATORS[settings.advantage], list(inputs), settings), inputs["mask"]
        advantages, returns = formula(inputs)
        if "error" in expected:  # a lone response or token has nothing to compare with: verl raises, and covey gives 0
            is_lone = (inputs["groups"][:, None] == inputs["groups"]).sum(1) == 1
            assert is_lone.any()
            assert not advantages[is_lone].any()
            continue
        advantages = advantages[:, None] * mask if advantages.ndim == 1 else advantages
        returns = advantages if returns is None else returns
        where = mask if params["estimator"] == "gae" else torch.ones_like(mask)
        assert_matches(advantages[where], double(expected["advantages"])[where].tolist())
        assert_matches(returns[where], double(expected["returns"])[where].tolist())


def test_policy_loss(cases):
    for inputs, params, expected in cases("policy_loss"):
        params = dict(params)
        mode, has_weights = params.pop("loss_mode"), params.pop("use_is_weights")
        mask, logprob = inputs["mask"], inputs["logp"].requires_grad_()
        keys = {f"{ACTOR}.{name}": value for name, value in params.items()}
        loss_of = PolicyLoss(
            recipe_of({**keys, f"{ACTOR}.policy_loss.loss_mode": mode, "data.max_response_length": mask.shape[1]})
        )
        columns = {Column.MASK: mask, Column.OLD_LOGPROB: inputs["old_logp"], Column.ADVANTAGE: inputs["advantages"]}
        columns |= {Column.WEIGHT: inputs["is_weights"]} if has_weights else {}
        loss = loss_of(logprob, logprob, columns, Counts.of(mask) if mode == "geo_mean" else counts_of(mask))
        loss.value.backward()
        if not mask.any():  # verl mostly gives NaN
            assert loss.value == 0
            assert not logprob.grad.any()
            continue
        assert_matches(loss.value, expected["loss"])
        assert_matches(logprob.grad, expected["grad_logp"])
        assert {f"actor/{name}" for name in loss.metrics} == {*expected["metrics"], "actor/pg_loss"}
        for name, value in expected["metrics"].items():
            assert_matches(loss.metrics[name.removeprefix("actor/")], value)


def test_aggregate(cases):
    for inputs, params, expected in cases("aggregate"):
        mask, losses = inputs["mask"], inputs["token_loss"].requires_grad_()
        counts = (
            Counts(params["batch_num_tokens"], params["global_batch_size"]) if "dp_size" in params else counts_of(mask)
        )
        loss = reduce(losses, mask, params["loss_agg_mode"], counts, params.get("loss_scale_factor", mask.shape[1]))
        loss = loss * params.get("dp_size", 1)  # verl averages over ranks what covey adds up
        loss.backward()
        assert_matches(loss, expected["loss"])
        assert_matches(losses.grad, expected["grad"])


def test_accumulate(cases):
    """However it is split, covey gives what verl 0.10 does. 0.7.1's result depends on the split."""
    whole = {p["loss_agg_mode"]: expected for _, p, expected in cases("accumulate") if p["scheme"] == "global"}
    for inputs, params, expected in cases("accumulate"):
        mask, losses, mode = inputs["mask"], inputs["token_loss"].requires_grad_(), params["loss_agg_mode"]
        parts = zip(losses.split(params["micro_batch_rows"]), mask.split(params["micro_batch_rows"]), strict=True)
        loss = sum(reduce(*part, mode, Counts.of(mask)) for part in parts)
        loss.backward()
        expected = expected if params["scheme"] == "global" else whole[mode]
        assert_matches(loss, expected["loss"])
        assert_matches(losses.grad, expected["grad"])


def test_kl(cases):
    for inputs, params, expected in cases("kl"):
        keys = {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_type": params["type"]}
        if "error" in expected:
            with pytest.raises(UserError, match="kl_loss_type"):
                recipe_of(keys)
            continue
        logprob = inputs["logp"].requires_grad_()
        kl = estimate_kl(logprob, inputs["ref_logp"], recipe_of(keys).algorithm.kl_estimator)
        kl.sum().backward()
        assert_matches(kl, expected["kl"])
        assert_matches(logprob.grad, expected["grad_logp"])


def test_kl_in_reward(cases):
    for inputs, params, expected in cases("kl_in_reward"):
        keys = {
            f"algorithm.{'' if name == 'kl_penalty' else 'kl_ctrl.'}{name}": value for name, value in params.items()
        }
        penalty = KlPenalty(recipe_of({**keys, "algorithm.use_kl_in_reward": True}).kl_penalty, Column.OLD_LOGPROB)
        columns = {Column.OLD_LOGPROB: inputs["old_logp"], Column.REFERENCE_LOGPROB: inputs["ref_logp"]}
        (group,) = penalty.annotate([Group(DRAW, [], {Column.MASK: inputs["mask"], **columns})])
        assert_matches(inputs["scores"] - group.columns[Column.PENALTY], expected["rewards"])
        assert {name: stat.value for name, stat in group.metrics.items()} == pytest.approx(expected["metrics"])
        assert_matches(penalty.state().values["coef"], expected["next_kl_coef"])


def test_value_loss(cases):
    for inputs, params, expected in cases("value_loss"):
        mask, value = inputs["mask"], inputs["vpred"].requires_grad_()
        keys = {f"critic.{name}": setting for name, setting in params.items()}
        columns = {Column.MASK: mask, Column.VALUE: inputs["old_values"], Column.RETURN: inputs["returns"]}
        loss = ValueLoss(recipe_of({**keys, "data.max_response_length": mask.shape[1]}))(
            value, columns, counts_of(mask)
        )
        loss.value.backward()
        assert_matches(loss.value, expected["loss"])
        assert_matches(value.grad, expected["grad_vpred"])
        assert_matches(loss.metrics["vf_clipfrac"], expected["vf_clipfrac"])


def test_rollout_correction(cases):
    for inputs, params, expected in cases("rollout_correction"):
        settings = recipe_of(
            {f"algorithm.rollout_correction.{name}": value for name, value in params.items()}
        ).correction
        mask, log_ratio = inputs["mask"], inputs["old_logp"] - inputs["rollout_logp"]
        kept = accepted(log_ratio, mask, settings.reject)
        assert_matches(importance_weights(log_ratio, mask, settings), expected["weights"])
        assert_matches(kept, expected["mask"])
        columns = {Column.OLD_LOGPROB: inputs["old_logp"], Column.SAMPLER_LOGPROB: inputs["rollout_logp"]}
        columns |= {Column.MASK: kept, Column.REJECTED: mask & ~kept, Column.ENTROPY: log_ratio}
        metrics = starting_metrics([Group(DRAW, [], columns)])
        assert {name: metrics[name].value for name in expected["metrics"]} == pytest.approx(expected["metrics"])


def test_overlong(cases):
    for _, params, expected in cases("overlong"):
        shape = params["max_resp_len"], params["buffer_len"], params["penalty_factor"]
        assert_matches(
            [params["score"] - overlong_penalty(length, *shape) for length in params["lengths"]], expected["rewards"]
        )


def test_lr_schedule(cases):
    names = {"type": "lr_scheduler_type", "warmup": "lr_warmup_steps", "total": "total_training_steps"}
    for _, params, expected in cases("lr_schedule"):
        keys = {f"{ACTOR}.optim.{names.get(name, name)}": value for name, value in {**params, "lr": 1}.items()}
        rates = [learning_rate(recipe_of(keys).optimizer, done, params["total"]) for done in range(params["total"])]
        assert_matches(rates, expected["factor_by_step"])


def test_validation_metrics(cases):
    for _, params, expected in cases("validation_metrics"):
        groups = []
        for uid in dict.fromkeys(params["uid"]):
            members = [index for index, other in enumerate(params["uid"]) if other == uid]
            columns = params["variables"].items()
            details = [
                {name: column[i] if name == "pred" else float(column[i]) for name, column in columns} for i in members
            ]
            groups.append(Group(Draw(0, DRAW.row, len(members)), [], {}, [Score(0, found) for found in details]))
        metrics = validation_metrics(groups).items()
        assert {name.split("/", 2)[-1]: s.value for name, s in metrics if "/acc/" in name} == pytest.approx(
            expected["metrics"]
        )
