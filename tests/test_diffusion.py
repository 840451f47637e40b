"""Diffusion runs from end to end, on tiny pipelines of the real classes."""

import io
import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.torch
import torch

import covey
import tiny_pipelines
from covey import commands
from covey.data.rows import read_dataset
from covey.diffusion.adapters import FILE, read_adapter
from covey.diffusion.families import family_of
from covey.diffusion.pairs import Pairs
from covey.diffusion.source import Source
from covey.export import export
from covey.recipe import load_recipe
from covey.recipe.data import DataSettings
from covey.run.storage import Checkpoint
from tiny import assembled

LORA = ("lora.rank=4", "lora.alpha=32", "lora.init=gaussian", "lora.targets=[to_q, to_v, to_out.0]")
VARIANTS = {
    "flow_grpo": ("denoising.sde=cps", "algorithm.kl_coef=0.01"),
    "flow_dppo": ("diffusion.method=flow_dppo",),
    "grpo_guard": ("diffusion.method=grpo_guard",),
    "mix_grpo": ("denoising.window_start=step",),
    "dance_grpo": ("denoising.sde=dance_sde", "denoising.shared_noise=true"),
    "nft": ("diffusion.method=nft", "nft.decay=0.5", "nft.timestep_share=0.5", "algorithm.kl_coef=0.01"),
    "dpo": ("diffusion.method=dpo", "diffusion.dpo_beta=100"),
}


@pytest.fixture
def recipe(tmp_path):
    return tiny_pipelines.make_recipe(tmp_path)


