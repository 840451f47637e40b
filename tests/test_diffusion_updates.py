"""The trainer's savings against a plain loop that takes none: stock modules, padded batches and torch's AdamW."""

import asyncio
import copy
import itertools
import math
from dataclasses import replace

import diffusers
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import covey
import tiny_pipelines
from covey import devices
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.memory import PassPlan, Workload, even_batch_size, plan_passes
from covey.errors import RunError
from covey.training.memory import GIB
from covey.types import Column, Score, Weights, stack
from tiny import assembled

GUIDANCE, NOISE_LEVEL, CLIP = 2, 1.0, 1e-4
LORA = ("lora.rank=4", "lora.targets=[to_q, to_k, add_v_proj, img_mlp.net.2]")


@pytest.fixture
def recipe(tmp_path):
    recipe = tiny_pipelines.make_recipe(tmp_path)
    # With Adam's usual epsilon, rounding would decide the direction of the smallest gradients.
    return recipe | {"train": {"prompts_per_step": 4, "prompts_per_update": 2}, "optimizer": {"lr": 3e-2, "eps": 1e-3}}


def trained(parts):
    return {name: weight.detach().clone() for name, weight in parts.roles.policy.optimizer.parameters.items()}


def plain_step(pipeline, model, samples, position):
    """The mean, the log-probability and `s` of one step of each image, with every prompt in one padded batch."""
    pack, sigmas = pipeline._pack_latents, pipeline.scheduler.sigmas
    x, y = (
        pack(torch.stack([s.latents[at] for s in samples]), len(samples), 4, 4, 6) for at in (position, position + 1)
    )
    steps = torch.tensor([sample.first_step + position for sample in samples])

    def velocity(prompts):
        with torch.no_grad():
            states, mask = pipeline.encode_prompt(prompts)
        return model(x, states, mask, sigmas[steps], [[(1, 2, 3)]] * len(x)).sample

    positive = velocity([sample.text.split("user\n")[1].split("<|im_end|>")[0] for sample in samples])
    negative = velocity([" "] * len(samples))
    guided = negative + GUIDANCE * (positive - negative)
    v = guided * positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
    sigma, delta = sigmas[steps, None, None], (sigmas[steps] - sigmas[steps + 1])[:, None, None]
    s = NOISE_LEVEL * (sigma / (1 - torch.where(steps[:, None, None] == 0, sigmas[1], sigma))).sqrt()
    mean, k = x - delta * (v + s**2 * (x + (1 - sigma) * v) / (2 * sigma)), s * delta.sqrt()
    return mean, (-((y - mean) ** 2) / (2 * k**2) - k.log() - math.log(2 * math.pi) / 2).mean((1, 2)), s


