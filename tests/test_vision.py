"""Multimodal models on both paths, against the library's own forward pass on one sequence at a time."""

import pytest
import torch
import transformers

import covey
import tiny
import tiny_vision
from covey.assemble.text import roles, sharded
from covey.assemble.text.spec import Spec
from covey.data.order import MediaKinds, Sizes
from covey.export import export
from covey.ranks import Place
from covey.recipe import load_recipe
from covey.text import media, windows
from covey.text.packed import Packed
from covey.text.samples import Ending
from covey.types import Column
from gloo import on_ranks

FAST = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_omni_moe", "idefics3", "smolvlm")
PLAIN = ("llava", "gemma3", "qwen3_5")
IMAGES = frozenset({"image"})
HERE = Place(torch.device("cpu"))


@pytest.fixture(scope="module")
def recipe_for(tmp_path_factory):
    saved = {}

    def make(family):
        if family not in saved:
            saved[family] = tiny_vision.save_model(tmp_path_factory.mktemp(family), family)
        return tiny_vision.make_recipe(tmp_path_factory.mktemp("run"), family, saved[family])

    return make


def load(path):
    is_omni = "omni" in transformers.AutoConfig.from_pretrained(path).model_type
    kind = (
        transformers.Qwen3OmniMoeThinkerForConditionalGeneration
        if is_omni
        else transformers.AutoModelForImageTextToText
    )
    return kind.from_pretrained(path).eval()


def library_logprobs(model, sample, num_tokens):
    """The model works out the positions for itself."""
    prompt, ids = sample.prompt, torch.cat([sample.prompt.ids, sample.response_ids[:-1]])
    inputs = dict(prompt.media.inputs) if prompt.media else {}
    for name, marks in prompt.media.marks.items() if prompt.media else ():
        inputs[name] = torch.cat([marks, marks.new_zeros(len(ids) - len(marks))])[None]
    if "omni" in model.config.model_type:  # which would take a sampled opening token for one more sound or image
        inputs["inputs_embeds"], ids = model.get_input_embeddings()(ids[None]), ids.clone()
        ids[len(prompt.ids) :] = 0
    logits = model(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None], use_cache=False, **inputs).logits
    logprobs = logits[0, len(prompt.ids) - 1 :, :num_tokens].log_softmax(-1)
    return logprobs.gather(1, sample.response_ids[:, None])[:, 0]


def gradients(model):
    return {name.replace("_checkpoint_wrapped_module.", ""): p.grad for name, p in model.named_parameters()}


def assert_as_the_library(recipe, is_fast, *overrides):
    library = load(recipe["model"]["path"])
    with tiny.assembled(recipe, "data.shuffle=false", *overrides) as parts:
        groups, policy = parts.groups(), parts.roles.policy
        runner, samples = policy.model.model, [sample for group in groups for sample in group.samples]
        assert isinstance(runner, Packed) == is_fast
        expected = [library_logprobs(library, sample, runner.vocabulary.size) for sample in samples]
        weights = torch.randn(len(samples), max(map(len, expected)), generator=torch.Generator().manual_seed(0))
        sum((row * weight[: len(row)]).sum() for row, weight in zip(expected, weights, strict=True)).backward()

        trained = policy.optimizer.parameters
        found = runner(samples).logprob
        slopes = torch.autograd.grad((found * weights).sum(), list(trained.values()), allow_unused=True)

    drawn = [row for group in groups for row in group.columns[Column.SAMPLER_LOGPROB]]
    for right, from_trainer, from_sampler in zip(expected, found, drawn, strict=True):
        torch.testing.assert_close(from_trainer[: len(right)], right, rtol=0, atol=2e-4)
        torch.testing.assert_close(from_sampler[: len(right)], right.detach(), rtol=0, atol=2e-4)
    right = gradients(library)
    assert {name for name, slope in right.items() if slope is not None} <= trained.keys()
    for name, slope in zip(trained, slopes, strict=True):
        if right[name] is None:
            assert slope is None or not slope.any(), name
        else:
            assert (slope - right[name]).norm() <= 1e-3 * right[name].norm() + 1e-4, name
    return groups


@pytest.mark.parametrize("family", FAST + PLAIN)
def test_sampler_and_trainer_give_the_librarys_logprobs_and_gradients(recipe_for, family):
    groups = assert_as_the_library(recipe_for(family), family in FAST)
    assert [len(group.draw.row.media) for group in groups] == [2, 1, 0, 1]