def logged(run):
    return [json.loads(line)["data"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def stored(run, step):
    return Checkpoint.open(run / f"global_step_{step}").read("actor", "model")


def stock_pipeline(path):
    index = json.loads((path / "model_index.json").read_text())
    absent = {name: None for name, entry in index.items() if entry == [None, None]}
    return diffusers.DiffusionPipeline.from_pretrained(path, **absent)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param((), id="flow_grpo"),
        pytest.param(("diffusion.method=nft", "nft.timestep_share=0.5"), id="nft"),
        pytest.param(("diffusion.method=dpo", "diffusion.dpo_beta=5"), id="dpo"),
        pytest.param(("system.device=cuda", "lora.rank=8", "optimizer.lr=1e-2"), id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_the_reward_rises(recipe, overrides):
    pipeline = tiny_pipelines.qwen_image()
    for name, weight in pipeline.vae.decoder.named_parameters():  # so that a latent's level reaches the picture's
        if name.endswith(("conv2.weight", "proj.weight")):
            weight.data.zero_()
        elif "resample" in name and weight.ndim == 4:
            weight.data = weight.data.mean((2, 3), keepdim=True).expand_as(weight).contiguous()
    pipeline.save_pretrained(recipe["model"]["path"])
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    recipe["denoising"]["guidance"], recipe["optimizer"]["lr"] = 1, 1e-2
    recipe["train"] = {"prompts_per_step": 2, "steps": 15}
    run = covey.train(recipe, ["sampling.n=8", "validation.n=4", *overrides], reward=tiny_pipelines.brightness)
    before, *_, after = (step.get("val-core/default/acc/mean@4") for step in logged(run))
    assert after > before + 0.05


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *(("qwen_image", v) for v in VARIANTS),
        ("sd3", "flow_grpo"),
        ("sd3", "dpo"),
        ("wan", "dance_grpo"),
        ("wan", "nft"),
    ],
)
def test_every_variant_and_family_trains_and_resumes_as_if_unbroken(tmp_path, family, variant):
    recipe, overrides = tiny_pipelines.make_recipe(tmp_path, family), [*VARIANTS[variant], *LORA, "checkpoint.every=1"]
    run = covey.train(recipe, overrides)
    assert [step["actor/grad_norm"] > 0 and not step["actor/skipped_updates"] for step in logged(run)] == [True, True]
    first, unbroken, dump = stored(run, 1), stored(run, 2), (run / "samples" / "2.jsonl").read_text()
    assert any(not torch.equal(first[name], unbroken[name]) for name in first)

    shutil.rmtree(run / "global_step_2")
    (run / "samples" / "2" / "left-over.jpg").touch()
    covey.train(recipe, [*overrides, f"checkpoint.resume={run / 'global_step_1'}"])
    torch.testing.assert_close(stored(run, 2), unbroken, atol=0, rtol=0)
    assert (run / "samples" / "2.jsonl").read_text() == dump
    assert len(list((run / "samples" / "2").iterdir())) == 8
    if family == "wan":
        import imageio_ffmpeg

        assert imageio_ffmpeg.count_frames_and_secs(run / "samples" / "2" / "0.mp4")[0] == 5


@pytest.mark.parametrize("family", tiny_pipelines.PIPELINES)
@pytest.mark.parametrize("adapter", [(), LORA], ids=["full", "lora"])
def test_a_stock_pipeline_loads_what_was_trained(tmp_path, family, adapter):
    recipe = tiny_pipelines.make_recipe(tmp_path, family)
    overrides = [*adapter, "checkpoint.every=1", "train.steps=1", "optimizer.lr=1e-2", "checkpoint.export=true"]
    run = covey.train(recipe, overrides)
    with assembled(recipe, *overrides) as parts:
        policy, sample = parts.roles.policy, parts.groups()[0].samples[0]
        denoiser, inputs = (
            policy.objective._replay.denoiser,
            (sample.latents[:1], torch.ones(1), sample.prompt.positive),
        )
        untrained = denoiser.family.velocity(denoiser.transformer, *inputs)
        Checkpoint.open(run / "global_step_1").load_into("actor", policy.state())
        expected = denoiser.family.velocity(denoiser.transformer, *inputs)
    assert (expected - untrained).abs().max() > 1e-3

    export(run, tmp_path / "alone")
    export(run, tmp_path / "merged", "merged")
    own = run / "global_step_1" / "actor" / ("lora_adapter" if adapter else "huggingface")
    for folder in (run / "model", own, tmp_path / "alone", tmp_path / "merged"):
        if adapter and folder.name != "merged":
            pipeline = stock_pipeline(tmp_path / "pipeline")
            pipeline.load_lora_weights(folder)
        else:
            pipeline = stock_pipeline(folder)
        torch.testing.assert_close(denoiser.family.velocity(pipeline.transformer, *inputs), expected, atol=1e-5, rtol=0)


def test_a_run_saved_in_format_1_still_resumes_and_exports(tmp_path, monkeypatch):
    """`stored/format-1-diffusion` was written by the release that brought diffusion in. Never write it again."""
    shutil.copytree(Path(__file__).with_name("stored") / "format-1-diffusion", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    export(tmp_path / "run", tmp_path / "merged", "merged")
    assert isinstance(stock_pipeline(tmp_path / "merged"), diffusers.QwenImagePipeline)
    expected, found = logged(tmp_path / "run")[1], logged(covey.train("run/recipe.yaml"))[1]
    for name in ("actor/grad_norm", "actor/old_deviate", "actor/total_loss", "critic/score/mean"):
        assert found[name] == pytest.approx(expected[name], rel=1e-2)
    assert found["timing_s/step"] != expected["timing_s/step"]


def test_an_export_is_rounded_when_asked_and_refuses_a_changed_base(recipe, tmp_path):
    run = covey.train(recipe, [*LORA, "checkpoint.every=1", "train.steps=1"])
    export(run, tmp_path / "small", "merged", "bfloat16")
    weights = safetensors.torch.load_file(tmp_path / "small" / "transformer" / "diffusion_pytorch_model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}
    tiny_pipelines.qwen_image(num_layers=3).save_pretrained(tmp_path / "pipeline")
    with pytest.raises(covey.UserError, match="no longer holds the pipeline"):
        export(run, tmp_path / "wrong", "merged")
    assert not (tmp_path / "wrong").exists()


def test_bf16_training_keeps_steps_that_bf16_would_round_away(recipe):
    run = covey.train(
        recipe, ["system.dtype=bfloat16", "optimizer.lr=1e-6", "optimizer.weight_decay=0", "train.steps=1"]
    )
    before, after = (
        stock_pipeline(path).transformer.proj_out.weight for path in (run.parent / "pipeline", run / "model")
    )
    assert 0 < (after - before).abs().max() < 3e-6


@pytest.mark.parametrize("with_config", [True, False])
def test_a_run_starts_from_an_exported_adapter(recipe, tmp_path, with_config):
    folder = covey.train(recipe, [*LORA, "train.steps=1", "optimizer.lr=1e-2"]) / "model"
    if not with_config:
        safetensors.torch.save_file(safetensors.torch.load_file(folder / FILE), folder / FILE)
    stock = stock_pipeline(tmp_path / "pipeline")
    stock.load_lora_weights(folder)
    for reference, has_drifted in (("base", True), ("start", False)):
        with assembled(
            recipe, f"lora.adapter={folder}", f"lora.reference={reference}", "diffusion.log_kl=true"
        ) as parts:
            group, denoiser = parts.groups()[0], parts.roles.policy.objective._replay.denoiser
        inputs = group.samples[0].latents[:1], torch.ones(1), group.samples[0].prompt.positive
        torch.testing.assert_close(
            *(denoiser.family.velocity(t, *inputs) for t in (denoiser.transformer, stock.transformer))
        )
        assert (group.metrics["actor/reference_kl"].value > 0) == has_drifted


def as_bytes(tensor):
    torch.save(tensor, file := io.BytesIO())
    return file.getvalue()


def write_pairs(path, encode=as_bytes, **changes):
    """Chosen latents are brighter than rejected ones."""
    generator = torch.Generator().manual_seed(0)

    def row():
        win, lose, text, pooled = (
            torch.randn(s, generator=generator) for s in ([1, 4, 4, 6], [1, 4, 4, 6], [7, 32], [16])
        )
        tensors = {"img_win_latents": win + 1, "img_lose_latents": lose - 1, "prompt_embeds": text}
        tensors |= {"prompt_embeds_mask": torch.arange(7) < 5, "pooled_prompt_embeds": pooled}
        return {"prompt": "a sign", **{name: encode(tensor) for name, tensor in tensors.items()}, **changes}

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row() for _ in range(4)]), path)
    return str(path)