def plain_updates(recipe, start, minibatches, kl_coef):
    """The final weights, and the mean gradient norm."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(recipe["model"]["path"])
    pipeline.set_progress_bar_config(disable=True)
    pipeline("x", height=32, width=48, num_inference_steps=4, true_cfg_scale=1, output_type="latent")  # sets the sigmas
    model, reference = pipeline.transformer, copy.deepcopy(pipeline.transformer)
    if targets := sorted({name.partition(".lora_")[0] for name in start if ".lora_" in name}):
        import peft

        model.add_adapter(peft.LoraConfig(r=4, lora_alpha=16, target_modules=targets))
    model.load_state_dict(start, strict=False)
    old, weights = copy.deepcopy(model), [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, norms = torch.optim.AdamW(weights, lr=3e-2, eps=1e-3), []
    for groups in minibatches:
        samples, advantage = [s for group in groups for s in group.samples], stack(groups, Column.ADVANTAGE)[:, 0]
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        for position in range(2):
            mean, logprob, s = plain_step(pipeline, model, samples, position)
            with torch.no_grad():
                old_logprob = plain_step(pipeline, old, samples, position)[1]
                reference_mean = plain_step(pipeline, reference, samples, position)[0]
            ratio = (logprob - old_logprob).exp()
            loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()
            ((loss + kl_coef * ((mean - reference_mean) ** 2 / (2 * s**2)).mean()) / 2).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(weights, 1.0).item())
        optimizer.step()
    return {name: weight for name, weight in model.named_parameters() if name in start}, sum(norms) / len(norms)


@pytest.mark.parametrize(
    ("overrides", "kl_coef", "tied", "num_replayed"),
    [
        ((), 0, [3], 0),
        ((*LORA, "system.recompute=true", "system.micro_batch_images=3", "train.passes=2"), 0.5, [], 0),
        ((*LORA, "system.sampler_images=4", "system.micro_batch_images=2"), 0, [], 0),
        ((*LORA, "system.sampler_images=2", "system.micro_batch_images=4"), 0, [], 8),
        (LORA, 0, [2, 3], 0),  # a mini-batch with nothing to learn, on which AdamW's momentum still moves the weights
        (LORA, 0, [0, 1], 8),  # and none on which to check the sampler
    ],
)
def test_a_step_equals_the_plain_one(recipe, overrides, kl_coef, tied, num_replayed):
    with assembled(recipe, *overrides, f"algorithm.kl_coef={kl_coef}") as parts:
        groups = parts.sample(parts.plan.draws(1))
        groups = [replace(g, scores=[Score(-0.0044)] * 4) if index in tied else g for index, g in enumerate(groups)]
        start, minibatches = trained(parts), parts.plan.cut(parts.annotate(groups), step=1)
        metrics, found = parts.roles.policy.update(minibatches, 1), trained(parts)

    expected, norm = plain_updates(recipe, start, minibatches, kl_coef)
    assert metrics["actor/grad_norm"].value == pytest.approx(norm, rel=1e-3)
    assert max((found[name] - start[name]).abs().max() for name in start) > 1e-3
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    assert metrics["perf/skipped_images"].value == 4 * len(tied)
    assert metrics["perf/replayed_images"].value == num_replayed


def test_a_sampler_that_differs_from_the_trainer_is_not_trusted(recipe):
    with assembled(recipe, "optimizer.lr=0") as parts:
        groups = [
            g.with_columns({Column.SAMPLER_LOGPROB: g.columns[Column.SAMPLER_LOGPROB] + 0.01}) for g in parts.groups()
        ]
        metrics = parts.roles.policy.update(parts.plan.cut(groups, 1), 1)
    assert metrics["perf/replayed_images"].value == 8
    assert metrics["actor/ratio_min"].value == metrics["actor/ratio_max"].value == 1
    assert metrics["rollout_corr/logprob_abs_diff_max"].value == pytest.approx(0.01, rel=1e-3)


def test_the_sampler_is_trusted_only_for_what_the_steps_own_weights_drew(recipe):
    with assembled(recipe) as parts:
        policy, stale = parts.roles.policy, parts.groups(2)
        policy.update(parts.plan.cut(parts.groups(1), 1), 1)
        parts.roles.sampler.load(policy.weights())
        fresh = parts.groups(2)
        metrics = policy.update([[stale[0], fresh[1]], [stale[2], fresh[3]]], 2)
    assert metrics["perf/replayed_images"].value == 4
    assert metrics["rollout_corr/logprob_abs_diff_max"].value > 0


def test_a_paused_sampler_draws_with_the_next_weights_in_the_batchs_own_window(recipe):
    async def draw_across_a_pause(sampler, draws, weights):
        tasks = [asyncio.create_task(sampler.sample(draw)) for draw in draws]
        await tasks[0]
        sampler.pause()
        forwards = []
        sampler._denoiser.transformer.register_forward_hook(lambda *_: forwards.append(None))
        await asyncio.sleep(0.3)
        assert not forwards
        sampler.load(weights)
        groups = await asyncio.gather(*tasks)
        sampler.pause()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sampler.sample(draws[0]), 0.1)
        return groups

    window = "denoising.window_start=progressive", "denoising.window_every=1", "denoising.window=1"
    with assembled(recipe, "train.max_lag=1", *window) as parts:
        sampler, weights = parts.roles.sampler, Weights(1, parts.roles.policy.weights().tensors)
        groups = asyncio.run(draw_across_a_pause(sampler, parts.plan.draws(1) + parts.plan.draws(2), weights))
        sampler._thread.submit(int).result(timeout=60)  # the cancelled draw has let go of it
    versions = [group.columns[Column.VERSION].unique().item() for group in groups]
    assert versions == sorted(versions)
    assert (versions[0], versions[-1]) == (0, 1)
    assert [group.samples[0].first_step for group in groups] == [1] * 4 + [2] * 4


def test_a_group_that_lost_an_image_is_replayed_in_its_new_shape(recipe):
    with assembled(recipe, "optimizer.lr=0") as parts:
        first, second, third, fourth = parts.sample(parts.plan.draws(1))
        groups = parts.annotate([first, second.select([]), third.select([0, 1, 3]), fourth])
        metrics = parts.roles.policy.update(parts.plan.cut(groups, 1), 1)
    assert metrics["perf/replayed_images"].value == 3
    assert metrics["actor/ratio_min"].value == metrics["actor/ratio_max"].value == 1


@pytest.mark.parametrize("bypass", [False, True])
def test_a_rejected_step_has_no_weight_and_stays_in_the_count(recipe, bypass):
    def norm(correction, shift, keep_advantage=1):
        with assembled(recipe, "optimizer.lr=0", "train.prompts_per_update=4", *correction) as parts:
            first, *rest = parts.sample(parts.plan.draws(1))
            first = first.with_columns({Column.SAMPLER_LOGPROB: first.columns[Column.SAMPLER_LOGPROB] + shift})
            first, *rest = parts.annotate([first, *rest])
            first = first.with_columns({Column.ADVANTAGE: first.columns[Column.ADVANTAGE] * keep_advantage})
            return parts.roles.policy.update([[first, *rest]], 1)["actor/grad_norm"].value

    rejecting = norm([f"correction.bypass={bypass}", "correction.reject={seq_mean_k1: [0.5, 2]}"], shift=1)
    assert rejecting == pytest.approx(norm([], shift=0, keep_advantage=0), rel=1e-5)


def test_importance_weights_scale_the_gradient(recipe):
    def norm(*overrides):
        with assembled(recipe, "optimizer.lr=0", *overrides) as parts:
            groups = parts.sample(parts.plan.draws(1))
            groups = [g.with_columns({Column.SAMPLER_LOGPROB: g.columns[Column.SAMPLER_LOGPROB] + 0.1}) for g in groups]
            return parts.roles.policy.update([parts.annotate(groups)], 1)["actor/grad_norm"].value

    assert norm("correction.weights=sequence") == pytest.approx(math.exp(-2 * 0.1) * norm(), rel=1e-4)


@pytest.mark.parametrize("method", ["grpo_guard", "flow_dppo", "nft"])
def test_the_size_of_a_pass_changes_only_rounding(recipe, method):
    def weights_after(*overrides):
        with assembled(recipe, *LORA, f"diffusion.method={method}", "algorithm.kl_coef=0.1", *overrides) as parts:
            groups = [replace(g, scores=[*map(Score, (0, 3, 1, 2))]) for g in parts.sample(parts.plan.draws(1))]
            parts.roles.policy.update(parts.plan.cut(parts.annotate(groups), 1), 1)
            return trained(parts)

    expected = weights_after()
    assert any(weight.any() for name, weight in expected.items() if "lora_B" in name)
    found = weights_after("system.micro_batch_images=3", "system.sampler_images=1", "system.recompute=true")
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def test_nfts_old_policy_draws_the_images_and_follows_when_it_is_due(recipe):
    with assembled(recipe, *LORA, "diffusion.method=nft", "nft.decay=0.75", "nft.update_every=2") as parts:
        policy, start, groups = parts.roles.policy, trained(parts), parts.groups()
        policy.update([groups], 1)
        torch.testing.assert_close(policy.state().tensors["old_policy"], start, atol=0, rtol=0)
        assert torch.equal(parts.groups()[0].samples[0].latents, groups[0].samples[0].latents)
        policy.update([groups], 2)
        expected = {name: 0.75 * start[name] + 0.25 * weight for name, weight in trained(parts).items()}
        torch.testing.assert_close(policy.state().tensors["old_policy"], expected)
        assert not torch.equal(parts.groups()[0].samples[0].latents, groups[0].samples[0].latents)


def test_the_plan_is_the_quickest_that_fits():
    def plan(free_gib, may_shrink=True, recompute=None, gib_per_image=7.7):
        return plan_passes(Workload(16, 1024, gib_per_image * GIB, 60), free_gib * GIB, 8, may_shrink, recompute)

    assert plan(200) == PassPlan(8, 0)
    assert plan(200, recompute=True) == PassPlan(8, 60)
    assert plan(41) == PassPlan(4, 0)  # smaller passes cost nothing while they keep the device busy
    assert plan(41, may_shrink=False).num_recomputed > 30
    assert plan(20).batch_size == plan(30).batch_size == 4  # and below that, recomputing costs less
    assert 0 < plan(30).num_recomputed < plan(20).num_recomputed < 60
    assert plan(5).batch_size == 2
    assert plan(5, may_shrink=False) == PassPlan(8, 60)
    assert plan(25, recompute=False) == PassPlan(2, 0)
    assert plan(0) == PassPlan(1, 60)
    assert [even_batch_size(18, most) for most in (0, 8, 9, 100)] == [1, 6, 9, 18]


def test_only_trained_steps_are_sampled_in_the_trainers_batches(recipe):
    def sampled(*overrides):
        with assembled(recipe, "sampling.n=6", "denoising.steps=6", "optimizer.lr=0", *overrides) as parts:
            passes, transformer = [], parts.roles.sampler._denoiser.transformer
            transformer.proj_out.register_forward_hook(lambda _, __, out: passes.append((len(out), out.requires_grad)))
            groups = parts.groups()
            metrics = parts.roles.policy.update(parts.plan.cut(groups, 1), 1)
        assert metrics["perf/replayed_images"].value == metrics["rollout_corr/logprob_abs_diff_max"].value == 0
        assert sum(size for size, _ in passes) == 4 * 6 * 6 * 2  # no step is taken twice
        return [sample for group in groups for sample in group.samples], passes

    found, passes = sampled("system.micro_batch_images=2")
    assert [size for size, is_trainers in passes if is_trainers] == [2] * (4 * 3 * 2 * 2)
    assert max(size for size, _ in passes) == 6
    assert len({sample.first_step for sample in found[:6]}) > 1
    one_by_one, _ = sampled("system.micro_batch_images=1", "system.sampler_images=1")
    for sample, alone in zip(found, one_by_one, strict=True):
        torch.testing.assert_close(sample.latents, alone.latents, atol=1e-4, rtol=0)
        assert (sample.pixels.int() - alone.pixels).abs().max() <= 1


def run_out_of_memory(parts, backward_passes):
    """Those backward passes fail in the first block, when the later blocks' gradients are in the sums already."""
    numbers, weights = itertools.count(), parts.roles.policy.optimizer.parameters

    def fail(_):
        if next(numbers) in backward_passes:
            raise torch.OutOfMemoryError("out of memory")

    next(weight for name, weight in weights.items() if "blocks.0.attn.to_q.lora_B" in name).register_hook(fail)


