"""Ways in which diffusion RL goes wrong without a word. OCR's are in test_image_rewards.py and test_ocr_data.py."""

import itertools
import json

import diffusers
import PIL.Image
import pytest
import torch

import covey
import tiny_pipelines
from covey.diffusion.replay import steps_of
from covey.types import Column, stack
from tiny import assembled

ON_GPU = ("system.device=cuda", "system.dtype=bfloat16")


@pytest.fixture
def recipe(tmp_path):
    return tiny_pipelines.make_recipe(tmp_path)


def noise_of(parts, group):
    """What the sampler added at each trained step of each image."""
    schedule, steps = parts.roles.policy.objective._replay.schedule, steps_of(group)
    scale = (schedule.std(steps) * schedule.delta(steps).sqrt())[..., None, None, None]
    return (torch.stack([s.latents[1:] for s in group.samples]) - group.columns[Column.SAMPLER_MEAN]) / scale


@pytest.mark.parametrize(
    "machine",
    [
        pytest.param((), id="float32"),
        pytest.param(("system.dtype=bfloat16",), id="bfloat16"),
        pytest.param(ON_GPU, id="gpu", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("sampler_images", [8, 2, 1])
def test_f1_every_ratio_starts_inside_a_clip_of_1e_5(recipe, machine, sampler_images):
    sizes = ("sampling.n=8", f"system.sampler_images={sampler_images}", "system.micro_batch_images=2")
    adapter = ("lora.rank=4", "lora.targets=[to_q, to_v, add_k_proj, img_mlp.net.2]", "system.recompute=true")
    with assembled(recipe, "diffusion.clip=1e-5", "optimizer.lr=0", *adapter, *sizes, *machine) as parts:
        policy = parts.roles.policy
        for name, state in policy.optimizer.state.items():  # as it would be later in a run
            state.master.copy_(
                0.05 * torch.randn(state.master.shape, generator=torch.Generator().manual_seed(len(name)))
            )
        policy.restore(policy.state().values)
        groups = parts.groups()
        replayed = stack(policy.annotate(groups), Column.OLD_LOGPROB)
        minibatches = parts.plan.cut(groups, 1)
        metrics = policy.update(minibatches, 1)

    assert len(minibatches) == 2  # the second's ratio is not 1 by construction
    assert metrics["actor/pg_clipfrac"].value == 0
    assert metrics["actor/grad_norm"].value > 0
    deviations = {name: stat.value for name, stat in metrics.items() if name.startswith("actor/ratio_deviation/step_")}
    assert deviations == {f"actor/ratio_deviation/step_{step}": 0 for step in range(3)}
    sampled = stack(groups, Column.SAMPLER_LOGPROB)
    assert sampled.dtype == replayed.dtype == groups[0].samples[0].latents.dtype == torch.float32
    if sampler_images >= 2:  # trained steps have the trainer's shapes, so they agree to the last bit
        assert torch.equal(replayed, sampled)
        assert metrics["perf/replayed_images"].value == 0
    else:  # in bf16, other shapes can round by more than the clip, which is why there is an old pass
        assert (replayed - sampled).abs().max() < (1e-3 if machine else 1e-5)
        assert metrics["perf/replayed_images"].value > 0


def test_f1_a_deviation_of_1e_7_shows_in_the_log(recipe, capsys):
    run = covey.train(recipe, ["optimizer.lr=1e-6", "train.steps=1"])
    logged = json.loads((run / "metrics.jsonl").read_text())["data"]
    name, deviation = max(((k, v) for k, v in logged.items() if "ratio_deviation" in k), key=lambda item: item[1])
    assert 0 < deviation < 1e-5
    assert f"{name}:{deviation} " in capsys.readouterr().out


def test_f2_an_image_does_not_depend_on_the_prompts_beside_it_or_on_padding(recipe, tmp_path):
    short, long = tiny_pipelines.PROMPTS[1:3]
    recipe["data"]["train_files"] = tiny_pipelines.write_prompts(tmp_path / "two.jsonl", [short, long])
    with assembled(recipe) as parts:
        draws, family = parts.plan.draws(1), parts.roles.policy.objective._replay.denoiser.family
        (alone,), (_, beside) = parts.sample(draws[:1]), parts.sample(draws[::-1])
        replayed = parts.roles.policy.annotate(parts.sample(draws))[0].columns[Column.OLD_LOGPROB]
        schedule = parts.roles.policy.objective._replay.schedule
    latents = torch.stack([sample.latents for sample in alone.samples])
    assert torch.equal(latents, torch.stack([sample.latents for sample in beside.samples]))
    assert torch.equal(alone.columns[Column.SAMPLER_LOGPROB], beside.columns[Column.SAMPLER_LOGPROB])
    assert torch.equal(alone.columns[Column.SAMPLER_LOGPROB], replayed)

    # covey never pads. The stock model, with the same text padded to 256, gives the same log-probabilities.
    stock, steps = diffusers.DiffusionPipeline.from_pretrained(recipe["model"]["path"]), steps_of(alone)[:, 0]

    def padded_velocity(words):
        states = stock.encode_prompt([words] * 4)[0]
        mask = (torch.arange(256) < states.shape[1]).expand(4, -1)
        states = torch.nn.functional.pad(states, (0, 0, 0, 256 - states.shape[1]))
        tokens = stock._pack_latents(latents[:, 0], 4, 4, 4, 6)
        packed = stock.transformer(tokens, states, mask, schedule.sigmas[steps], [[(1, 2, 3)]] * 4).sample
        return stock._unpack_latents(packed, 32, 48, 8)[:, :, 0]

    velocity = family.guide(padded_velocity(short), padded_velocity(" "), 2)
    logprob = schedule.transition(steps, latents[:, 0], velocity).logprob(latents[:, 1])
    torch.testing.assert_close(logprob, replayed[:, 0], atol=1e-4, rtol=0)


def test_f2_each_image_has_its_own_prompt_negative_prompt_and_reward(recipe, tmp_path):
    rows = [{"prompt": "a" * n, "negative_prompt": "b" * (9 - n), "extra_info": {"n": n}} for n in (3, 1, 4, 2)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe["data"]["train_files"] = str(tmp_path / "rows.jsonl")

    def reward(solution_image, extra_info):
        return extra_info["n"] + solution_image.sum().item() / 2**21

    with assembled(recipe, "train.prompts_per_step=4", "system.sampler_images=3", reward=reward) as parts:
        groups = parts.groups()
    around = len(groups[0].samples[0].prompt.positive.states) - 3
    for group, n in zip(groups, (3, 1, 4, 2), strict=True):
        for sample, score in zip(group.samples, group.scores, strict=True):
            assert (len(sample.prompt.positive.states), len(sample.prompt.negative.states)) == (
                around + n,
                around + 9 - n,
            )
            assert score.value == reward(sample.pixels, {"n": n})


@pytest.mark.parametrize("sde", ["sde", "cps", "dance_sde"])
def test_f3_the_trainer_replays_the_samplers_schedule_and_validation_is_the_stock_pipeline(recipe, sde):
    recipe["data"] |= {"val_files": recipe["data"]["train_files"], "max_val_rows": 1}
    recipe["denoising"] = {"height": 32, "width": 48, "steps": 10, "guidance": 4, "sde": sde, "noise_level": 0.8}
    with assembled(recipe, "val_denoising.steps=50", "sampling.n=2", "lora.rank=2", "lora.targets=[to_q]") as parts:
        sampler, draws, decoded = parts.roles.sampler, parts.plan.draws(1)[:1], []
        (before,) = parts.roles.policy.annotate(parts.sample(draws))
        with sampler._vae.decoder.register_forward_hook(lambda _, inputs, output: decoded.append(output[:, :, 0])):
            (validation,) = parts.sample(parts.plan.validation_draws())
        (after,) = parts.sample(draws)

    sampled = before.columns[Column.SAMPLER_LOGPROB]
    assert sampled.shape == (2, 9)
    assert sampled.isfinite().all()  # on the first step too, whose noise fraction is 1
    assert torch.equal(sampled, before.columns[Column.OLD_LOGPROB])
    assert torch.equal(sampled, after.columns[Column.SAMPLER_LOGPROB])

    stock = diffusers.DiffusionPipeline.from_pretrained(recipe["model"]["path"])
    settings = {"true_cfg_scale": 4, "height": 32, "width": 48, "num_inference_steps": 50, "output_type": "pt"}
    (expected,) = stock(tiny_pipelines.PROMPTS[0], " ", generator=torch.Generator().manual_seed(42), **settings).images
    torch.testing.assert_close((decoded[0][0] / 2 + 0.5).clamp(0, 1), expected, atol=1e-4, rtol=0)
    assert (validation.samples[0].pixels - 255 * expected).abs().max() < 0.53


def test_f4_every_image_has_its_own_noise_and_a_rerun_has_the_same(recipe, tmp_path):
    one = tiny_pipelines.write_prompts(tmp_path / "one.jsonl", tiny_pipelines.PROMPTS[:1])
    recipe["data"] = {"train_files": one, "val_files": one}

    def noises(*overrides):
        with assembled(recipe, "train.prompts_per_step=1", "denoising.window=null", *overrides) as parts:
            found, pictures = [], []
            for step in (1, 2):
                (group,) = parts.groups(step)
                first = torch.stack([sample.latents[:1] for sample in group.samples])
                found.append(torch.cat([first, noise_of(parts, group)], 1))
                parts.roles.policy.update([[group]], step)
                parts.roles.sampler.load(parts.roles.policy.weights())
                pictures.append(parts.sample(parts.plan.validation_draws())[0].samples[0].pixels)
        return torch.cat(found), pictures

    found, pictures = noises("optimizer.lr=0", "val_denoising.noise_level=0.5")
    assert found.shape[:2] == (8, 4)
    assert all((a - b).abs().mean() > 0.5 for a, b in itertools.combinations(found.flatten(0, 1), 2))
    assert found.std() == pytest.approx(1, abs=0.05)
    assert torch.equal(*pictures)
    torch.testing.assert_close(noises("system.micro_batch_images=2")[0], found, atol=1e-4, rtol=0)
    assert not torch.allclose(noises("seed=1")[0], found, atol=0.1)


def test_windows_and_first_latents_are_shared_only_when_asked(recipe):
    def starts_and_latents(*overrides):
        with assembled(recipe, "sampling.n=8", "denoising.window=1", *overrides) as parts:
            groups = parts.groups(1)
            parts.roles.policy.update([groups], 1)
            parts.roles.sampler.load(parts.roles.policy.weights())
            starts = [{s.first_step for g in step for s in g.samples} for step in (groups, parts.groups(2))]
        return starts, [len({s.latents[0].sum().item() for s in g.samples if s.first_step == 0}) for g in groups]

    assert starts_and_latents("denoising.shared_noise=true") == ([{0, 1, 2}] * 2, [1, 1])
    assert starts_and_latents("denoising.window_start=progressive", "denoising.window_every=2") == ([{0}, {1}], [8, 8])


def test_f6_a_run_shows_its_pictures_its_drift_and_a_score_that_it_does_not_train_on(recipe, tmp_path):
    recipe["data"] |= {"val_files": recipe["data"]["train_files"], "max_val_rows": 2}
    recipe["validation"], recipe["run"]["dump_samples"] = {"every": 1}, False
    plain = covey.train(recipe, [f"run.dir={tmp_path / 'plain'}"])
    parts = {"size": {"function": "jpeg"}, "ocr": {"function": "ocr", "weight": 0, "options": {"detect": False}}}
    run = covey.train(recipe | {"reward": {"parts": parts, "workers": 1}}, ["diffusion.log_kl=true"])

    for step in range(3):
        lines = [json.loads(line) for line in (run / "validation" / f"{step}.jsonl").read_text().splitlines()]
        assert [line["gts"] for line in lines] == ["Open Late", "Hi"]
        for row, line in enumerate(lines):
            assert line["output"] == str(run / "validation" / str(step) / f"{row}.jpg")
            assert PIL.Image.open(line["output"]).size == (48, 32)
            assert isinstance(line["ocr/transcription"], str)
            assert line["score"] == line["size"]
    _, first, second = (json.loads(line)["data"] for line in (run / "metrics.jsonl").read_text().splitlines())
    assert first["actor/reference_kl"] == 0 < second["actor/reference_kl"]
    assert "reward/ocr/mean" in second
    weights = "model/transformer/diffusion_pytorch_model.safetensors"
    assert (run / weights).read_bytes() == (plain / weights).read_bytes()