def test_a_fast_family_on_the_plain_path(recipe_for):
    assert_as_the_library(recipe_for("qwen2_5_vl"), False, "system.path=plain")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_omni_moe"])
def test_video_and_audio(recipe_for, tmp_path, family):
    recipe, hears = recipe_for(family), family == "qwen3_omni_moe"
    prompts = [
        "<video> and <image>",
        "<video>?",
        "<audio><image><audio>" if hears else "<image>",
        "<audio>" * hears + "?",
    ]
    columns = {
        "images": [[tiny_vision.picture(32, 64)], [], [tiny_vision.picture(64, 64)], []],
        "videos": [[tiny_vision.video(32, 32, 4)], [tiny_vision.video(64, 32, 6, seed=9)], [], []],
        "audios": [[], [], [tiny_vision.sound(0.3), tiny_vision.sound(0.5, 900)], [tiny_vision.sound(1.2)]] * hears,
    }
    recipe["data"]["train_files"] = tiny_vision.write_rows(tmp_path / "rows.jsonl", prompts, **columns)
    assert_as_the_library(recipe, True)


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_text_counts_on_from_the_prompts_end_though_a_long_videos_times_are_larger(recipe_for, tmp_path, path):
    recipe, videos = recipe_for("qwen2_5_vl"), [[tiny_vision.video(32, 32, 8, fps=0.25)], []]
    recipe["data"]["train_files"] = tiny_vision.write_rows(tmp_path / "rows.jsonl", ["<video>?", "?"], videos=videos)
    group, _ = assert_as_the_library(recipe, path == "fast", f"system.path={path}", "train.prompts_per_step=2")
    positions = group.samples[0].prompt.media.positions
    assert positions.max() > positions[0, -1]


def test_an_image_is_encoded_once_for_its_group_in_each_pass(recipe_for):
    with tiny.assembled(recipe_for("qwen3_vl"), "data.shuffle=false") as parts:
        seen = []
        for model in (parts.roles.sampler.engine.generator.model, parts.roles.policy.model.model.model):
            model.model.visual.register_forward_hook(
                lambda _, __, kwargs, ___: seen.append(len(kwargs["grid_thw"])), with_kwargs=True
            )
        groups = parts.groups()
        assert sum(seen) == 4
        parts.roles.policy.update([groups], step=1)
        assert sum(seen) == 8


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_a_placeholder_that_the_policy_samples_ends_its_response_and_is_trained_on(recipe_for, path):
    recipe = recipe_for("qwen2_5_vl")
    overrides = "sampling.ignore_eos=true", "sampling.temperature=100", "sampling.max_response_length=60"
    with tiny.assembled(recipe, f"system.path={path}", "sampling.n=8", *overrides) as parts:
        groups, config = parts.groups(), parts.roles.policy.model.model.model.config
        metrics = parts.roles.policy.update([groups], step=1)
    ended = [sample for group in groups for sample in group.samples if sample.ending is Ending.END_TOKEN]
    last_tokens = {int(sample.response_ids[-1]) for sample in ended if sample.prompt.media}
    assert last_tokens == {config.image_token_id, config.video_token_id}
    assert metrics["training/rollout_probs_diff_max"].value < 1e-5


def test_wrong_positions_send_a_model_to_the_plain_path(recipe_for, monkeypatch, caplog):
    monkeypatch.setattr(media.Media, "shift", 0.0)
    with tiny.assembled(recipe_for("qwen3_vl")) as parts:
        assert not isinstance(parts.roles.policy.model.model, Packed)
    assert "its log-probabilities there differ" in caplog.text


