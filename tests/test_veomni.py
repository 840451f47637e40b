"""What is particular to VeOmni as the trainer. `test_trainers.py` has the contract that it shares with covey's."""

import logging
from importlib.util import find_spec

import pytest

import covey
import test_gpu
import tiny
import tiny_pipelines
from covey.backends.veomni import support
from covey.compat import translate
from covey.recipe import load_recipe
from covey.recipe.notices import text_notices
from test_sharding import build
from test_trainers import FAMILIES, KL, needs_veomni, on_one_rank

VEOMNI = "system.trainer=veomni"
ACTOR = "actor_rollout_ref.actor"
without_veomni = pytest.mark.skipif(bool(find_spec("veomni")), reason="VeOmni is installed")


def pretend_installed(folder, monkeypatch, version="0.1.12"):
    for name in ("veomni", "veomni-0.dist-info"):
        (folder / name).mkdir()
    (folder / "veomni-0.dist-info" / "METADATA").write_text(f"Name: veomni\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)


def translated(*arguments, module="verl.trainer.main_ppo"):
    return translate(module, ["data.train_files=a", "actor_rollout_ref.model.path=b", *arguments])


def translated_for_diffusion():
    command = ["diffusion/model_engine=veomni_diffusion", "actor_rollout_ref.rollout.n=2"]
    return translated(*command, module="verl_omni.trainer.main_diffusion")


@without_veomni
def test_without_it_the_error_gives_the_extra(recipe):
    with pytest.raises(covey.UserError, match=r"system.trainer=veomni needs .*pip install '\.\[veomni\]'"):
        covey.train(recipe, [VEOMNI])


@pytest.mark.parametrize("version", ["0.1.12", "0.1.13"])
def test_an_untested_version_is_named(tmp_path, monkeypatch, caplog, version):
    pretend_installed(tmp_path, monkeypatch, version)
    monkeypatch.setattr(logging.getLogger("covey"), "propagate", True)
    support.check_installed()
    said = f"VeOmni {version} is installed, but covey has been tested only with 0.1.12"
    assert (said in caplog.text) == (version != "0.1.12")


def test_the_version_in_verl_omnis_guide_is_too_old_and_its_command_runs_without_it(tmp_path, monkeypatch):
    pretend_installed(tmp_path, monkeypatch, "0.1.11")
    with pytest.raises(covey.UserError, match=r"needs VeOmni 0.1.12 or newer, and 0.1.11 is installed.*your torch"):
        support.check_installed()
    assert translated_for_diffusion().recipe.system.trainer == "covey"


def test_it_takes_the_families_that_the_contract_covers_and_no_other(tmp_path, monkeypatch):
    assert set(support.TESTED_MODELS) == set(FAMILIES)
    pretend_installed(tmp_path, monkeypatch)
    with pytest.raises(covey.UserError, match=r"cannot train a mistral model.*it takes gemma3_text, llama"):
        covey.train(tiny.make_recipe(tmp_path, tiny.make_model("mistral")), [VEOMNI])


@pytest.mark.parametrize(
    ("override", "message"),
    [("system.engine=vllm", "only beside covey's trainer"), ("system.trainer_kernels={attn: sdpa}", "rms_norm")],
)
def test_recipes_that_it_cannot_run_are_refused(recipe, override, message):
    with pytest.raises(covey.UserError, match=message):
        load_recipe(recipe, [VEOMNI, override])


def test_its_kernels_have_no_effect_on_coveys_trainer(recipe):
    notices = text_notices(load_recipe(recipe, ["system.trainer_kernels={moe: eager}"]), True, ())
    assert any(notice.startswith("system.trainer_kernels has no effect") for notice in notices)


@pytest.mark.parametrize("switch", ["model_engine=veomni", f"{ACTOR}.strategy=veomni"])
def test_verls_keys_choose_it_with_their_own_defaults(switch):
    keys = ("fsdp_size=2", "ulysses_parallel_size=4", "mixed_precision=False", "expert_parallel_size=2")
    others = ["trainer.n_gpus_per_node=4", f"{ACTOR}.optim.optimizer=adamw", f"{ACTOR}.optim.lr_min=0.0"]
    translation = translated(switch, *others, *(f"{ACTOR}.veomni.{key}" for key in keys))
    system, cluster = translation.recipe.system, translation.recipe.cluster
    assert (system.trainer, system.dtype, cluster.shards, cluster.sequence_parallel) == ("veomni", "float32", 2, 4)
    assert translation.recipe.optimizer.schedule == "cosine"
    assert any(notice.startswith("Ignored") and "expert_parallel_size" in notice for notice in translation.notices)
    assert translated(switch, f"{ACTOR}.optim.lr_scheduler_type=constant").recipe.optimizer.schedule == "constant"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"{ACTOR}.veomni.param_offload=True"], "Add model_engine=veomni"),
        (["model_engine=veomni", f"{ACTOR}.optim.lr_min=1e-7"], "Use min_lr_ratio"),
        (["model_engine=veomni", f"{ACTOR}.optim.optimizer=muon"], "an optimiser other than AdamW"),
        (["model_engine=veomni", "critic.strategy=megatron"], "another training engine"),
    ],
)
def test_verls_keys_that_would_not_be_obeyed_are_refused(arguments, message):
    with pytest.raises(covey.UserError, match=message):
        translated(*arguments)


@without_veomni
def test_verl_omnis_key_chooses_it_where_it_is_installed(tmp_path, monkeypatch):
    without = translated_for_diffusion()
    assert without.recipe.system.trainer == "covey"
    assert any("pip install '.[veomni]'" in notice for notice in without.notices)
    pretend_installed(tmp_path, monkeypatch)
    assert translated_for_diffusion().recipe.system.trainer == "veomni"


@needs_veomni
def test_the_policy_and_the_reference_are_its_models_and_it_says_nothing(recipe, capfd):
    models = on_one_rank(build, recipe, [VEOMNI, KL])
    for runner in (models.policy.model.model, models.reference._model.model):
        assert type(runner.model).__module__.startswith("veomni.")
        assert hasattr(runner, "clip_grad_norm_")  # which VeOmni gives to what it has sharded
    assert "veomni" not in "".join(capfd.readouterr()).lower()


@needs_veomni
@pytest.mark.parametrize("kernel", ["liger_kernel", "nonesuch"])
def test_v2_a_named_kernel_that_fails_stops_the_run(recipe, kernel):
    with pytest.raises(covey.UserError, match=rf"does not run here with rms_norm={kernel}: .* to eager"):
        covey.train(recipe, [VEOMNI, f"system.trainer_kernels={{rms_norm: {kernel}}}"])


@needs_veomni
def test_a_model_that_trains_in_two_types_is_refused(tmp_path):
    with pytest.raises(covey.UserError, match="some weights in fp32 and others in bf16"):
        covey.train(tiny_pipelines.make_recipe(tmp_path, "wan"), [VEOMNI, "system.dtype=bfloat16"])


@needs_veomni
@pytest.mark.gpu
def test_reward_rises_in_bf16_with_its_layers_compiled(tmp_path):
    model = tiny.make_model("qwen3", **test_gpu.SMALL)
    test_gpu.assert_learns(test_gpu.train(tmp_path, model, VEOMNI, "train.steps=25"))
