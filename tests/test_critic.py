"""PPO with a critic: against plain Transformers and torch, and against itself under other splits."""

import copy
import math
from typing import get_args

import pytest
import torch
import transformers

import covey
import tiny
from covey.export import export
from covey.recipe.algorithm import LossReduction
from covey.text.attention import use_our_attention
from covey.text.values import PackedValues, PaddedValues, with_value_head
from covey.types import Column, stack
from test_trainer import assert_equal, gradients, make_samples

PPO = "algorithm.advantage=gae"


def library_values(critic, prompt_ids, response_ids):
    return critic(torch.tensor([prompt_ids + response_ids])).logits[0, len(prompt_ids) - 1 : -1, 0]


def save_critic(folder, kind=transformers.AutoModelForTokenClassification, family="llama"):
    torch.manual_seed(5)
    critic = kind.from_config(tiny.make_model(family, num_labels=1).config).eval()
    critic.save_pretrained(folder)
    return critic


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_packed_values_and_gradients_equal_the_padded_ones(family):
    model, samples = tiny.make_model(family), make_samples([(11, [1, 9, 4]), (1, [13]), (3, [1, 1])])
    with_value_head(model, {}, seed=0)
    fast = use_our_attention(copy.deepcopy(model))
    (expected,), (values,) = PaddedValues(model)(samples), PackedValues(fast)(samples)
    grad = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    expected.backward(grad)
    values.backward(grad)
    assert_equal(values, expected)
    for ours, theirs in zip(fast.parameters(), model.parameters(), strict=True):
        assert_equal(ours.grad, theirs.grad, 1e-4)


def replay(policy, critic, run, steps):
    """PPO again from the dumps alone, one unpadded sequence at a time, as the papers write it."""
    reference, beta, gamma, lam = copy.deepcopy(policy), 0.2, 0.95, 0.9
    optimizers = {model: torch.optim.AdamW(model.parameters(), lr=2e-3, eps=1e-5) for model in (policy, critic)}

    def logprobs(model, lines):
        return [tiny.library_logprobs(model, line["prompt_ids"], line["response_ids"]) for line in lines]

    def values(lines):
        return [library_values(critic, line["prompt_ids"], line["response_ids"]) for line in lines]

    def descend(model, losses):
        optimizers[model].zero_grad()
        losses.mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizers[model].step()
        return losses.mean().item(), norm.item()

    for step in range(1, steps + 1):
        lines, found = tiny.read_lines(run / "samples" / f"{step}.jsonl"), {"actor/reward_kl_penalty_coeff": beta}
        with torch.no_grad():
            old, start, old_values = logprobs(policy, lines), logprobs(reference, lines), values(lines)
        advantages = []
        for line, own, first, value in zip(lines, old, start, old_values, strict=True):
            rewards, advantage, running = -beta * (own - first), torch.zeros_like(own), 0
            rewards[-1] += line["score"]
            for t in reversed(range(len(own))):
                next_value = value[t + 1] if t + 1 < len(own) else 0
                advantage[t] = running = rewards[t] + gamma * next_value - value[t] + gamma * lam * running
            advantages.append(advantage)
        kl = sum((own - first).mean().item() for own, first in zip(old, start, strict=True)) / len(lines)
        beta *= 1 + max(-0.2, min(0.2, kl / 0.01 - 1)) * len(lines) / 32
        pooled = torch.cat(advantages)

        before = torch.cat(old_values)
        for _ in range(2):  # the critic takes two passes over the whole step
            now, returns = torch.cat(values(lines)), pooled + before
            clipped = torch.clamp(now, before - 0.05, before + 0.05)
            loss, norm = descend(critic, 0.5 * torch.maximum((now - returns) ** 2, (clipped - returns) ** 2))
            found["critic/vf_loss"] = found.get("critic/vf_loss", 0) + loss / 2
            found["critic/grad_norm"] = found.get("critic/grad_norm", 0) + norm / 2
        for half in (slice(0, 8), slice(8, 16)) if step > 1 else ():
            ratio = (torch.cat(logprobs(policy, lines[half])) - torch.cat(old[half])).exp()
            advantage = (torch.cat(advantages[half]) - pooled.mean()) / (pooled.var() + 1e-8).sqrt()
            losses = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
            _, norm = descend(policy, torch.where(advantage < 0, torch.minimum(losses, -3 * advantage), losses))
            found["actor/grad_norm"] = found.get("actor/grad_norm", 0) + norm / 2
        yield found | {"critic/vf_explained_var": 1 - (pooled.var() / ((pooled + before).var() + 1e-5)).item()}


