"""Each family is run as its stock pipeline runs, and compared with it."""

import copy
import functools
import itertools
import json
import shutil
import weakref

import diffusers
import peft
import pytest
import torch
from torch.testing import assert_close

import tiny_pipelines
from covey.diffusion import hollow
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.families import Text, family_of, qwen_attention, qwen_image
from covey.diffusion.prompts import Prompt
from covey.diffusion.source import Source
from covey.errors import UserError
from covey.recipe.diffusion import DenoisingSettings
from covey.recipe.settings import Recipe

CPU = torch.device("cpu")
PROMPT, NEGATIVE = 'a  mug &amp; saucer,\nwith "Tea" on it ', "blurry"
VARIANTS = {
    **tiny_pipelines.PIPELINES,
    "sd3_t5": functools.partial(tiny_pipelines.sd3, with_t5=True),
    "wan_ti2v": functools.partial(tiny_pipelines.wan, ti2v=True),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    for name, build in VARIANTS.items():
        build().save_pretrained(root / name)
    return {name: root / name for name in VARIANTS}


@pytest.fixture
def edited(folders, tmp_path):
    """A copy of a pipeline, with other values in one of its config files."""

    def edit(name, file, **values):
        path = shutil.copytree(folders[name], tmp_path / name) / file
        path.write_text(json.dumps(json.loads(path.read_text()) | values))
        return tmp_path / name

    return edit


def with_scheduler(folder, scheduler, copy_to):
    shutil.copytree(folder, copy_to)
    scheduler.save_pretrained(copy_to / "scheduler")
    index = json.loads((copy_to / "model_index.json").read_text())
    (copy_to / "model_index.json").write_text(
        json.dumps(index | {"scheduler": ["diffusers", type(scheduler).__name__]})
    )
    return copy_to


def family_in(folder):
    return family_of(Source(str(folder)))


def load(folder, dtype=torch.float32):
    family = family_in(folder)
    return family, family.load(dtype)


def settings_for(name, **changes):
    usual = {"height": 32, "width": 64, "steps": 3, "guidance": 3, "max_text_length": 256}
    return DenoisingSettings(**usual | {"frames": 5 if "wan" in name else 1} | changes)


def noise(family, settings, count=2):
    return torch.randn(count, *family.latent_shape(settings), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def encode(family, pipeline, prompt, settings):
    rendered = family.render([{"role": "user", "content": prompt}])
    text = family.encode(pipeline, rendered, settings.max_text_length, CPU)
    return Text(*(part if part is None else part.to(pipeline.transformer.dtype) for part in text))


@torch.no_grad()
def draw(family, pipeline, latents, settings, prompt=PROMPT, negative=NEGATIVE):
    """Euler steps. Returns pixels from 0 to 1."""
    transformer, sigmas = pipeline.transformer, family.sigmas(settings)
    negative = family.default_negative if negative is None else negative
    texts = [encode(family, pipeline, words, settings) for words in (prompt, negative)]
    for sigma, following in itertools.pairwise(sigmas):
        inputs = latents.to(transformer.dtype), sigma.expand(len(latents))
        velocities = [family.velocity(transformer, *inputs, text).float() for text in texts]
        latents = latents + (following - sigma) * family.guide(*velocities, settings.guidance)
    return (family.decode(pipeline.vae, latents).float() / 2 + 0.5).clamp(0, 1)


class WanEuler(diffusers.FlowMatchEulerDiscreteScheduler):
    """Wan's pipeline ships with UniPC and takes no sigmas, so the comparison gives it this in UniPC's place."""

    def set_timesteps(self, steps, device):
        super().set_timesteps(sigmas=[1 - step / steps for step in range(steps)], device=device)


def draw_stock(stock, settings, prompt=PROMPT, negative=NEGATIVE, **options):
    count = len(options["latents"]) if "latents" in options else 1
    if isinstance(stock, diffusers.QwenImagePipeline):
        options |= {"true_cfg_scale": settings.guidance, "latents": qwen_image.pack(options["latents"])}
    else:
        options |= {"guidance_scale": settings.guidance}
    if isinstance(stock, diffusers.WanPipeline):
        stock.scheduler = WanEuler(shift=stock.scheduler.config.flow_shift)
        options |= {"num_frames": settings.frames}
    stock.set_progress_bar_config(disable=True)
    return stock(
        prompt=[prompt] * count,
        negative_prompt=negative and [negative] * count,
        height=settings.height,
        width=settings.width,
        num_inference_steps=settings.steps,
        max_sequence_length=settings.max_text_length,
        output_type="pt",
        **options,
    )[0]


def assert_draws_as_stock(folder, stock, settings, **prompts):
    family, pipeline = load(folder)
    latents = noise(family, settings)
    expected = draw_stock(stock, settings, latents=latents, **prompts)
    assert_close(draw(family, pipeline, latents, settings, **prompts), expected, rtol=0, atol=1e-4)
    assert (expected[0] - expected[1]).abs().mean() > 0.05  # or the pictures would agree whatever the latents were


@pytest.mark.parametrize("name", VARIANTS)
def test_euler_steps_draw_what_the_stock_pipeline_draws(folders, name):
    assert_draws_as_stock(folders[name], VARIANTS[name](), settings_for(name))


@pytest.mark.parametrize("name", ["qwen_image", "sd3_t5", "wan"])
def test_a_long_prompt_is_cut_where_the_stock_pipeline_cuts_it(folders, name):
    settings = settings_for(name, steps=2, max_text_length=150)
    assert_draws_as_stock(folders[name], VARIANTS[name](), settings, prompt=PROMPT * 8)


@pytest.mark.parametrize("name", ["sd3_t5", "wan"])
def test_the_default_negative_prompt_is_the_stock_pipelines(folders, name):
    assert_draws_as_stock(folders[name], VARIANTS[name](), settings_for(name, steps=2), negative=None)


def test_sd3_follows_a_schedule_that_shifts_with_the_size(folders, tmp_path):
    stock = tiny_pipelines.sd3()
    stock.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, base_image_seq_len=4)
    folder = with_scheduler(folders["sd3"], stock.scheduler, tmp_path / "dynamic")
    assert_draws_as_stock(folder, stock, settings_for("sd3"))


@pytest.mark.parametrize(("frames", "drawn"), [(1, 1), (3, 1), (8, 9)])
def test_wan_rounds_frames_as_the_stock_pipeline_does_and_says_so_once(folders, caplog, frames, drawn):
    family, pipeline = load(folders["wan"])
    settings = settings_for("wan", frames=frames, steps=1, width=32)
    expected = draw_stock(tiny_pipelines.wan(), settings, generator=torch.Generator().manual_seed(0))
    assert_close(draw(family, pipeline, noise(family, settings, count=1), settings), expected, rtol=0, atol=1e-4)
    assert (expected.shape, family.num_tokens(settings)) == ((1, drawn, 3, 32, 32), 4 * (drawn // 4 + 1))
    told = [record.message for record in caplog.records if record.name.startswith("covey")]
    assert [f"draw {drawn}, not {frames}" in message for message in told] == [True] * (drawn != frames)


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_each_image_has_its_own_sigma(folders, name):
    (family, pipeline), settings = load(folders[name]), settings_for(name)
    latents, sigmas = noise(family, settings, count=1).repeat_interleave(3, dim=0), family.sigmas(settings)[:-1]
    velocity = functools.partial(family.velocity, pipeline.transformer, text=encode(family, pipeline, PROMPT, settings))
    together = velocity(latents, sigmas)
    assert_close(together, torch.cat([velocity(latents[:1], sigma[None]) for sigma in sigmas]), rtol=0, atol=1e-5)
    assert (together[0] - together[2]).abs().max() > 1e-3


@pytest.mark.parametrize("name", VARIANTS)
def test_bfloat16_draws_nearly_the_same(folders, name):
    settings = settings_for(name, steps=2)
    family, pipeline = load(folders[name], torch.bfloat16)
    latents = noise(family, settings, count=1)
    error = draw(family, pipeline, latents, settings) - draw(*load(folders[name]), latents, settings)
    assert 0 < error.abs().mean() < 0.03
    assert (pipeline.transformer.dtype, pipeline.text_encoder.dtype) == (torch.bfloat16, torch.bfloat16)
    if "wan" in name:
        kept = pipeline.vae, pipeline.transformer.condition_embedder.time_embedder
        assert {weight.dtype for module in kept for weight in module.parameters()} == {torch.float32}


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_a_family_knows_its_encoders_blocks_and_tokens(folders, name):
    (family, pipeline), settings = load(folders[name]), settings_for(name)
    assert set(family.encoders) == {part for part in pipeline.components if part.startswith("text_encoder")}
    lengths = []
    for block in family.blocks(pipeline.transformer):
        block.register_forward_pre_hook(
            lambda _, args, kwargs: lengths.append((args[0] if args else kwargs["hidden_states"]).shape[1]),
            with_kwargs=True,
        )
    text = encode(family, pipeline, PROMPT, settings)
    family.velocity(pipeline.transformer, noise(family, settings), torch.ones(2), text)
    assert lengths == [family.num_tokens(settings)] * 2


@pytest.mark.parametrize(("name", "shift"), [("qwen_image", 1), ("sd3", 3), ("wan", 3), ("wan_ti2v", 5)])
def test_a_schedule_leaves_pretrainings_table_alone(folders, name, shift):
    family = family_in(folders[name])
    family.sigmas(settings_for(name))
    even = torch.arange(1000, 0, -1) / 1000
    assert type(family.scheduler) is diffusers.FlowMatchEulerDiscreteScheduler
    assert_close(family.scheduler.sigmas, shift * even / (1 + (shift - 1) * even))


def test_wan_takes_the_shift_of_an_euler_scheduler_too(folders, tmp_path):
    folder = with_scheduler(folders["wan"], diffusers.FlowMatchEulerDiscreteScheduler(shift=7), tmp_path / "euler")
    assert family_in(folder).sigmas(settings_for("wan", steps=2)).tolist() == [1, 7 / 8, 0]


@pytest.mark.parametrize("name", tiny_pipelines.PIPELINES)
def test_each_tiny_recipe_suits_its_family(tmp_path, name):
    recipe = Recipe.model_validate(tiny_pipelines.make_recipe(tmp_path, name))
    shape = family_in(recipe.model.path).latent_shape(recipe.denoising)
    assert shape == ((4, 2, 4, 6) if name == "wan" else (4, 4, 6))


# VeRL-Omni's numbers.


@pytest.fixture(scope="module")
def vectors(shared):
    return json.loads((shared / "vectors" / "diffusion.json").read_text())["sections"]


def tensors(part):
    return {name: torch.tensor(value, dtype=torch.float32) for name, value in part.items()}


def assert_matches(actual, expected):
    assert_close(actual, tensors(expected), rtol=1e-4, atol=2e-6)


def test_schedules_match_the_vectors(vectors, folders, tmp_path):
    assert {case["params"]["family"] for case in vectors["schedule"]["cases"]} == {"qwen_image", "sd3", "wan"}
    for case in vectors["schedule"]["cases"]:
        params = case["params"]
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**params["scheduler_config"])
        if params["family"] == "wan":
            scheduler = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=params["shift"])
        family = family_in(with_scheduler(folders[params["family"]], scheduler, tmp_path / case["id"]))
        sigmas = family.sigmas(
            DenoisingSettings(**{k: params[k] for k in params.keys() & {"height", "width", "steps"}})
        )
        assert_matches({"sigmas": sigmas, "timesteps": 1000 * sigmas[:-1]}, case["outputs"])


def test_packing_matches_the_vectors(vectors):
    [case] = vectors["packing"]["cases"]
    latent, packed = tensors(case["inputs"])["latent"], tensors(case["outputs"])["packed"]
    assert torch.equal(qwen_image.pack(latent), packed)
    assert torch.equal(qwen_image.unpack(packed, latent.shape[2]), latent)


@pytest.mark.parametrize("index", range(2))
def test_true_guidance_matches_the_vectors(vectors, folders, index):
    case = vectors["true_cfg"]["cases"][index]
    inputs = tensors(case["inputs"])
    sides = {name: inputs[name].requires_grad_() for name in ("positive", "negative")}
    latents = [qwen_image.unpack(tokens, height=2) for tokens in sides.values()]
    guided = qwen_image.pack(family_in(folders["qwen_image"]).guide(*latents, case["params"]["scale"]))
    (guided * inputs["cotangent"]).sum().backward()
    assert_matches({"guided": guided}, case["outputs"])
    assert_matches({name: tokens.grad for name, tokens in sides.items()}, case["gradients"])


# Qwen-Image's modulation tables, and its fused attention.


def adapted(folder, targets, dtype=torch.float32):
    """With an adapter whose second matrices are not zero, so that the first have gradients."""
    family, pipeline = load(folder, dtype)
    if targets:
        torch.manual_seed(0)
        pipeline.transformer.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    return family, pipeline


def velocity_and_gradients(family, transformer, latents, sigmas, text):
    velocity = family.velocity(transformer, latents.to(transformer.dtype), sigmas, text)
    velocity.float().square().sum().backward()
    return velocity, {name: weight.grad for name, weight in transformer.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tables_give_the_stock_models_velocities_and_gradients(folders, dtype):
    family, pipeline = adapted(folders["qwen_image"], ["to_q", "add_k_proj", "img_mlp.net.2"], dtype)
    settings, stock, tabulated = settings_for("qwen_image"), pipeline.transformer, copy.deepcopy(pipeline.transformer)
    sigmas = family.sigmas(settings)[:-1]
    family.specialize(tabulated, torch.cat([sigmas, family.sigmas(settings_for("qwen_image", steps=5))[:-1]]))
    inputs = noise(family, settings, count=4), sigmas[[2, 0, 1, 2]], encode(family, pipeline, PROMPT, settings)
    expected = velocity_and_gradients(family, stock, *inputs)
    assert len(expected[1]) == 12
    assert all(gradient.any() for gradient in expected[1].values())
    assert tabulated.num_parameters() < stock.num_parameters()
    assert_close(velocity_and_gradients(family, tabulated, *inputs), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("targets", [None, ["to_q", "add_k_proj", "to_v", "to_add_out"]], ids=["all", "lora"])
def test_fused_attention_gives_the_stock_models_velocities_and_gradients(folders, triton_device, targets):
    family, pipeline = adapted(folders["qwen_image"], targets)
    settings, stock = settings_for("qwen_image"), pipeline.transformer.requires_grad_(False)
    for name, weight in stock.named_parameters():
        weight.requires_grad_(not targets or "lora_" in name)
        if ".attn.norm_" in name:  # they start as ones, which would hide a mix-up
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    text, sigmas = encode(family, pipeline, PROMPT, settings), family.sigmas(settings)[:2].to(triton_device)
    inputs = noise(family, settings).to(triton_device), sigmas, Text(text.states.to(triton_device))
    family.specialize(fused := copy.deepcopy(stock.to(triton_device)), sigmas)
    assert {type(each).__module__ for each in fused.attn_processors.values()} == {qwen_attention.__name__}
    found, expected = (velocity_and_gradients(family, model, *inputs) for model in (fused, stock))
    assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_one_pass_over_both_texts_gives_the_stock_models_guidance_and_gradients(folders, triton_device):
    family, pipeline = adapted(folders["qwen_image"], ["to_q", "add_k_proj", "add_v_proj", "txt_mlp.net.2"])
    settings, stock = settings_for("qwen_image"), pipeline.transformer.to(triton_device)
    prompt = Prompt(*(encode(family, pipeline, text, settings) for text in (PROMPT, NEGATIVE)))
    assert len(prompt.positive.states) != len(prompt.negative.states)
    latents, sigmas = noise(family, settings).to(triton_device), family.sigmas(settings)[:2].to(triton_device)
    family.specialize(fused := copy.deepcopy(stock), sigmas)

    def guided(transformer):
        denoiser, calls = Denoiser(family, transformer, torch.float32), []
        transformer.register_forward_hook(lambda *_: calls.append(1))
        velocity = denoiser.velocity(latents, sigmas, denoiser.place(prompt), guidance=4)
        velocity[..., 0].sum().backward()
        return len(calls), velocity, {n: w.grad for n, w in transformer.named_parameters() if w.grad is not None}

    (num_calls, *found), (num_stock_calls, *expected) = guided(fused), guided(stock)
    assert (num_calls, num_stock_calls) == (1, 2)
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert not family.joins_texts(fused, torch.zeros(1, 16, 128, 128))
    fused.set_attention_backend("_native_flash")  # which takes no mask
    assert not family.joins_texts(fused, latents)
    fused.set_attention_backend("native")


def test_fused_attention_has_its_norms_while_the_weights_are_streamed(folders):
    """That is how a sharded run tries an attention backend."""
    (family, pipeline), settings = load(folders["qwen_image"], torch.float32), settings_for("qwen_image")
    stock, fused = pipeline.transformer, copy.deepcopy(pipeline.transformer)
    inputs = noise(family, settings), family.sigmas(settings)[:2], encode(family, pipeline, PROMPT, settings)
    hollow.hollow_out(fused, torch.device("cpu"), torch.float32)
    qwen_attention.fuse_attention(fused)
    with hollow.streaming(fused, stock.state_dict()):
        assert_close(family.velocity(fused, *inputs), family.velocity(stock, *inputs), rtol=1e-3, atol=1e-4)
    assert all(weight.isnan().all() for weight in fused.parameters())


def test_tables_free_the_modulation_weights_and_know_no_other_sigma(folders):
    (family, pipeline), settings = adapted(folders["qwen_image"], ["to_q"]), settings_for("qwen_image")
    transformer = pipeline.transformer
    replaced = ("img_mod", "txt_mod", "time_text_embed", "norm_out")
    weights = [weakref.ref(w) for name, w in transformer.named_parameters() if any(part in name for part in replaced)]
    family.specialize(transformer, torch.tensor([1.0, 0.5]))
    assert [weight() is None for weight in weights] == [True] * 14
    text = encode(family, pipeline, PROMPT, settings)
    known, unknown = family.velocity(transformer, noise(family, settings), torch.tensor([0.5, 0.25]), text)
    assert known.isfinite().all()
    assert unknown.isnan().all()


@pytest.mark.parametrize(
    ("targets", "num_sigmas"),
    [(None, 3), (["img_mod.1"], 3), (["txt_mod.1"], 3), (["linear_1"], 3), (["norm_out.linear"], 3), (["to_q"], 33)],
)
def test_there_are_no_tables_of_what_is_trained_or_larger_than_their_layers(folders, targets, num_sigmas):
    family, pipeline = adapted(folders["qwen_image"], targets)
    modules = dict(pipeline.transformer.named_modules())
    family.specialize(pipeline.transformer, torch.linspace(1, 0.1, num_sigmas))
    assert dict(pipeline.transformer.named_modules()) == modules


# What is refused.


@pytest.mark.parametrize(
    ("name", "file", "values", "expected"),
    [
        ("sd3", "model_index.json", {"_class_name": "FluxPipeline"}, "is a FluxPipeline.*WanPipeline.*extending.md"),
        ("wan", "model_index.json", {"_class_name": "WanImageToVideoPipeline"}, "is a WanImageToVideoPipeline"),
        ("wan", "model_index.json", {"_class_name": ["my_code", "WanPipeline"]}, "my_code.*cannot train"),
        ("wan", "model_index.json", {"_class_name": None}, "model_index.json names no pipeline class"),
        ("wan", "model_index.json", {"transformer_2": ["diffusers", "WanTransformer3DModel"]}, "Wan2.2-T2V-A14B"),
        ("wan", "model_index.json", {"boundary_ratio": 0.875, "transformer": [None, None]}, "Wan2.2-T2V-A14B"),
        ("sd3", "model_index.json", {"vae": [None, None]}, "has no vae"),
        ("sd3", "model_index.json", {"transformer": ["my_code", "Transformer"]}, "has no transformer of Diffusers'"),
        ("sd3", "model_index.json", {"transformer": ["diffusers", "Unheard"]}, "Cannot load the pipeline"),
        ("sd3", "model_index.json", {"tokenizer": 7}, "model.path"),
        ("qwen_image", "transformer/config.json", {"guidance_embeds": True}, "distilled, editing or layered"),
    ],
)
def test_a_pipeline_that_cannot_be_trained_is_refused_by_name(edited, name, file, values, expected):
    with pytest.raises(UserError, match=expected):
        family_in(edited(name, file, **values))


@pytest.mark.parametrize("name", ["sd3", "wan"])
def test_a_scheduler_that_is_not_a_flows_is_refused(folders, tmp_path, name):
    with pytest.raises(UserError, match=r"has a DDIMScheduler.*Save the pipeline with its original"):
        family_in(with_scheduler(folders[name], diffusers.DDIMScheduler(), tmp_path / name))


@pytest.mark.parametrize("part", ["transformer", "text_encoder", ".."])
def test_a_folder_that_is_no_pipeline_is_refused(folders, part):
    with pytest.raises(UserError, match=r"(?s)Cannot load the pipeline.*model\.path.*model_index\.json"):
        family_in(folders["sd3"] / part)


@pytest.mark.parametrize("content", [b"", b'{"_class_name": "WanPipe', b"\xff\xfe{", b"[]", b"null", b"{}"])
def test_a_damaged_index_is_refused(tmp_path, content):
    (tmp_path / "model_index.json").write_bytes(content)
    with pytest.raises(UserError, match=r"model_index\.json"):
        family_in(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("qwen_image", {"height": 40}, "64 x 40 pixels.*multiples of 16"),
        ("qwen_image", {"frames": 5}, "still images.*denoising.frames=1"),
        ("sd3", {"width": 24}, "24 x 32 pixels.*multiples of 16"),
        ("sd3", {"frames": 5}, "still images"),
        ("sd3", {"width": 272}, "272 x 32 pixels.*at most 256"),
        ("wan", {"height": 8}, "multiples of 16"),
        ("wan_ti2v", {"width": 48}, "multiples of 32"),
    ],
)
def test_a_size_that_cannot_be_drawn_is_refused(folders, name, changes, expected):
    with pytest.raises(UserError, match=expected):
        family_in(folders[name]).latent_shape(settings_for(name, **changes))