def after_a_step(recipe, overrides, failures=()):
    with assembled(recipe, *LORA, *overrides) as parts:
        run_out_of_memory(parts, failures)
        groups = [replace(g, scores=[*map(Score, (0, 3, 1, 2))]) for g in parts.sample(parts.plan.draws(1))]
        metrics = parts.roles.policy.update(parts.plan.cut(parts.annotate(groups), 1), 1)
        return trained(parts), metrics


@pytest.mark.parametrize(("method", "failures"), [("flow_grpo", {1, 7}), ("nft", {1, 12}), ("dpo", {1, 5})])
def test_running_out_of_memory_recomputes_more_and_changes_no_bit(recipe, caplog, method, failures):
    expected, plain = after_a_step(recipe, [f"diffusion.method={method}"])
    found, metrics = after_a_step(recipe, [f"diffusion.method={method}"], failures)  # once in each mini-batch
    assert "recompute 2 of 2 blocks" in caplog.text
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert all(metrics[name] == stat for name, stat in plain.items() if name.startswith("actor/"))


def test_a_pass_that_must_shrink_gets_its_old_policy_in_the_new_shape(recipe, caplog):
    correction = ["correction.weights=token"]  # so that there is an old policy already, in the old shape
    expected, _ = after_a_step(recipe, correction)
    found, metrics = after_a_step(recipe, [*correction, "system.recompute=true"], {1})
    assert "Passes hold 2 images" in caplog.text
    assert metrics["perf/replayed_images"].value == 8
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def test_the_sampler_follows_a_pass_that_shrank(recipe):
    with assembled(recipe, *LORA, "system.recompute=false") as parts:
        run_out_of_memory(parts, {0})
        policy, steps = parts.roles.policy, []
        for step in (1, 2):
            steps.append(policy.update(parts.plan.cut(parts.groups(step), step), step))
            parts.roles.sampler.load(policy.weights())
    assert [metrics["perf/replayed_images"].value for metrics in steps] == [8, 0]


