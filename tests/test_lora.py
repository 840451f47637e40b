"""LoRA: against PEFT's own model, and its reference policy."""

import json
from dataclasses import replace

import peft
import pytest
import safetensors.torch
import torch
import transformers

import covey
import tiny
from covey.text.footprints import footprint
from covey.training import memory
from covey.types import Column, Weights, stack
from test_trainer import assert_equal

LORA = ["lora.rank=4", "lora.alpha=12"]


def save_adapter(folder, **options):
    """One that has been trained: neither of its matrices is zero."""
    model = tiny.make_model()
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"], "lora_dropout": 0.3, **options}
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options)).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("overrides", [[], ["system.dtype=bfloat16", "system.recompute=true"], ["system.path=plain"]])
def test_reward_rises_and_only_the_adapter_is_saved(recipe, capsys, overrides):
    recipe["reward"]["function"] = recipe["reward"]["function"].replace(":varied", ":share_of_digits")
    run = covey.train(
        recipe, [*LORA, "train.steps=20", "optimizer.lr=0.01", "sampling.n=8", "algorithm.kl_coef=0.001", *overrides]
    )
    steps = list(tiny.read_metrics(run).values())
    assert steps[-1]["critic/score/mean"] > steps[0]["critic/score/mean"] + 0.2
    assert steps[0]["actor/kl_loss"] < 1e-6 < 0.1 < steps[-1]["actor/kl_loss"]
    assert all(".lora_" in name for name in safetensors.torch.load_file(run / "model" / "adapter_model.safetensors"))
    output = capsys.readouterr().out
    assert "The reference policy is the base model" in output
    assert ("on the fast path" in output) == ("system.path=plain" not in overrides)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"target_modules": ["lm_head", "v_proj"]}], ids=str)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_n1_the_gradient_is_pefts_whatever_the_split(recipe, tmp_path, options):
    adapted = save_adapter(tmp_path / "adapter", **options)
    for max_tokens in (1, 1000):
        overrides = [f"lora.adapter={tmp_path / 'adapter'}", "optimizer.max_grad_norm=null"]
        with tiny.assembled(recipe, *overrides, f"system.micro_batch_tokens={max_tokens}") as parts:
            groups = parts.groups()
            metrics = parts.roles.policy.update([groups], step=1)
        samples, mask = [sample for group in groups for sample in group.samples], stack(groups, Column.MASK)
        logprobs = [tiny.library_logprobs(adapted, s.prompt.ids.tolist(), s.response_ids.tolist()) for s in samples]
        adapted.zero_grad()
        (-stack(groups, Column.ADVANTAGE)[mask] * torch.cat(logprobs)).mean().backward()
        expected = {name: p.grad for name, p in adapted.get_base_model().named_parameters() if p.requires_grad}
        assert parts.roles.policy.optimizer.state.keys() == expected.keys()
        for name, state in parts.roles.policy.optimizer.state.items():
            assert_equal(10 * state.exp_avg, expected[name], 1e-4)
        assert metrics["training/rollout_probs_diff_max"].value < 1e-5


def test_n4_after_a_large_update_the_sampler_is_the_new_adapter(recipe, tmp_path):
    with tiny.assembled(recipe, *LORA, "optimizer.lr=0.1") as parts:
        policy, greedy = parts.roles.policy, replace(parts.plan.draws(1)[0], n=1, greedy=True)
        (before,) = parts.sample([greedy])
        policy.update([parts.groups()], step=1)
        parts.roles.sampler.load(policy.weights())
        (after,) = parts.sample([greedy])
        policy.export(tmp_path / "trained")
        *most, (last, _) = policy.weights().tensors
        with pytest.raises(covey.RunError, match=f"no new value for {last}"):
            parts.roles.sampler.load(Weights(2, most))

    trained, prompt = peft.PeftModel.from_pretrained(tiny.make_model(), tmp_path / "trained"), greedy.row.prompt_ids
    options = {"max_new_tokens": 16, "suppress_tokens": list(range(100, 128)), "eos_token_id": [2, 7]}
    expected = trained.generate(prompt[None], **options)[0, len(prompt) :]
    assert before.samples[0].response_ids.tolist() != after.samples[0].response_ids.tolist() == expected.tolist()


