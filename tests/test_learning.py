"""Every estimator, loss, correction and DAPO piece, through the real loop."""

import math
import statistics
from pathlib import Path
from typing import get_args

import pytest
import torch

import covey
import tiny
from covey.recipe.algorithm import ADVANTAGES, LOSSES, KlEstimator, LossReduction
from covey.types import Column, stack

OWN = Path(__file__).with_name("own_algorithms.py")


def digits(solution_str):
    share = sum(character in "0123456789" for character in solution_str) / 16
    return {"score": share, "digits": share, "short": float(len(solution_str) < 12)}


def assert_learns(recipe, *overrides):
    run = covey.train(recipe, ["train.steps=12", "optimizer.lr=0.01", "sampling.n=8", *overrides], reward=digits)
    steps = list(tiny.read_metrics(run).values())
    rewards = [step["critic/score/mean"] for step in steps]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.1
    assert all(math.isfinite(value) for step in steps for value in step.values())
    return steps


def mostly_on_request(names, *always):
    """Each one's arithmetic has quick tests of its own."""
    return [name if name in always else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", mostly_on_request(ADVANTAGES, "grpo", "gae", "remax", "gdpo"))
def test_each_estimator_raises_the_reward(recipe, name):
    extra = {"gdpo": ["algorithm.output_weights={digits: 1, short: 0.1}"], "gae": ["critic_optimizer.lr=0.01"]}
    steps = 24 if name in ("gae", "grpo_passk") else 12
    assert_learns(recipe, f"algorithm.advantage={name}", f"train.steps={steps}", *extra.get(name, []))


@pytest.mark.parametrize("name", mostly_on_request(LOSSES, "ppo", "gspo"))
def test_each_loss_raises_the_reward(recipe, name):
    steps = assert_learns(recipe, f"algorithm.loss={name}", "train.prompts_per_update=2", "optimizer.lr=0.005")
    assert name == "gpg" or all(step["actor/ppo_kl"] for step in steps)


@pytest.mark.parametrize("name", get_args(KlEstimator))
def test_each_kl_estimator_works_in_the_loss_and_in_the_reward(recipe, name):
    overrides = [f"{key}={name}" for key in ("algorithm.kl_estimator", "kl_penalty.estimator")]
    metrics = tiny.read_metrics(covey.train(recipe, [*overrides, "algorithm.kl_coef=0.1", "kl_penalty.coef=0.1"]))
    assert abs(metrics[1]["actor/kl_loss"]) + abs(metrics[1]["actor/reward_kl_penalty"]) < 1e-6
    assert min(abs(metrics[2]["actor/kl_loss"]), abs(metrics[2]["actor/reward_kl_penalty"])) > 1e-4
    if name != "k1" and name != "k1+":
        assert metrics[2]["critic/rewards/mean"] < metrics[2]["critic/score/mean"]


CORRECTED = ["correction.weights=token", "correction.normalize=true", "correction.reject.token_k1=1.2"]


@pytest.mark.parametrize(
    "overrides",
    [
        *([f"algorithm.reduction={name}"] for name in get_args(LossReduction)),
        *([f"algorithm.loss={name}"] for name in LOSSES),
        ["algorithm.loss=gpg", "correction.bypass=true", *CORRECTED],
    ],
    ids=" ".join,
)
def test_n1_no_loss_or_reduction_depends_on_the_micro_batches(recipe, overrides):
    overrides = [*overrides, "algorithm.kl_coef=0.1", "algorithm.entropy_coef=0.1", "optimizer.lr=0"]
    with tiny.assembled(recipe, *overrides, "optimizer.max_grad_norm=null", "optimizer.betas=[0, 0.9]") as parts:
        policy, results, noise = parts.roles.policy, [], torch.Generator().manual_seed(0)
        groups = policy.annotate(parts.groups())
        for group in groups:  # off the policy, so that clips, corrections and the KL term all bite
            for name in (Column.OLD_LOGPROB, Column.SAMPLER_LOGPROB, Column.REFERENCE_LOGPROB):
                group.columns[name].add_(0.3 * torch.randn(group.columns[name].shape, generator=noise))
        for policy.model.max_tokens in (1000, 40, 1):
            metrics = policy.update([groups], step=1)
            values = {name: stat.value for name, stat in metrics.items() if name.startswith("actor/")}
            results.append((values, torch.cat([s.exp_avg.flatten() for s in policy.optimizer.state.values()])))
    for values, gradient in results[1:]:
        assert values == pytest.approx(results[0][0], rel=1e-4, abs=1e-6)
        assert (gradient - results[0][1]).norm() < 1e-5 * gradient.norm()


def test_a_users_own_estimator_and_loss_train(recipe):
    overrides = [f"algorithm.advantage={OWN}:sign", "algorithm.options.scale=3", f"algorithm.loss={OWN}:reinforce"]
    steps = assert_learns(recipe, *overrides)
    assert (steps[0]["critic/advantages/max"], steps[0]["critic/advantages/min"]) == (3, -3)
    assert steps[0]["actor/surprise"] > 1


def test_a_users_estimator_can_have_a_critic(recipe):
    with pytest.raises(covey.UserError, match=r"Set critic\.enabled=true"):
        covey.train(recipe, [f"algorithm.advantage={OWN}:against_the_critic"])
    step = tiny.read_metrics(
        covey.train(recipe, [f"algorithm.advantage={OWN}:against_the_critic", "critic.enabled=true"])
    )[1]
    assert step["critic/advantages/mean"] == pytest.approx(step["critic/returns/mean"] - step["critic/values/mean"])


@pytest.mark.parametrize(
    ("override", "error", "message"),
    [
        ("algorithm.advantage=grop", covey.UserError, "should be one of grpo, gae"),
        (f"algorithm.advantage={OWN}:absent", covey.UserError, "has no function 'absent'; it defines sign"),
        (f"algorithm.advantage={OWN}:asks_too_much", covey.UserError, "missing a required argument: 'moon'"),
        (f"algorithm.advantage={OWN}:one_number", covey.UserError, r"should return a tensor of shape \[16, 16\]"),
        (f"algorithm.loss={OWN}:divides_by_zero", covey.RunError, r"ZeroDivisionError.*own_algorithms\.py, line"),
        (f"algorithm.loss={OWN}:detached", covey.UserError, "has no gradient"),
        ("train.filter_by=accuracy", covey.UserError, "the reward's outputs are score, acc, reward"),
    ],
)
def test_a_mistake_in_a_users_function_is_explained(recipe, override, error, message):
    with pytest.raises(error, match=message):
        covey.train(recipe, [override])


def test_gdpo_names_an_output_that_the_reward_lacks(recipe):
    with pytest.raises(covey.UserError, match=r"names format, .* It returned score, digits, short"):
        covey.train(recipe, ["algorithm.advantage=gdpo", "algorithm.output_weights.format=1"], reward=digits)


def test_remax_measures_from_a_greedy_response_that_is_not_trained_on(recipe, tmp_path):
    recipe["data"] |= {"val_files": recipe["data"]["train_files"], "shuffle": False}
    with tiny.assembled(recipe, "algorithm.advantage=remax") as parts:
        groups, greedy = parts.groups(), parts.sample(parts.plan.validation_draws()[:4])
    for group, answer in zip(groups, greedy, strict=True):
        expected = [score.value - answer.scores[0].value for score in group.scores]
        assert len(expected) == 4
        assert group.columns[Column.ADVANTAGE][:, 0].tolist() == pytest.approx(expected, abs=1e-6)


def test_r2_a_group_whose_greedy_response_fails_is_left_out_whole(recipe):
    recipe["data"] |= {"val_files": recipe["data"]["train_files"], "shuffle": False}
    with tiny.assembled(recipe) as parts:
        unscorable = parts.sample(parts.plan.validation_draws()[:1])[0].samples[0].text
    overrides = ["algorithm.advantage=remax", "reward.on_failure=skip"]
    with tiny.assembled(
        recipe, *overrides, reward=lambda solution_str: None if solution_str == unscorable else 1
    ) as parts:
        groups = parts.groups()
    assert (len(groups[0].samples), len(groups[0].failures), len(groups[1].samples)) == (0, 1, 4)


def test_the_filter_draws_on_until_the_step_is_full_and_never_filters_validation(recipe):
    def odd_rows_vary(solution_str, extra_info):
        return {"score": len(solution_str), "acc": sum(solution_str.encode()) * (extra_info["index"] % 2)}

    recipe["data"] |= {"val_files": recipe["data"]["train_files"], "shuffle": False}
    run = covey.train(
        recipe, ["train.filter_by=acc", "train.prompts_per_step=3", "train.steps=3"], reward=odd_rows_vary
    )
    dumps = [tiny.read_lines(run / "samples" / f"{step}.jsonl") for step in (1, 2, 3)]
    assert [[(line["gts"], line["uid"]) for line in dump[::4]] for dump in dumps[:2]] == [
        [("1", 1), ("3", 3), ("5", 5)],
        [("1", 7), ("3", 9), ("5", 11)],
    ]
    step = tiny.read_metrics(run)[3]
    assert (step["train/num_gen_batches"], step["reward/filtered_groups"], step["training/epoch"]) == (2, 0.5, 2)
    assert len(tiny.read_lines(run / "validation" / "3.jsonl")) == 8


def test_the_filter_gives_up_and_looks_at_scores_from_before_the_length_penalty(recipe):
    overrides = ["train.filter_by=score", "train.max_filter_rounds=3", "reward.overlong_tokens=16"]
    with pytest.raises(covey.RunError, match="In 3 batches of prompts, only 0 groups"):
        covey.train(recipe, overrides, reward=lambda: 0.3)


def test_the_length_penalty_lowers_the_reward_and_not_the_accuracy(recipe):
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    run = covey.train(recipe, ["reward.overlong_tokens=8", "reward.overlong_penalty=0.5"], reward=lambda: 1)
    lines = tiny.read_lines(run / "samples" / "1.jsonl") + tiny.read_lines(run / "validation" / "0.jsonl")
    assert [line["score"] for line in lines] == [1 - max(0, len(line["response_ids"]) - 8) / 16 for line in lines]
    assert len({line["score"] for line in lines}) > 2
    assert tiny.read_metrics(run)[0]["val-core/tiny/acc/mean@1"] == 1


@pytest.mark.parametrize("bypass", [False, True])
def test_weights_and_rejection_give_the_gradient_that_plain_transformers_does(recipe, bypass):
    overrides = ["algorithm.loss=gpg", "optimizer.max_grad_norm=null", f"correction.bypass={bypass}", *CORRECTED]
    with tiny.assembled(recipe, *overrides) as parts:
        groups, noise = parts.sample(parts.plan.draws(1)), torch.Generator().manual_seed(0)
        for sampled in (group.columns[Column.SAMPLER_LOGPROB] for group in groups):
            sampled += 0.2 * torch.randn(sampled.shape, generator=noise)
        groups = parts.annotate(groups)
        metrics = parts.roles.policy.update([groups], step=1)
        moments = [state.exp_avg for state in parts.roles.policy.optimizer.state.values()]

    model, samples = tiny.make_model(), [sample for group in groups for sample in group.samples]
    logprob = torch.cat([tiny.library_logprobs(model, s.prompt.ids.tolist(), s.response_ids.tolist()) for s in samples])
    real = torch.arange(16) < torch.tensor([[len(sample.response_ids)] for sample in samples])
    ratio = (logprob.detach() - stack(groups, Column.SAMPLER_LOGPROB)[real]).exp()
    kept = (ratio > 1 / 1.2) & (ratio < 1.2)
    losses = -stack(groups, Column.ADVANTAGE)[real] * logprob * ratio.clamp(max=2) / ratio.clamp(max=2).mean()
    losses[kept].mean().backward()
    assert 0.2 < kept.float().mean() < 0.8
    for moment, parameter in zip(moments, model.parameters(), strict=True):
        assert (10 * moment - parameter.grad).norm() < 1e-4 * parameter.grad.norm()
    assert metrics["rollout_corr/kl"].value == pytest.approx(-ratio.log().mean().item(), abs=1e-5)


def test_bypass_takes_no_old_pass_and_learns(recipe):
    steps = assert_learns(recipe, "correction.bypass=true", "train.prompts_per_update=2", "optimizer.lr=0.005")
    assert "timing_s/old_log_prob" not in steps[0]
    assert 0 < steps[0]["training/rollout_probs_diff_max"] < 1e-5


def test_a_step_whose_tokens_are_all_rejected_trains_nothing(recipe):
    step = tiny.read_metrics(covey.train(recipe, ["correction.reject={token_k1: [5, 6]}"]))[1]
    assert step["rollout_corr/rollout_rs_masked_fraction"] == 1
    assert "actor/grad_norm" not in step


def test_the_schedule_counts_all_steps_even_if_the_epochs_end_first(recipe):
    overrides = ["train.steps=8", "train.max_epochs=2", "optimizer.warmup_ratio=0.5", "train.prompts_per_update=1"]
    metrics = tiny.read_metrics(covey.train(recipe, overrides))
    assert [step["actor/lr"] for step in metrics.values()] == pytest.approx([0, 2.5e-4, 5e-4, 7.5e-4])
    assert abs(metrics[1]["actor/ppo_kl"]) < 1e-6 < abs(metrics[2]["actor/ppo_kl"])


def test_reshuffled_passes_keep_each_groups_old_log_probabilities(recipe):
    overrides = ["train.reshuffle=true", "train.passes=3", "train.prompts_per_update=2", "optimizer.lr=0.01"]
    results = []
    for annotates_first in (False, True):
        with tiny.assembled(recipe, *overrides) as parts:
            groups = parts.roles.policy.annotate(parts.groups()) if annotates_first else parts.groups()
            minibatches = parts.plan.cut(groups, step=1)
            results.append(parts.roles.policy.update(minibatches, step=1)["actor/ppo_kl"].value)
    assert len({frozenset(group.draw.index for group in minibatch) for minibatch in minibatches}) > 2
    assert results[0] == pytest.approx(results[1], rel=1e-3)


def test_the_total_length_can_be_capped_and_end_tokens_ignored(recipe):
    run = covey.train(recipe, ["sampling.max_length=36", "sampling.ignore_eos=true"])
    lines = [line for step in (1, 2) for line in tiny.read_lines(run / "samples" / f"{step}.jsonl")]
    assert all(len(line["response_ids"]) == min(16, 36 - len(line["prompt_ids"])) for line in lines)
    assert min(len(line["response_ids"]) for line in lines) < 16
    with pytest.raises(covey.UserError, match="leaves no room for a response"):
        covey.train(recipe, ["sampling.max_length=31", "run.dir=null"])


def test_the_models_config_can_be_changed(recipe):
    with tiny.assembled(recipe, "model.config_options.rope_theta=7") as parts:
        (group,) = parts.roles.policy.annotate(parts.sample(parts.plan.draws(1)[:1]))
    sample, model = group.samples[0], tiny.make_model(rope_theta=7)
    expected = tiny.library_logprobs(model, sample.prompt.ids.tolist(), sample.response_ids.tolist())
    torch.testing.assert_close(group.columns[Column.OLD_LOGPROB][0, : len(expected)], expected)
    with pytest.raises(covey.UserError, match=r"no such field\. Did you mean max_position_embeddings"):
        covey.train(recipe, ["model.config_options.max_position_embedding=9"])


def test_a_step_may_give_its_own_old_log_probabilities(recipe, tmp_path):
    def from_the_sampler(step):
        groups = step.sample(step.draw())
        step.update([g.with_columns({Column.OLD_LOGPROB: g.columns[Column.SAMPLER_LOGPROB]}) for g in groups])

    ours = tiny.read_metrics(covey.train(recipe, step=from_the_sampler))
    bypassed = tiny.read_metrics(covey.train(recipe, ["correction.bypass=true", f"run.dir={tmp_path / 'bypassed'}"]))
    assert ours[2]["actor/grad_norm"] == bypassed[2]["actor/grad_norm"] > 0