@pytest.mark.parametrize(
    "overrides", [["system.micro_batch_tokens=60", "system.recompute=true"], ["system.path=plain"]]
)
def test_a_dumped_ppo_run_replays_in_plain_transformers(recipe, tmp_path, overrides):
    policy, critic = tiny.make_model(), save_critic(tmp_path / "critic")
    recipe |= {
        "algorithm": {"advantage": "gae", "gamma": 0.95, "lam": 0.9},
        "kl_penalty": {"coef": 0.2, "target": 0.01, "horizon": 32},
        "critic": {"path": tmp_path / "critic", "clip": 0.05, "warmup_steps": 1, "passes": 2, "prompts_per_update": 4},
        "optimizer": {"lr": 2e-3, "eps": 1e-5},
        "critic_optimizer": {"lr": 2e-3, "eps": 1e-5},
        "train": {"prompts_per_step": 4, "prompts_per_update": 2, "steps": 4},
        "checkpoint": {"every": 4},
    }
    run = covey.train(recipe, overrides)

    logged = tiny.read_metrics(run)
    for step, expected in enumerate(replay(policy, critic, run, steps=4), start=1):
        assert {name: logged[step][name] for name in expected} == pytest.approx(expected, rel=2e-4)
    assert "actor/grad_norm" not in logged[1]
    assert logged[4]["critic/vf_clipfrac"] > 0
    assert logged[3]["actor/reward_kl_penalty_coeff"] < logged[4]["actor/reward_kl_penalty_coeff"]
    export(run / "global_step_4" / "critic", tmp_path / "trained")
    ours = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "trained")
    for actual, expected in zip(ours.parameters(), critic.parameters(), strict=True):
        assert_equal(actual, expected, 1e-4)
    ours = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    for actual, expected in zip(ours.parameters(), policy.parameters(), strict=True):
        assert_equal(actual, expected, 1e-4)


@pytest.mark.parametrize("reduction", get_args(LossReduction))
def test_n1_the_critics_gradient_depends_on_neither_the_split_nor_the_path(recipe, reduction):
    overrides = [PPO, f"critic.reduction={reduction}", "critic_optimizer.max_grad_norm=null"]
    results, groups = [], None
    for split in (["system.micro_batch_tokens=1000"], ["system.micro_batch_tokens=1"], ["system.path=plain"]):
        with tiny.assembled(recipe, *overrides, *split) as parts:
            groups = groups or parts.groups()
            metrics = parts.roles.critic.update([groups], step=1)
        results.append(
            ([metrics[f"critic/{name}"].value for name in ("vf_loss", "grad_norm")], gradients(parts.roles.critic))
        )
    for figures, gradient in results[1:]:
        assert figures == pytest.approx(results[0][0], rel=1e-5)
        assert_equal(gradient, results[0][1])


