"""Checkpoints, ours and verl's, as folders that the plain libraries load."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import covey
import tiny
from covey.export import export
from covey.launchers import merge_model
from covey.types import Column
from verl_checkpoint import write_verl_checkpoint

IDS = torch.tensor([[1, 11, 12, 13, 14]])
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def assert_scores_as_the_trainer_did(model, run):
    """The step after the checkpoint logged how the trainer saw its samples."""
    lines = tiny.read_lines(run / "samples" / "2.jsonl")
    entropies = []
    for line in lines:
        logits = model(torch.tensor([line["prompt_ids"] + line["response_ids"]])).logits
        entropies.append(
            torch.distributions.Categorical(logits=logits[0, len(line["prompt_ids"]) - 1 : -1, :100]).entropy()
        )
    assert torch.cat(entropies).mean().item() == pytest.approx(tiny.read_metrics(run)[2]["actor/entropy"], rel=1e-5)


def assert_has_its_tokenizer(folder):
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.make_tokenizer().chat_template
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [2, 7]


@pytest.mark.parametrize(("family", "options"), [("qwen2", {}), ("qwen3_moe", MOE), ("gpt2", {})])
def test_c4_a_full_run_exports_whole_and_without_its_base(tmp_path, family, options):
    recipe = tiny.make_recipe(tmp_path, tiny.make_model(family, **options))
    run = covey.train(
        recipe, ["checkpoint.every=1", "optimizer.lr=0.03", "checkpoint.export=true", "system.recompute=true"]
    )
    shutil.rmtree(tmp_path / "model")
    shutil.rmtree(run / "global_step_1" / "actor" / "optimizer")

    export(run / "global_step_1", tmp_path / "first")
    for folder in (tmp_path / "first", run / "global_step_1" / "actor" / "huggingface"):
        assert_scores_as_the_trainer_did(model := load(folder), run)
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == (family != "qwen3_moe")
        assert_has_its_tokenizer(folder)
    export(run, tmp_path / "latest", dtype="bfloat16")
    assert torch.equal(load(tmp_path / "latest").lm_head.weight, load(run / "model").lm_head.weight.bfloat16())


def test_c4_a_lora_run_exports_as_an_adapter_and_merged(recipe, tmp_path):
    run = covey.train(recipe, ["checkpoint.every=1", "optimizer.lr=0.03", "lora.rank=4", "lora.alpha=12"])
    export(run / "global_step_1", tmp_path / "adapter")
    export(run / "global_step_1", tmp_path / "merged", "merged")
    merge_model(
        ["merge", "--backend", "fsdp", f"--local_dir={run}/global_step_1/actor", f"--target_dir={tmp_path}/verl"]
    )

    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (4, 12)
    assert_scores_as_the_trainer_did(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), run)
    assert_scores_as_the_trainer_did(merged := load(tmp_path / "merged"), run)
    assert_scores_as_the_trainer_did(
        peft.PeftModel.from_pretrained(tiny.make_model(), tmp_path / "verl" / "lora_adapter"), run
    )
    base = tiny.make_model().model.layers[0].mlp.up_proj.weight
    assert not torch.equal(merged.model.layers[0].mlp.up_proj.weight, base)
    assert torch.equal(load(tmp_path / "verl").model.layers[0].mlp.up_proj.weight, base.bfloat16())
    for name in ("adapter", "merged", "verl"):
        assert_has_its_tokenizer(tmp_path / name)

    tiny.make_model(seed=1).save_pretrained(tmp_path / "model")
    with pytest.raises(covey.UserError, match="no longer holds the weights"):
        export(run, tmp_path / "wrong", "merged")


@pytest.mark.parametrize(
    ("family", "options", "targets"),
    [("qwen2", {}, "[lm_head]"), ("qwen2", {}, "[embed_tokens]"), ("qwen3_moe", MOE, "[gate_proj,up_proj,down_proj]")],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_c4_an_adapter_on_tied_or_fused_weights_merges(tmp_path, family, options, targets):
    recipe = tiny.make_recipe(tmp_path, tiny.make_model(family, **options))
    run = covey.train(recipe, ["checkpoint.every=1", "optimizer.lr=0.03", "lora.rank=4", f"lora.targets={targets}"])
    export(run / "global_step_1", tmp_path / "merged", "merged")
    assert_scores_as_the_trainer_did(load(tmp_path / "merged"), run)


def test_a_model_with_its_own_code_exports_only_if_that_is_trusted(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "model" / "own_config.py").write_text(
        "from transformers import LlamaConfig\nclass OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
    )
    (tmp_path / "model" / "own_model.py").write_text(
        "from transformers import LlamaForCausalLM\nfrom .own_config import OwnConfig\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    classes = {"AutoConfig": "own_config.OwnConfig", "AutoModelForCausalLM": "own_model.Own"}
    (tmp_path / "model" / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": classes}))
    run = covey.train(recipe, ["model.trust_remote_code=true", "checkpoint.every=1"])

    with pytest.raises(covey.UserError, match="add --trust-remote-code"):
        export(run, tmp_path / "out")
    export(run / "global_step_1", tmp_path / "out", trust_remote_code=True)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert_scores_as_the_trainer_did(exported, run)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_exported_critic_is_where_a_new_run_starts(tmp_path, family):
    recipe = tiny.make_recipe(tmp_path, tiny.make_model(family))
    run = covey.train(recipe, ["algorithm.advantage=gae", "checkpoint.every=2", "critic_optimizer.lr=0.01"])
    export(run / "global_step_2" / "critic", tmp_path / "critic")
    with tiny.assembled(recipe, "algorithm.advantage=gae", f"critic.path={tmp_path / 'critic'}") as parts:
        (group, *_) = parts.groups()
    sample, critic = group.samples[0], transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "critic")
    expected = critic(torch.cat([sample.prompt.ids, sample.response_ids])[None]).logits[
        0, len(sample.prompt.ids) - 1 : -1, 0
    ]
    torch.testing.assert_close(group.columns[Column.VALUE][0, : len(expected)], expected)


@pytest.mark.parametrize("lora", [None, {"r": 4, "lora_alpha": 12}], ids=["full", "lora"])
def test_verls_run_is_never_overwritten_and_the_message_says_how_to_carry_on(recipe, tmp_path, lora):
    run = tmp_path / "run"
    stored = write_verl_checkpoint(run / "global_step_20" / "actor", recipe["model"]["path"], lora=lora).eval()
    (run / "latest_checkpointed_iteration.txt").write_text("20")
    before = set(run.rglob("*"))
    for overrides in (
        [],
        ["checkpoint.resume=never", "run.reuse_dir=true"],
        ["run.dir=null", f"checkpoint.resume={run}/global_step_20"],
    ):
        with pytest.raises(
            covey.UserError, match=f"written by verl.*\n  covey export {run}/global_step_20 OUT --merge"
        ):
            covey.train(recipe, overrides)
    assert set(run.rglob("*")) == before

    export(run, tmp_path / "out", "merged")
    torch.testing.assert_close(load(tmp_path / "out")(IDS).logits, stored(IDS).logits, rtol=1e-4, atol=1e-4)
    covey.train(recipe, [f"model.path={tmp_path / 'out'}", "model.tokenizer=null", f"run.dir={tmp_path / 'next'}"])

    merge_model(
        ["merge", "--backend", "fsdp", f"--local_dir={run}/global_step_20/actor", f"--target_dir={tmp_path}/verl"]
    )
    assert load(tmp_path / "verl").dtype == torch.bfloat16
    if lora:
        adapted = peft.PeftModel.from_pretrained(tiny.make_model(), tmp_path / "verl" / "lora_adapter")
        torch.testing.assert_close(adapted(IDS).logits, stored(IDS).logits)


def test_the_merger_may_write_into_the_checkpoints_own_description(recipe):
    run = covey.train(recipe, ["checkpoint.every=2"])
    actor = run / "global_step_2" / "actor"
    merge_model(["merge", f"--local_dir={actor}", f"--target_dir={actor / 'huggingface'}"])
    assert torch.equal(
        load(actor / "huggingface").lm_head.weight.bfloat16(), load(run / "model").lm_head.weight.bfloat16()
    )
    assert list(tiny.read_metrics(covey.train(recipe, ["train.steps=3"]))) == [1, 2, 3]


def test_export_names_what_is_wrong_and_leaves_nothing_behind(recipe, tmp_path):
    run = covey.train(recipe, ["checkpoint.every=2"])
    (shard,) = run.glob("global_step_2/actor/model/*.safetensors")
    shard.unlink()
    before = set(tmp_path.rglob("*"))
    for source, out, message in [
        (tmp_path / "absent", "out", "There is no folder"),
        (tmp_path / "tokenizer", "out", "holds no checkpoint"),
        (run, "model", "is not an empty folder"),
        (run, "out", f"{shard.name} is missing"),
    ]:
        with pytest.raises(covey.UserError, match=message):
            export(source, tmp_path / out)
    assert set(tmp_path.rglob("*")) == before