@pytest.fixture
def offline(tmp_path):
    recipe = tiny_pipelines.make_recipe(tmp_path, "sd3")
    kept = {name: recipe[name] for name in ("seed", "model", "optimizer", "system", "run")}
    diffusion = {"method": "dpo", "offline": True, "dpo_beta": 10}
    return kept | {"diffusion": diffusion, "train": {"prompts_per_step": 4, "prompts_per_update": 2, "steps": 6}}


@pytest.mark.parametrize(("encode", "shards"), [(as_bytes, "null"), (torch.Tensor.tolist, "null"), (as_bytes, 1)])
def test_offline_dpo_learns_the_preference(offline, tmp_path, encode, shards):
    pairs = write_pairs(tmp_path / "pairs.parquet", encode)
    steps = logged(covey.train(offline, [f"data.train_files={pairs}", f"cluster.shards={shards}"]))
    assert steps[-1]["actor/implicit_acc"] == 1
    assert steps[-1]["actor/dpo_loss"] < 0.8 * steps[0]["actor/dpo_loss"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"img_win_latents": None}, "row 1 has no img_win_latents"),
        ({"img_win_latents": as_bytes(print)}, "one tensor as torch.save's bytes"),
        ({"img_lose_latents": as_bytes(torch.zeros(3, 4, 6))}, "4 channels first"),
        ({"prompt_embeds": as_bytes(torch.full([7, 32], torch.nan))}, "finite numbers"),
        ({"prompt_embeds": as_bytes(torch.zeros(7, 31))}, "32 wide"),
        ({"pooled_prompt_embeds": [1.0, 2.0]}, "16 wide"),
        ({"img_win_latents": as_bytes(torch.zeros(4, 5, 6))}, "48 x 40 pixels, which this model cannot draw"),
        ({"img_win_latents": as_bytes(torch.zeros(1, 4, 1, 4, 4))}, r"two shapes, \[4, 4, 4\] and"),
        ({"prompt_embeds_mask": [1, 1]}, "some of the 7 tokens"),
        ({"win_score": 0.2, "lose_score": 0.9}, "the first no lower"),
    ],
)
def test_a_bad_pair_is_refused_by_its_place(offline, tmp_path, changes, message):
    with pytest.raises(covey.UserError, match=message):
        covey.train(offline, [f"data.train_files={write_pairs(tmp_path / 'pairs.parquet', **changes)}"])


