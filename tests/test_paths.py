"""Every model trains correctly, on the path that the parity check picks for it."""

import pytest
import torch
import transformers

import covey
import tiny
from covey.text.engine.plain import Batching
from covey.text.parity import fast_path_obstacle, plain_path, vocabulary_of
from covey.types import Column

SIZE = len(tiny.WORDS)
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = [  # the family, its options, and why it takes the plain path
    *((family, {}, None) for family in tiny.FAST_FAMILIES),
    ("gpt2", {}, None),
    ("phi3", {}, None),
    ("qwen3_moe", {"num_experts": 4, **EXPERTS}, None),
    ("gpt_oss", {"num_local_experts": 4, **EXPERTS, **tiny.ALTERNATING}, "attention takes s_aux"),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
    (
        "qwen3_5_text",
        {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2, "linear_num_key_heads": 2},
        "linear_attention layers",
    ),
    ("mamba", {}, "slower plain path"),
    ("bloom", {}, "attention cannot be replaced"),
    ("cohere", {}, "changes its logits"),
    ("phi", {}, "not a plain matrix"),
    ("roberta", {"is_decoder": True}, "a whole forward pass for each token"),  # `generate` shifts its positions
    ("doge", {}, "a mask of its own"),
]


@pytest.mark.parametrize(("family", "options", "obstacle"), MODELS)
def test_a_model_takes_its_path_and_gets_the_librarys_gradient(tmp_path, caplog, family, options, obstacle):
    model = tiny.make_model(family, **options)
    with (
        caplog.at_level("INFO"),
        tiny.assembled(tiny.make_recipe(tmp_path, model), "optimizer.max_grad_norm=null") as parts,
    ):
        groups = parts.groups()
        parts.roles.policy.update([groups], step=1)
    assert (f"on the {'plain' if obstacle else 'fast'} path") in caplog.text
    assert obstacle is None or obstacle in caplog.text

    num_tokens = sum(len(sample.response_ids) for group in groups for sample in group.samples)
    for group in groups:
        for member, sample in enumerate(group.samples):
            logprobs = tiny.library_logprobs(model, sample.prompt.ids.tolist(), sample.response_ids.tolist())
            sampler, advantage = (
                group.columns[c][member, : len(logprobs)] for c in (Column.SAMPLER_LOGPROB, Column.ADVANTAGE)
            )
            torch.testing.assert_close(sampler, logprobs, atol=1e-4, rtol=0)
            (-(advantage * logprobs).sum() / num_tokens).backward()
    state = parts.roles.policy.optimizer.state
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    actual = torch.cat([10 * state[name].exp_avg.flatten() for name, _ in model.named_parameters()])
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_gemma_3_with_a_vision_tower_trains_its_text_on_the_fast_path(tmp_path):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    text = {**tiny.SHAPE, **tiny.FAST_FAMILIES["gemma3_text"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=120
    )
    model = transformers.AutoModelForCausalLM.from_config(config)

    run = covey.train(tiny.make_recipe(tmp_path, model), ["system.path=fast"])

    assert tiny.read_metrics(run)[2]["training/rollout_probs_diff_max"] < 1e-5
    trained = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    for (name, before), after in zip(model.named_parameters(), trained.parameters(), strict=True):
        assert torch.equal(before, after) != ("language_model" in name), name


def test_a_fault_that_only_the_numbers_show_is_found():
    model = tiny.make_model()
    # Each token now reads its neighbour in the stream, which in a packed one may belong to another response.
    model.model.layers[0].mlp.register_forward_hook(
        lambda _module, _inputs, output: output + 0.01 * torch.nn.functional.pad(output, (0, 0, 1, -1))
    )
    assert "log-probabilities there differ" in fast_path_obstacle(model, vocabulary_of(model.config, SIZE), 100)
    assert plain_path(model, SIZE, 100).batching is Batching.UNCACHED


def test_a_window_that_attention_is_not_told_of_matters_once_the_run_can_reach_it():
    model = tiny.make_model("qwen2", sliding_window=60)
    model.model.layers[0].self_attn.sliding_window = None
    assert fast_path_obstacle(model, vocabulary_of(model.config, SIZE), 60) is None
    assert "differ from the library's" in fast_path_obstacle(model, vocabulary_of(model.config, SIZE), 100)


@pytest.mark.parametrize(
    ("family", "options", "path"),
    [
        ("llama", {"sliding_window": 30}, "fast"),  # its forward pass ignores the window,
        ("llama", {"sliding_window": 30}, "plain"),  # but the cache in `generate` obeys it
        (
            "llama4_text",
            {"attention_chunk_size": 30, "floor_scale": 30, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32},
            "auto",
        ),
    ],
)
def test_sampler_and_trainer_agree_past_a_models_spans(tmp_path, family, options, path):
    recipe = tiny.make_recipe(tmp_path, tiny.make_model(family, **options))
    run = covey.train(recipe, ["sampling.max_response_length=50", "train.steps=1", f"system.path={path}"])
    assert tiny.read_metrics(run)[1]["training/rollout_probs_diff_max"] < 1e-5


def test_the_plain_path_recomputes_with_the_attention_that_it_ran(recipe):
    # On some GPUs, torch's own choice differs from ours in just this way.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        run = covey.train(recipe, ["system.path=plain", "system.recompute=true"])
    assert tiny.read_metrics(run)[2]["actor/grad_norm"] > 0


def test_a_model_that_ignores_left_padding_is_not_padded():
    assert plain_path(tiny.make_model("rwkv", attention_hidden_size=32), SIZE, 100).batching is not Batching.PADDED


def test_asking_for_the_fast_path_in_vain_stops_the_run(tmp_path):
    with pytest.raises(covey.UserError, match="cannot take the fast path: it changes its logits"):
        covey.train(tiny.make_recipe(tmp_path, tiny.make_model("cohere")), ["system.path=fast"])


def test_a_model_that_sees_the_future_is_refused(tmp_path):
    with pytest.raises(covey.UserError, match="cannot be trained"):
        covey.train(tiny.make_recipe(tmp_path, tiny.make_model("bert")))


def test_a_checkpoints_own_sampling_defaults_are_not_applied(recipe):
    defaults = transformers.GenerationConfig(eos_token_id=2, repetition_penalty=3.0, do_sample=True, top_k=2)
    defaults.save_pretrained(recipe["model"]["path"])
    run = covey.train(recipe, ["system.path=plain"])
    assert tiny.read_metrics(run)[1]["training/rollout_probs_diff_max"] < 1e-5
    assert transformers.GenerationConfig.from_pretrained(run / "model").repetition_penalty == 3


def test_a_length_at_which_the_position_encoding_would_shift_is_refused(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 1e4}
    recipe = tiny.make_recipe(
        tmp_path, tiny.make_model("phi3", rope_parameters=rope, original_max_position_embeddings=40)
    )
    with pytest.raises(covey.UserError, match=r"may reach 47\. The model trains on up to 40"):
        covey.train(recipe)
    run = covey.train(recipe, ["sampling.max_response_length=9", "system.path=fast"])
    assert tiny.read_metrics(run)[2]["training/rollout_probs_diff_max"] < 1e-5