def test_windows_of_one_size_run_as_a_batch():
    bounds = (0, 4, 6, 10, 11, 15)
    query, key, value = torch.randn(3, 15, 2, 8, generator=torch.Generator().manual_seed(0))
    window = torch.bucketize(torch.arange(15), torch.tensor(bounds), right=True)
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(window[:, None] != window, -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", (0.3 * scores).softmax(-1), value)
    torch.testing.assert_close(windows.window_attention(query, key, value, bounds, 0.3), expected)


def changed(before, after):
    old = before.state_dict()
    return {name for name, weight in after.state_dict().items() if not torch.equal(weight, old[name])}


@pytest.mark.parametrize("family", ["idefics3", "qwen3_omni_moe"])
def test_frozen_towers_stay_as_they_were_through_a_resume_and_an_export(recipe_for, tmp_path, family):
    recipe, overrides = recipe_for(family), ["media.freeze_encoders=true", "checkpoint.every=1"]
    run = covey.train(recipe, overrides)
    unbroken = load(run / "model")
    covey.train(recipe, [*overrides, f"checkpoint.resume={run / 'global_step_1'}"])
    export(run, tmp_path / "out")
    assert not changed(unbroken, load(run / "model")) | changed(unbroken, load(tmp_path / "out"))
    trained = changed(load(recipe["model"]["path"]), unbroken)
    assert "lm_head.weight" in trained
    assert not [name for name in trained if any(part in name for part in ("vis", "connector", "audio"))]
    assert (tmp_path / "out" / "processor_config.json").exists()


def test_a_tower_that_training_shows_nothing_is_not_trained(recipe_for, tmp_path):
    recipe = recipe_for("qwen3_omni_moe")
    with tiny.assembled(recipe) as parts:
        assert {name.split(".")[0] for name in parts.roles.policy.optimizer.parameters} == {
            "visual",
            "model",
            "lm_head",
        }
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    recipe["data"]["train_files"] = tiny_vision.write_rows(tmp_path / "text.jsonl", ["a", "b", "c", "d"])
    with tiny.assembled(recipe) as parts:
        assert {name.split(".")[0] for name in parts.roles.policy.optimizer.parameters} == {"model", "lm_head"}


@pytest.mark.parametrize(("family", "freezes"), [("qwen3_vl", False), ("qwen3_vl", True), ("qwen3_omni_moe", True)])
def test_an_adapter_leaves_out_frozen_towers_and_merges(recipe_for, tmp_path, family, freezes):
    recipe = recipe_for(family)
    overrides = ["lora.rank=2", "lora.exclude=[o_proj]", f"media.freeze_encoders={freezes}", "algorithm.kl_coef=0.1"]
    overrides += ["lora.target_parameters=[gate_up_proj]"] * ("moe" in family)
    run = covey.train(recipe, [*overrides, "checkpoint.every=2"])
    export(run, tmp_path / "out", "merged")
    trained = changed(load(recipe["model"]["path"]), load(tmp_path / "out"))
    assert any("q_proj" in name for name in trained)
    assert not any("o_proj" in name for name in trained)
    assert any("visual" in name for name in trained) != freezes
    assert any("experts.gate_up_proj" in name for name in trained) == ("moe" in family)
    assert max(step["training/rollout_probs_diff_max"] for step in tiny.read_metrics(run).values()) < 1e-4


def test_images_for_a_critic_that_reads_only_text_are_refused(recipe_for, tmp_path):
    recipe = recipe_for("llava") | {"critic": {"path": tiny.save_checkpoint(tmp_path, tiny.make_model())["path"]}}
    with pytest.raises(covey.UserError, match=r"The data has image prompts, but .* is a llama model"):
        covey.train(recipe, ["algorithm.advantage=gae"])


def learn(place, recipe, groups, wishes):
    """The first moment is the gradient."""
    found = []
    for overrides in wishes:
        overrides = [f"cluster.devices={place.ranks.size}", "optimizer.betas=[0,0.9]", *overrides]
        spec = Spec.read(load_recipe(recipe, overrides), Sizes(2, 128, 16, 0, None, MediaKinds(IMAGES, IMAGES)))
        models = (roles if place is HERE else sharded).build_models(spec, place)
        for learner in filter(None, (models.policy, models.critic)):
            learner.update([learner.annotate(groups)], step=1)
            moments = {name: state.exp_avg for name, state in learner.optimizer.state.items()}
            found.append(dict(learner.optimizer.whole(moments)))
    return found


@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])  # which never runs its tower's last layer
def test_two_ranks_learn_as_one_though_only_one_has_images_or_they_split_a_sequence(recipe_for, family):
    recipe = recipe_for(family)
    with tiny.assembled(recipe, "data.shuffle=false") as parts:
        groups = parts.groups()[1:3]
    wishes = [["algorithm.advantage=gae"], ["media.freeze_encoders=true"], ["cluster.sequence_parallel=2"]]
    wishes = wishes if family in FAST else [[]]
    expected = learn(HERE, recipe, groups, [[one for one in each if "cluster" not in one] for each in wishes])
    found, _ = on_ranks(2, learn, recipe, groups, wishes)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