@pytest.mark.parametrize(
    ("name", "used"),
    [
        ("_native_math", "_native_math"),
        *((name, "native") for name in ("_flash_3_varlen_hub", "_native_npu", "nonesuch")),
    ],
)
def test_an_attention_backend_is_used_by_every_role_if_it_works(recipe, caplog, name, used):
    with caplog.at_level(logging.INFO, "covey"), assembled(recipe, f"system.attention=[{name}, native]") as parts:
        denoisers = parts.roles.sampler._denoiser, parts.roles.policy.objective._replay.denoiser
        assert parts.roles.policy.update([parts.groups()], 1)["actor/grad_norm"].value > 0
    assert {p._attention_backend for d in denoisers for p in d.transformer.attn_processors.values()} == {used}
    assert ("does not work here" in caplog.text) == (name != used)


@pytest.mark.parametrize("wish", ["_flash_3_varlen_hub", "nonesuch", "[_native_npu, nonesuch]"])
def test_v2_a_named_backend_that_fails_stops_the_run_with_the_others(recipe, wish):
    said = rf"system.attention has {wish.strip('[]').split(',')[0]}, which does not work here.*Set it to native.* flex,"
    with pytest.raises(covey.UserError, match=said):
        covey.train(recipe, [f"system.attention={wish}"])


def test_each_prompt_is_encoded_once_and_the_negative_once_a_run(recipe):
    with assembled(recipe, "train.prompts_per_step=4") as parts:
        lengths, encoder = [], parts.roles.sampler._encoder._pipeline.text_encoder
        encoder.get_input_embeddings().register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
        parts.groups()
    assert len(lengths) == len(set(lengths)) == 4  # the negative was encoded at start-up


def test_a_cut_prompt_is_encoded_as_it_was_cut(recipe):
    with assembled(recipe, "data.max_prompt_length=180", "data.overlong=left") as parts:
        long, short = (group.samples[0] for group in parts.groups())
    assert len(long.prompt.positive.states) == 180 - 34 > len(short.prompt.positive.states)
    assert short.text.startswith("<|im_start|>system")
    assert not long.text.startswith("<|im_start|>system")


def test_weights_that_draw_nothing_finite_stop_the_run(recipe):
    with assembled(recipe) as parts, pytest.raises(covey.RunError, match="not finite"):  # noqa: PT012
        parts.roles.policy.optimizer.state["proj_out.bias"].master.fill_(torch.inf)
        parts.groups()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sampling.n=1"], "sampling.n must be 2 or more"),
        (["denoising.noise_level=0"], "noise_level must be above 0"),
        (["denoising.steps=2"], "the noisy steps need 3"),
        (["denoising.steps=3", "denoising.sde=cps"], "the noisy steps need 4"),
        (["denoising.sde=cps", "denoising.noise_level=2"], "the noise is greatest at"),
        (["reward.function=null", "reward.parts={a: {function: jpeg, weight: 0}}"], "weight of 0"),
        (["denoising.window=4"], "has no room"),
        (["val_denoising.height=40"], "multiples of 16"),
        (["algorithm.advantage=gae"], "no critic"),
        (["diffusion.offline=true"], "needs diffusion.method=dpo"),
        (["lora.rank=2", "lora.targets=[nonesuch]"], "Check lora.targets"),
        (["lora.adapter=/"], "Cannot read the adapter"),
        (["model.chat_template={{ nonesuch.more }}"], "model.chat_template failed"),
    ],
)
def test_mistakes_are_told_before_weights_load(recipe, overrides, message):
    with pytest.raises(covey.UserError, match=message):
        covey.train(recipe, overrides)


def test_a_pipeline_in_a_text_recipe_is_told_what_to_set(recipe):
    with pytest.raises(covey.UserError, match=r"set diffusion\.method"):
        covey.train(recipe, ["diffusion.method=null"], reward=lambda solution_str: 0)