def test_n4_an_adapter_that_fits_no_layer_stops_the_run_before_weights_load(recipe, tmp_path):
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(covey.UserError, match=r"Cannot attach the adapter: .*query.*Check lora\.targets"):
        covey.train(recipe, [*LORA, "lora.targets=[query]"])


@pytest.mark.parametrize("fault", ["renamed", "missing", "reshaped"])
def test_n4_an_adapter_with_an_unmatched_tensor_is_refused_by_name(recipe, tmp_path, fault):
    save_adapter(tmp_path / "adapter")
    path, name = (
        tmp_path / "adapter" / "adapter_model.safetensors",
        "base_model.model.model.layers.1.mlp.down_proj.lora_A.weight",
    )
    tensors = safetensors.torch.load_file(path)
    tensor = tensors.pop(name)
    tensors |= {"renamed": {name.replace(".1.", ".9."): tensor}, "missing": {}, "reshaped": {name: tensor[:2]}}[fault]
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(covey.UserError, match=name):
        covey.train(recipe, [f"lora.adapter={tmp_path / 'adapter'}"])


@pytest.mark.parametrize(
    ("reference", "said"),
    [("base", "Warning: The reference policy is the bare base"), ("start", "is the starting policy")],
)
def test_n11_the_run_says_what_the_reference_is(recipe, tmp_path, capsys, reference, said):
    save_adapter(tmp_path / "adapter")
    overrides = [f"lora.adapter={tmp_path / 'adapter'}", f"lora.reference={reference}", "algorithm.kl_coef=0.1"]
    metrics = tiny.read_metrics(covey.train(recipe, [*overrides, "optimizer.lr=0.01"]))
    assert said in capsys.readouterr().out
    assert metrics[1]["actor/kl_loss"] < 1e-6 if reference == "start" else metrics[1]["actor/kl_loss"] > 0.01
    assert metrics[2]["actor/kl_loss"] > 1e-3


def test_the_reference_takes_no_memory_and_frozen_weights_have_no_state(recipe):
    with tiny.assembled(
        recipe, *LORA, "lora.exclude=.*mlp.*", "algorithm.kl_coef=0.1", "system.dtype=bfloat16"
    ) as parts:
        parts.roles.policy.update([parts.groups()], step=1)
        policy = parts.roles.policy.model.model.model
        reference = dict(parts.roles.annotators)["ref"]._model.model.model
        trained = parts.roles.policy.optimizer.parameters
    assert {p.data_ptr() for p in reference.parameters()} < {p.data_ptr() for p in policy.parameters()}
    assert len(trained) == 2 * 4 * 2
    assert all(map(torch.equal, reference.parameters(), tiny.make_model().bfloat16().parameters()))
    size, num_trained = footprint(policy, torch.bfloat16), sum(parameter.numel() for parameter in trained.values())
    assert (
        memory.resident_bytes(size, None, parts.plan.recipe, torch.bfloat16)
        == 2 * size.num_parameters + 18 * num_trained
    )


def test_n7_a_stored_adapter_is_not_rounded_by_a_bf16_run(recipe, tmp_path):
    save_adapter(tmp_path / "adapter")
    run = covey.train(recipe, [f"lora.adapter={tmp_path / 'adapter'}", "system.dtype=bfloat16", "optimizer.lr=0"])
    before, after = (
        safetensors.torch.load_file(f / "adapter_model.safetensors") for f in (tmp_path / "adapter", run / "model")
    )
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert (
        json.loads((run / "model" / "adapter_config.json").read_text())["base_model_name_or_path"]
        == recipe["model"]["path"]
    )
    assert transformers.AutoModelForCausalLM.from_pretrained(run / "model").active_adapters() == ["default"]


@pytest.mark.parametrize(
    ("targets", "warning"), [("all-linear", "leaves out this model's experts"), ("[down_proj]", "rounds small changes")]
)
def test_fused_experts_are_adapted_only_if_named_and_then_with_a_warning(tmp_path, capsys, targets, warning):
    model = tiny.make_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    run = covey.train(tiny.make_recipe(tmp_path, model), [*LORA, f"lora.targets={targets}", "system.dtype=bfloat16"])
    names = safetensors.torch.load_file(run / "model" / "adapter_model.safetensors")
    assert {"experts" in name for name in names} == {targets != "all-linear"}
    assert warning in capsys.readouterr().out