@pytest.mark.parametrize("overrides", [(), ("system.recompute=false", "system.micro_batch_images=4")])
def test_running_out_of_memory_with_nothing_left_to_give_up_is_an_error(recipe, overrides):
    with pytest.raises(torch.OutOfMemoryError):
        after_a_step(recipe, overrides, range(1 if overrides else 100))


def test_running_out_of_memory_while_drawing_names_the_setting_that_helps(recipe, monkeypatch):
    infer = Denoiser.infer

    def two_at_most(self, latents, *others):
        if len(latents) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return infer(self, latents, *others)

    monkeypatch.setattr(Denoiser, "infer", two_at_most)
    with pytest.raises(RunError, match=r"system\.sampler_images"):
        covey.train(recipe, ["system.micro_batch_images=1"])
    with assembled(recipe, "system.sampler_images=2") as parts:
        assert parts.groups()


@pytest.mark.gpu
def test_compiled_blocks_agree_with_the_sampler_and_are_never_compiled_again(recipe, tmp_path):
    tiny_pipelines.qwen_image(num_layers=3).save_pretrained(recipe["model"]["path"])
    prompts = tiny_pipelines.write_prompts(tmp_path / "lengths.jsonl", [f'"{"a" * n}"' for n in range(1, 9)])
    recipe["data"] |= {"train_files": prompts, "val_files": prompts, "max_val_rows": 1}
    recipe["train"], recipe["system"] = {"prompts_per_step": 2, "prompts_per_update": 1}, {"device": "cuda"}
    torch.compiler.reset()
    with assembled(recipe, *LORA, "system.micro_batch_images=2") as parts:
        compiled, policy = torch._dynamo.utils.counters["stats"]["unique_graphs"], parts.roles.policy
        run_out_of_memory(parts, {5})
        for step in range(1, 5):  # these meet a text of every length modulo 8
            metrics = policy.update(parts.plan.cut(parts.groups(step), step), step)
            assert metrics["perf/replayed_images"].value == metrics["rollout_corr/logprob_abs_diff_max"].value == 0
            parts.roles.sampler.load(policy.weights())
        parts.sample(parts.plan.validation_draws())
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compiled
        assert all(weight.is_pinned() for weight in parts.roles.sampler._encoder.models[0].parameters())


def test_utilisation_counts_the_operations_that_torch_counts(recipe):
    # The last block's text gets no gradient, which the count passes over, so there must be several blocks.
    tiny_pipelines.qwen_image(num_layers=8).save_pretrained(recipe["model"]["path"])
    with assembled(recipe, "train.prompts_per_step=1", "train.prompts_per_update=1", "denoising.window=1") as parts:
        minibatches = parts.plan.cut(parts.groups(), 1)
        with FlopCounterMode(display=False) as counter:
            metrics = parts.roles.policy.update(minibatches, 1)
    seconds, peak = metrics["timing_s/update_actor"].value, devices.peak_flops(torch.device("cpu"), torch.float32)
    assert metrics["perf/mfu/actor"].value * seconds * peak == pytest.approx(counter.get_total_flops(), rel=0.08)