def test_check_tries_the_reward_and_names_what_has_no_effect(recipe, tmp_path, capsys):
    (tmp_path / "bare.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}')
    unused = ["sampling.temperature=0.7", "nft.beta=1", "denoising.window_seed=3", "algorithm.clip_low=0.1"]
    commands.check(load_recipe(recipe, [f"data.train_files={tmp_path / 'bare.jsonl'}", *unused]))
    output = "".join(capsys.readouterr())
    assert "sampling.temperature, algorithm.clip_low have no effect, because this is a diffusion run" in output
    assert "nft.beta has no effect, because the method is flow_grpo" in output
    assert "denoising.window_seed has no effect" in output
    assert "2 of 2 training rows" in output
    assert "A grey picture would score -0.001" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("component", ["text_encoder", "vae", "transformer"])
def test_a_model_with_a_gap_in_its_weights_is_refused(recipe, tmp_path, component):
    (file,) = (tmp_path / "pipeline" / component).glob("*.safetensors")
    weights = safetensors.torch.load_file(file)
    del weights[max(weights, key=lambda name: weights[name].numel() * ("lm_head" not in name))]
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    with pytest.raises(covey.UserError, match=f"The {component} in .* has no weights for"):
        covey.train(recipe)


@pytest.mark.parametrize(("family", "width", "num_tokens"), [("qwen_image", 16, 5), ("sd3", 32, 7)])
def test_a_pairs_padding_is_dropped_only_for_a_model_that_never_saw_it(tmp_path, family, width, num_tokens):
    tiny_pipelines.PIPELINES[family]().save_pretrained(tmp_path / "pipeline")
    file = write_pairs(tmp_path / "pairs.parquet", prompt_embeds=as_bytes(torch.ones(7, width)))
    rows = read_dataset(DataSettings(train_files=file), 0, keep_other_columns=True).train
    pairs = Pairs(family_of(Source(str(tmp_path / "pipeline"))))
    assert len(pairs.read(rows[0])[0].prompt.positive.states) == num_tokens
    with pytest.raises(covey.UserError, match="row 4 has no img_win_latents"):
        pairs.check([*rows[:3], replace(rows[3], others={})])


@pytest.mark.parametrize(("prefix", "suffix"), [("diffusion_model.", ""), ("", ".default")])
def test_an_adapter_in_another_trainers_layout_is_read_as_the_stock_pipeline_reads_it(tmp_path, prefix, suffix):
    layer, tensors = "transformer_blocks.0.attn.to_q", {"lora_A": torch.randn(2, 32), "lora_B": torch.randn(32, 2)}
    for file, key in (
        (FILE, f"transformer.{layer}.{{}}.weight"),
        ("theirs.safetensors", f"{prefix}{layer}.{{}}{suffix}.weight"),
    ):
        safetensors.torch.save_file({key.format(name): tensor for name, tensor in tensors.items()}, tmp_path / file)
    theirs, ours = (
        read_adapter(str(path), "QwenImagePipeline") for path in (tmp_path / "theirs.safetensors", tmp_path)
    )
    torch.testing.assert_close(theirs.tensors, ours.tensors)


def test_what_would_be_lost_or_wasted_gets_a_warning(recipe, tmp_path, caplog):
    messages = [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": "a sign"}]
    (tmp_path / "own.jsonl").write_text(2 * (json.dumps({"prompt": messages, "negative_prompt": 7}) + "\n"))
    unused = ["judge.model=/no/such/judge", "lora.rank=2", "lora.targets=[to_q, to_kk]", "denoising.guidance=1"]
    with assembled(recipe, f"data.train_files={tmp_path / 'own.jsonl'}", *unused) as parts:
        assert not parts.roles.visitors
        assert parts.groups()[0].samples[0].prompt.negative is None
    assert "2 of 2 training rows" in caplog.text
    assert "may drop the user's first words" in caplog.text
    assert "no reward asks it" in caplog.text
    assert "lora.targets has to_kk, but" in caplog.text


def test_the_sampler_compiles_under_the_trainers_settings(recipe):
    with torch._dynamo.config.patch(recompile_limit=77), assembled(recipe) as parts:
        limits, transformer = set(), parts.roles.sampler._denoiser.transformer
        transformer.register_forward_hook(lambda *_: limits.add(torch._dynamo.config.recompile_limit))
        parts.groups()
    assert limits == {77}