def test_n2_the_critic_has_no_dropout_and_a_head_that_follows_the_seed(tmp_path):
    recipe, values = tiny.make_recipe(tmp_path, tiny.make_model("opt", dropout=0.1)), []
    for seed in (1, 1, 2):
        with tiny.assembled(recipe, PPO, f"seed={seed}", "critic.clip=1e-5") as parts:
            values.append(parts.roles.critic.optimizer.parameters["score.weight"].clone())
            groups = parts.groups()
            metrics = parts.roles.critic.update([groups], step=1)
        mean = stack(groups, Column.VALUE)[stack(groups, Column.MASK)].mean().item()
        assert (metrics["critic/vpred_mean"].value, metrics["critic/vf_clipfrac"].value) == (
            pytest.approx(mean, abs=1e-6),
            0,
        )
    assert torch.equal(values[0], values[1])
    assert not torch.equal(values[0], values[2])


def test_n6_nans_in_the_critics_padding_or_gradient_do_no_harm(recipe):
    results = []
    for filler in (0.0, math.nan):
        with tiny.assembled(recipe, PPO, "critic_optimizer.max_skipped_updates=2") as parts:
            critic, groups = parts.roles.critic, parts.groups()
            for group in groups:
                for name in (Column.VALUE, Column.RETURN):
                    group.columns[name].masked_fill_(~group.columns[Column.MASK], filler)
            assert stack(parts.annotate(groups), Column.ADVANTAGE).isfinite().all()
            results.append((critic.update([groups], step=1)["critic/vf_loss"], gradients(critic)))
    assert results[0][0] == results[1][0]
    assert torch.equal(results[0][1], results[1][1])

    before = [parameter.clone() for parameter in critic.optimizer.parameters.values()]
    critic.optimizer.parameters["score.bias"].register_hook(lambda grad: grad * math.nan)
    assert critic.update([groups], step=2)["critic/skipped_updates"].value == 1
    assert all(map(torch.equal, critic.optimizer.parameters.values(), before))
    with pytest.raises(covey.RunError, match=r"critic_optimizer\.max_skipped_updates"):
        critic.update([groups], step=3)


def test_the_policys_schedule_waits_for_the_critic(recipe):
    overrides = [
        PPO,
        "critic.warmup_steps=2",
        "train.steps=4",
        "optimizer.warmup_steps=2",
        "critic_optimizer.warmup_steps=4",
    ]
    steps = tiny.read_metrics(covey.train(recipe, overrides)).values()
    assert [step.get("actor/lr") for step in steps] == [None, None, 0, 5e-4]
    assert [step["critic/lr"] for step in steps] == pytest.approx([0, 2.5e-6, 5e-6, 7.5e-6])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_a_reward_model_lends_the_critic_its_head(recipe, tmp_path, family):
    stored = save_critic(tmp_path / "rm", transformers.AutoModelForSequenceClassification, family)
    with tiny.assembled(recipe, PPO, f"critic.path={tmp_path / 'rm'}") as parts:
        parameters = parts.roles.critic.optimizer.parameters
    assert torch.equal(parameters["score.weight"], stored.score.weight)
    assert parameters["score.bias"] == 0


def test_a_critic_of_another_kind_takes_its_own_path(recipe, tmp_path, capsys):
    tiny.make_model("bloom").save_pretrained(tmp_path / "bloom")
    assert "critic/vf_loss" in tiny.read_metrics(covey.train(recipe, [PPO, f"critic.path={tmp_path / 'bloom'}"]))[2]
    output = capsys.readouterr().out
    assert output.index("on the fast path") < output.index("This critic takes the slower plain path")


def test_a_critic_that_cannot_read_the_policys_ids_is_refused(recipe, tmp_path):
    tiny.make_model(vocab_size=50).save_pretrained(tmp_path / "small")
    with pytest.raises(covey.UserError, match="another vocabulary"):
        covey.train(recipe, [PPO, f"critic.path={tmp_path / 'small'}"])


def test_r6_ppo_without_a_signal_is_warned_of_though_its_critic_makes_advantages(recipe, capsys):
    covey.train(recipe, [PPO, "sampling.n=1", "train.steps=5"], reward=lambda: 0)
    output = capsys.readouterr().out
    assert "no learning signal" in output
    assert "no group baseline" not in output
