"""VeRL-Omni's commands: their translation, and the example scripts from the command line to the end of a run."""

import functools
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import yaml

import tiny
import tiny_judge
import tiny_pipelines
from covey import UserError, commands, compat
from covey.compat.diffusion_keys import MAPPED, OLDER
from covey.data import ocr
from covey.recipe import load_recipe
from covey.recipe.loading import every_setting

MAIN = "verl_omni.trainer.main_diffusion"
EXAMPLES = Path(__file__).parents[1] / "examples" / "flowgrpo_trainer"
SCRIPTS = {
    "seed-flowgrpo": "run_qwen_image_ocr_lora.sh",
    "seed-flowgrpo-npu": "run_qwen_image_ocr_lora_npu.sh",
    "seed-flowgrpo-veomni": "run_qwen_image_ocr_veomni.sh",
}
ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
LOSS, PIPELINE, ALGO, VAL = f"{ACTOR}.diffusion_loss", f"{ROLLOUT}.pipeline", f"{ROLLOUT}.algo", f"{ROLLOUT}.val_kwargs"
CORRECTION, FUNCTION, JUDGE = "algorithm.rollout_correction", "reward.custom_reward_function", "reward.reward_model"
STOCK = "verl_omni/utils/reward_score"
NFT, DPO, MIX = (f"{MODEL}.algorithm={name}" for name in ("diffusion_nft", "dpo", "mix_grpo"))
WINDOW = f"{ALGO}.sde_window_size=2"
SUM = "reward.reward_manager.name=MultiVisualRewardManager"
SERVED = f"{FUNCTION}.path=r.py {JUDGE}.enable=True {JUDGE}.model_path=j"
JUDGES_POOL = f"{JUDGE}.enable_resource_pool=True {JUDGE}.nnodes=2 {JUDGE}.n_gpus_per_node=3"


def translate(arguments=""):
    return compat.translate(MAIN, [f"{ROLLOUT}.n=2", *arguments.split()])


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def real(shared):
    return {command["name"]: command for command in json.loads((shared / "commands" / "diffusion.json").read_text())}


def test_the_defaults_are_verl_omnis():
    recipe = translate(f"{MODEL}.lora_rank=4").recipe
    assert (recipe.diffusion.method, recipe.diffusion.clip, recipe.data.overlong) == ("flow_grpo", 1e-4, "left")
    assert (recipe.lora.alpha, recipe.lora.init, recipe.system.attention) == (64, "gaussian", "native")
    assert (recipe.train.prompts_per_step, recipe.train.prompts_per_update, recipe.train.epochs) == (1024, 256, 30)
    assert (recipe.run.dir, recipe.run.trackers) == ("checkpoints/verl_examples/ocr", ["wandb"])
    assert (recipe.denoising, recipe.val_denoising) == (type(recipe.denoising)(), type(recipe.val_denoising)())
    assert "seed" not in recipe.model_fields_set  # so that a resumed run takes its checkpoint's
    assert "seed" not in yaml.safe_load(translate().as_yaml())


def test_the_tables_name_real_settings_and_keys():
    assert {mapped.setting for mapped in MAPPED.values()} - {""} <= dict(every_setting()).keys()
    assert set(OLDER.values()) <= MAPPED.keys()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"{LOSS}.loss_mode=grpo_guard {LOSS}.clip_ratio=2e-6", "diffusion: {method: grpo_guard, clip: 2.0e-6}"),
        (
            f"{LOSS}.loss_mode=flow_dppo {LOSS}.kl_mask_threshold=0.1 {LOSS}.add_kl_coefficient=False",
            "diffusion: {method: flow_dppo, dppo_threshold: 0.1, dppo_scale_kl: false}",
        ),
        (
            f"{NFT} {LOSS}.mix_beta=0.1 {LOSS}.ref_kl_coef=0.2 {LOSS}.adaptive_weight_min=0.3 {LOSS}.adv_clip_max=2 "
            "algorithm.adv_mode=binary algorithm.timestep_fraction=0.5 algorithm.old_policy_update_interval=3",
            "{diffusion: {method: nft, advantage_clip: 2}, algorithm: {kl_coef: 0.2}, "
            "nft: {beta: 0.1, min_weight: 0.3, advantage_mode: binary, timestep_share: 0.5, update_every: 3}}",
        ),
        (f"{NFT} algorithm.old_policy_decay_schedule=linear_to_0_5", "nft: {decay: linear_to_0_5}"),
        (f"{NFT} algorithm.old_policy_decay_schedule=linear_to_0_5 algorithm.old_policy_decay=0", "nft: {decay: 0}"),
        (f"{NFT} {ACTOR}.use_kl_loss=True {WINDOW}", "{algorithm: {kl_coef: 0}, denoising: {window: null}}"),
        (f"{DPO} {LOSS}.dpo_beta=100", "diffusion: {method: dpo, dpo_beta: 100, offline: false}"),
        (
            f"{DPO} algorithm.sample_source=offline trainer.test_freq=5 {FUNCTION}.path={STOCK}/clap.py",
            "{diffusion: {offline: true}, data: {val_files: []}, validation: {every: null}, reward: {function: null}}",
        ),
        (
            f"{WINDOW} {ALGO}.sde_window_range=[1,7]",
            "denoising: {window: 2, window_range: [1, 7], window_start: image}",
        ),
        (f"{MIX} {WINDOW} {ALGO}.sde_window_seed=3", "denoising: {window_start: step, window_seed: 3}"),
        (
            f"{MIX} {WINDOW} {ALGO}.sample_strategy=progressive {ALGO}.iters_per_group=4",
            "{denoising: {window_start: progressive, window_every: 4}, diffusion: {method: flow_grpo}}",
        ),
        (
            f"{MODEL}.algorithm=dance_grpo algorithm.global_std=False algorithm.norm_adv_by_std_in_grpo=False",
            "{denoising: {shared_noise: true}, diffusion: {global_std: true}, algorithm: {normalize_by_std: true}}",
        ),
        (
            "algorithm.global_std=False algorithm.norm_adv_by_std_in_grpo=False",
            "{denoising: {shared_noise: false}, diffusion: {global_std: false}, algorithm: {normalize_by_std: false}}",
        ),
        (f"{ACTOR}.use_kl_loss=True", "{algorithm: {kl_coef: 0.001}, diffusion: {log_kl: false}}"),
        (f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_coef=0", "{algorithm: {kl_coef: 0}, diffusion: {log_kl: true}}"),
        (
            f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=3",
            "correction: {weights: token, max_weight: 3, bypass: false}",
        ),
        (
            f"{CORRECTION}.bypass_mode=True {CORRECTION}.rollout_is=token "
            f"{CORRECTION}.rollout_rs=seq_mean_k1 {CORRECTION}.rollout_rs_threshold=0.5_2.0",
            "correction: {weights: null, bypass: true, reject: {seq_mean_k1: [0.5, 2]}}",
        ),
        (f"{PIPELINE}.true_cfg_scale=4", "{denoising: {guidance: 4}, val_denoising: {guidance: null}}"),
        (f"{PIPELINE}.guidance_scale=3 {PIPELINE}.true_cfg_scale=1", "denoising: {guidance: 3}"),
        (f"{PIPELINE}.guidance_scale=null {PIPELINE}.true_cfg_scale=2", "denoising: {guidance: 2}"),
        (f"{PIPELINE}.guidance_scale=3 {VAL}.pipeline.guidance_scale=1", "val_denoising: {guidance: 1}"),
        (
            f"{PIPELINE}={{height:32,width:48,num_frames:5,num_inference_steps:6,max_sequence_length:7}} "
            f"{MODEL}.pipeline.height=32 {ALGO}.sde_type=cps {ALGO}.noise_level=0.7",
            "denoising: {height: 32, width: 48, frames: 5, steps: 6, max_text_length: 7, sde: cps, noise_level: 0.7}",
        ),
        (
            f"{VAL}.n=3 +{VAL}.seed=1 {VAL}.pipeline={{height:64,num_inference_steps:9}} {VAL}.algo.noise_level=0.5",
            "{validation: {n: 3}, val_denoising: {seed: 1, height: 64, width: null, steps: 9, noise_level: 0.5}}",
        ),
        (f"{MODEL}.lora_rank=4 {MODEL}.lora_init_weights=true", "lora: {init: uniform}"),
        (f"{MODEL}.custom_chat_template='{{{{messages}}}}</s>'", "model: {chat_template: '{{messages}}'}"),
        (f"{MODEL}.lora_adapter_path=a", "lora: {adapter: a, rank: 0}"),
        (f"{ACTOR}.fsdp_config.model_dtype=bf16", "{optimizer: {master_weights: true}, system: {dtype: auto}}"),
        (f"{ROLLOUT}.dtype=float32", "system: {dtype: float32}"),
        (
            f"{ACTOR}.grad_clip=2 {ACTOR}.optim.override_optimizer_config={{eps:1}}",
            "optimizer: {max_grad_norm: 2, eps: 1}",
        ),
        (f"{ROLLOUT}.seed=7", "seed: 7"),
        (f"{ROLLOUT}.seed=7 data.seed=7", "seed: 7"),
        ("data.truncation=error", "data: {overlong: error}"),
        (
            f"trainer.nnodes=2 trainer.n_gpus_per_node=4 {ROLLOUT}.tensor_model_parallel_size=2 "
            f"{ACTOR}.fsdp_config={{fsdp_size:4,ulysses_sequence_parallel_size:2}}",
            "cluster: {devices: 8, nodes: 2, shards: 4, tensor_parallel: 1, sequence_parallel: 1}",
        ),
        (f"{SERVED} {JUDGES_POOL}", "cluster: {pools: {judge: 6}}"),
        (f"{SERVED} {JUDGES_POOL} +covey.judge.url=u", "cluster: {pools: {}}"),
        (
            f"trainer.v1.trainer_mode=separate_async trainer.n_gpus_per_node=2 {ROLLOUT}.nnodes=1",
            "{cluster: {devices: 2, pools: {sampler: 2}}, train: {max_lag: 1}, correction: {weights: token}}",
        ),
        (f"{NFT} trainer.v1.trainer_mode=colocate_async", "{train: {max_lag: 1}, correction: {weights: null}}"),
        ("trainer.device=gpu trainer.resume_mode=enable", "{system: {device: cuda}, checkpoint: {resume: auto}}"),
        ("trainer.device=npu trainer.device=cpu", "system: {device: cpu}"),
        ("+trainer.rollout_data_dir=d trainer.rollout_data_save_freq=5", "run: {samples_dir: d, dump_every: 5}"),
        ("trainer.rollout_data_dir=d trainer.rollout_data_save_freq=0", "run: {samples_dir: null}"),
        (
            f"{FUNCTION}.path=/opt/x/{STOCK}/genrm_ocr.py {FUNCTION}.name=compute_score_ocr",
            "reward: {function: ocr_judge}",
        ),
        (
            f"{FUNCTION}.path=pkg://verl_omni.utils.reward_score.pickscore_reward",
            "reward: {function: pickscore, options: {caption: ground_truth}}",
        ),
        (f"{FUNCTION}.path=pkg://{STOCK}/unified_reward", "reward: {function: unified}"),
        (
            f"{FUNCTION}.path=r.py +{FUNCTION}.reward_kwargs.a=1",
            "reward: {function: 'r.py:compute_score', options: {a: 1}}",
        ),
        (
            f"{FUNCTION}.path=r.py {JUDGE}.enable=True {JUDGE}.model_path=j +covey.judge.batch_size=2",
            "{judge: {model: j, batch_size: 2}, reward: {timeout: 600}}",
        ),
        (
            f"{SUM} +reward.reward_functions.a={{path:{STOCK}/jpeg_compressibility.py,weight:0.5,required:true}} "
            "+reward.reward_functions.b={path:r.py,name:f,scale:2}",
            "reward: {parts: {a: {function: jpeg, weight: 0.5, options: {}}, "
            "b: {function: 'r.py:f', weight: 1, options: {scale: 2}}}}",
        ),
        (
            f"{SUM} +reward.reward_functions.a.path={STOCK}/clap.py +covey.reward.function=ocr",
            "reward: {function: ocr}",
        ),
    ],
)
def test_keys_reach_their_settings(arguments, expected):
    settings = translate(arguments).recipe.model_dump(mode="json")
    for section, wanted in yaml.safe_load(expected).items():
        found = settings[section]
        assert ({name: found[name] for name in wanted} if isinstance(wanted, dict) else found) == wanted


@pytest.mark.parametrize("trainer", ["_flash_3_varlen_hub", "native", "_native_npu"])
@pytest.mark.parametrize("sampler", ["FLASH_ATTN_3_HUB", "FLASH_ATTN_HUB", "FLASH_ATTN", "TORCH_SDPA"])
def test_any_pair_of_attention_backends_is_one_choice(trainer, sampler):
    translation = translate(f"{MODEL}.attn_backend={trainer} {ROLLOUT}.rollout_attn_backend={sampler}")
    assert translation.recipe.system.attention == (trainer if trainer == "native" else [trainer, "native"])
    assert "Ignored, since the sampler uses the trainer's attention: rollout_attn_backend." in translation.notices


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{LOSS}.clip_rato=1", f"Did you mean {LOSS}.clip_ratio"),
        (f"{ROLLOUT}.temperature=0.5", "There is no key"),
        (f"{ROLLOUT}.n=1", f"sampling.n is {ROLLOUT}.n"),
        (f"{WINDOW} {PIPELINE}.num_inference_steps=3", f"denoising.window_range is {ALGO}.sde_window_range"),
        (f"{LOSS}.loss_mode=ppo", "takes only flow_grpo"),
        (f"{LOSS}.loss_mode=distill_kl", "distillation"),
        (f"{ACTOR}.use_distill_loss=True", "distillation"),
        ("distillation.enabled=True", "distillation"),
        (f"{DPO} {LOSS}.loss_mode=flow_grpo", "algorithm is dpo, but .* needs flow_grpo"),
        ("algorithm.trainer_type=direct_preference", "needs policy_gradient"),
        (f"{NFT} {ROLLOUT}.rollout_adapter=default", "needs old"),
        ("algorithm.sample_source=offline", "needs diffusion.method=dpo"),
        (f"{PIPELINE}.true_cfg_scale=4 {PIPELINE}.guidance_scale=5", "one guidance scale"),
        (f"{PIPELINE}.guidance_scale=high", "should be a number"),
        (f"{MODEL}.algo.noise_level=0.5", "differs from the sampler"),
        (f"{VAL}.algo.sde_type=cps {VAL}.algo.noise_level=1", "cannot differ"),
        (f"{VAL}.pipeline.max_sequence_length=9", "another text length"),
        (f"{ALGO}.sde_contiguous=False", "scattered"),
        (f"+{PIPELINE}.output_type=latent", "takes only image"),
        (f"{ROLLOUT}.dtype=float16", "takes only"),
        (f"{MODEL}.lora_rank=4 {MODEL}.lora_init_weights=pissa", "takes only gaussian"),
        (f"{CORRECTION}.loss_type=reinforce", "takes only ppo_clip"),
        ("data.custom_cls.path=mine.py", "a user's own class"),
        (f"{SERVED} {JUDGE}.enable_resource_pool=True", f"{JUDGE}.nnodes is 0"),
        (f"{FUNCTION}.path={STOCK}/http_scorer_client.py", "http_scorer_client .which unpickles"),
        (f"{FUNCTION}.path={STOCK}/genrm_ocr.py {FUNCTION}.name=ocr", "Its name is compute_score_ocr"),
        (f"{FUNCTION}.path=r.py {JUDGE}.enable=True", "model_path must name"),
        (f"{JUDGE}.enable=True {JUDGE}.model_path=j", f"Give one in {FUNCTION}.path"),
        (SUM, "no rewards to add up"),
        (f"{SUM} +reward.reward_functions.a.weight=1", "a needs a path"),
    ],
)
def test_a_command_that_cannot_be_obeyed_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        translate(arguments)


@pytest.mark.parametrize(
    ("arguments", "notice"),
    [
        (f"{LOSS}.dpo_beta=1", "dpo_beta has no effect with loss_mode=flow_grpo"),
        (f"{NFT} {ALGO}.noise_level=0.5", "noise_level has no effect with loss_mode=diffusion_nft"),
        (f"{WINDOW} {ALGO}.sde_window_seed=1", "no effect without actor_rollout_ref.model.algorithm=mix_grpo"),
        (f"{ALGO}.sde_window_range=[0,3]", "no effect without actor_rollout_ref.rollout.algo.sde_window_size"),
        (f"{PIPELINE}.true_cfg_scale=4 {PIPELINE}.guidance_scale=1", "guides by 4"),
        (f"{VAL}.algo.sde_type=cps", "noise_level above 0"),
        (f"{JUDGE}.model_path=j", f"without {JUDGE}.enable=True"),
        ("+reward.reward_functions.a.path=r.py", "reward_functions has no effect without"),
        (f"{SUM} +reward.reward_functions.a={{path:r.py,required:false}}", "never counts as 0"),
        (f"{SUM} +reward.reward_functions.a.path=r.py {FUNCTION}.path=s.py", "path has no effect with"),
        (f"{MODEL}.lora_dtype=float32", "in fp32: lora_dtype"),
        (f"{ACTOR}.data_loader_seed=1", "data_loader_seed"),
        (f"diffusion/model_engine=veomni_diffusion {MODEL}.lora_rank=4", "in place of VeOmni"),
        ("trainer.device=npu", "takes an NPU if there is one"),
        (f"{ROLLOUT}.tensor_model_parallel_size=2", "each device whole images: tensor_model_parallel_size"),
        (f"{SERVED} {JUDGE}.nnodes=1", f"has no effect without {JUDGE}.enable_resource_pool=True"),
        (JUDGES_POOL, "without a judge that covey serves"),
    ],
)
def test_a_key_without_effect_is_reported(arguments, notice):
    assert notice in "\n".join(translate(arguments).notices)


def test_a_users_copy_of_a_reward_file_wins_but_verl_omnis_own_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(STOCK).mkdir(parents=True)
    for name in ("genrm_ocr", "hpsv3_reward"):
        Path(STOCK, f"{name}.py").touch()
        assert translate(f"{FUNCTION}.path={STOCK}/{name}.py").recipe.reward.function.startswith(f"{STOCK}/{name}.py:")
    Path("verl_omni/trainer").mkdir()
    translation = translate(f"{FUNCTION}.path={STOCK}/genrm_ocr.py")
    assert translation.recipe.reward.function == "ocr_judge"
    assert "stands in for" in translation.notices[0]


def test_a_config_file_can_build_on_verl_omnis(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [diffusion_trainer, _self_]\ndata: {train_batch_size: 3}\n")
    assert translate(f"--config-path={tmp_path} --config-name=mine").recipe.train.prompts_per_step == 3
    assert translate("--config-path=config --config-name=diffusion_trainer").recipe.train.prompts_per_step == 1024


@pytest.mark.parametrize(
    ("module", "name", "ours"),
    [
        ("genrm_ocr", "compute_score_ocr", "ocr_judge"),
        ("jpeg_compressibility", "compute_score", "jpeg"),
        ("pickscore_reward", "compute_score_pickscore", "pickscore"),
        ("unified_reward", "compute_score_unified_reward", "unified"),
    ],
)
def test_a_users_file_imports_the_reward_that_the_path_stands_for(module, name, ours):
    assert translate(f"{FUNCTION}.path={STOCK}/{module}.py {FUNCTION}.name={name}").recipe.reward.function == ours
    theirs = getattr(importlib.import_module(f"verl_omni.utils.reward_score.{module}"), name)
    assert theirs is importlib.import_module(f"covey.rewards.images.{ours}").compute_score


def test_translate_prints_a_recipe_and_imports_no_torch():
    arguments = [f"{ROLLOUT}.n=2", f"{FUNCTION}.path={STOCK}/genrm_ocr.py"]
    result = python("-X", "importtime", "-m", "covey", "translate", f"{MAIN}_v1", *arguments)
    assert load_recipe(yaml.safe_load(result.stdout)).reward.function == "ocr_judge"
    assert not re.search(r"\| +(torch|transformers|diffusers|numpy)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("module", "argument", "message"),
    [
        (MAIN, f"{FUNCTION}.path={STOCK}/hpsv3_reward.py", "hpsv3"),
        (f"{MAIN}_v1", "--config-name=offline_dpo_trainer", "offline_dpo_trainer.yaml"),
        ("verl_omni.trainer.main_omni", "algorithm.sample_source=offline", "policy_gradient needs online"),
    ],
)
def test_a_refused_command_exits_2_in_a_line(module, argument, message):
    result = python("-m", module, argument)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_each_real_command_translates_or_names_what_it_lacks(real):
    lacks = {
        "hpsv3": "hpsv3_reward",
        "drm": "latent_http_scorer_client",
        "offline-dpo": "offline_dpo_trainer.yaml",
        "ltx2": "clap .* imagebind",
        "bagel": "a pipeline other than",
    }
    for name, command in real.items():
        if "qwen3-omni" in name:
            continue  # tests/test_compat_features.py has these
        attempt = functools.partial(compat.translate, command["module"])
        if not (part := next((part for part in lacks if part in name), None)):
            translation = attempt([*command["args"], "data.seed=1"])
            assert len(translation.notices) <= 8, name
            assert load_recipe(yaml.safe_load(translation.as_yaml())) == translation.recipe, name
            continue
        with pytest.raises(UserError, match=lacks[part]):
            attempt(command["args"])
        if part == "hpsv3":  # and lacks nothing else
            assert attempt([*command["args"], "+covey.reward.function=jpeg"]).recipe.denoising.guidance == 5
        elif part == "offline-dpo":
            assert attempt([*command["args"][1:], "algorithm.sample_source=offline"]).recipe.diffusion.offline


def arguments_of(script, tmp_path, *extra):
    """What it gives `python3`, as told by a `python3` that only prints its arguments."""
    (tmp_path / "python3").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "python3").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "WORKSPACE": str(tmp_path / "my work, too")}
    lines = subprocess.check_output(["bash", EXAMPLES / "qwen_image" / script, *extra], env=environment, text=True)
    flag, module, *arguments = lines.splitlines()
    assert (flag, module) == ("-m", MAIN)
    return arguments


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_equals_the_guides_command(real, tmp_path, name):
    ours = compat.translate(MAIN, arguments_of(SCRIPTS[name], tmp_path, "data.seed=1"))
    theirs = compat.translate(MAIN, [*real[name]["args"], "data.seed=1", "trainer.n_gpus_per_node=1"])
    assert ours.recipe.model_dump_json().replace(f"{tmp_path}/my work, too/", "") == theirs.recipe.model_dump_json()


def test_the_bundled_recipe_equals_the_script_but_for_its_folders(tmp_path):
    script = compat.translate(MAIN, arguments_of(SCRIPTS["seed-flowgrpo"], tmp_path)).recipe
    places = {"seed": True, "run": True, "data": {"train_files", "val_files"}}
    bundled = load_recipe("qwen-image-ocr")
    assert bundled.reward.options == {"max_tokens": 256}  # which the script gives in a variable
    assert "GENRM_OCR_MAX_TOKENS:-256}" in (EXAMPLES / "qwen_image" / SCRIPTS["seed-flowgrpo"]).read_text()
    assert load_recipe("qwen-image-ocr", ["reward.options={}"]).model_dump(exclude=places) == script.model_dump(
        exclude=places
    )
    assert script.run.dir == "checkpoints/flow_grpo/qwen_image_ocr_lora"


def sizes(model):
    """What a user adds to a command to try it: the model, sizes, frequencies and device."""
    return [
        f"{MODEL}.path={model}",
        "data.max_prompt_length=1024",  # the tiny tokenizers make a token of each byte
        *("data.train_batch_size=2", f"{ACTOR}.ppo_mini_batch_size=1", f"{ROLLOUT}.n=2", "data.val_max_samples=1"),
        *(f"{section}.{side}=32" for section in (PIPELINE, f"{VAL}.pipeline") for side in ("height", "width")),
        f"{VAL}.pipeline.num_inference_steps=4",
        *("trainer.total_training_steps=1", "trainer.save_freq=1", "trainer.test_freq=1"),
        *("trainer.device=cpu", "trainer.n_gpus_per_node=1", "trainer.nnodes=1"),
    ]


def run_in(folder, *command):
    """As the guide does, with the workspace as the current folder."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    environment |= {"WORKSPACE": str(folder), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["WANDB_MODE"] = "offline"
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def write_ocr_rows(folder, layout="qwen_image"):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        (folder / f"{split}.txt").write_text("\n".join(tiny_pipelines.PROMPTS))
    return list(ocr.prepare(folder / layout, folder, layout))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_guide_runs_from_real_prompts_to_an_adapter_with_a_real_judge(shared, tmp_path):
    prepare = [EXAMPLES / "data_process" / "qwenimage_ocr.py", "--input_dir", shared / "data" / "ocr"]
    run_in(tmp_path, "python3", *prepare, "--output_dir", tmp_path / "data" / "ocr" / "qwen_image")
    tiny_pipelines.qwen_image().save_pretrained(tmp_path / "model")
    script = ["bash", EXAMPLES / "qwen_image" / SCRIPTS["seed-flowgrpo"], *sizes(tmp_path / "model")]
    script += [f"{JUDGE}.model_path=HuggingFaceTB/SmolVLM-256M-Instruct", "data.train_batch_size=1"]
    first = run_in(tmp_path, *script, "trainer.test_freq=-1")  # on a CPU, each picture takes the judge a while
    second = run_in(tmp_path, *script, "trainer.total_training_steps=2")
    assert [re.findall(r"^step:(\d) - .*actor/loss:", out, re.MULTILINE) for out in (first, second)] == [["1"], ["2"]]

    run = tmp_path / "checkpoints" / "flow_grpo" / "qwen_image_ocr_lora"
    assert (run / "latest_checkpointed_iteration.txt").read_text() == "2"
    assert 0 <= tiny.read_metrics(run)[2]["val-core/flow_grpo/ocr/reward/mean@1"] <= 1
    (line,) = tiny.read_lines(run / "validation" / "2.jsonl")
    assert line["genrm_response"].strip()

    run_in(tmp_path, "covey", "export", run, "adapter")
    pipeline = diffusers.QwenImagePipeline.from_pretrained(tmp_path / "model")
    pipeline.load_lora_weights(tmp_path / "adapter")
    config = pipeline.transformer.peft_config["default_0"]
    assert (config.r, config.lora_alpha) == (64, 128)
    (image,) = pipeline(tiny_pipelines.PROMPTS[0], height=32, width=32, num_inference_steps=2, output_type="pt").images
    assert torch.isfinite(image).all()


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("seed-flowgrpo-npu", "flow_grpo_npu/qwen_image_ocr_lora_npu"),
        ("seed-flowgrpo-veomni", "flow_grpo/qwen_image_ocr_veomni"),
    ],
)
@pytest.mark.slow
def test_the_other_scripts_train_a_step_on_the_cpu(tmp_path, name, folder):
    write_ocr_rows(tmp_path / "data" / "ocr")
    tiny_pipelines.qwen_image().save_pretrained(tmp_path / "model")
    judge = f"{JUDGE}.model_path={tiny_judge.save_judge(tmp_path / 'judge')}"
    run_in(tmp_path, "bash", EXAMPLES / "qwen_image" / SCRIPTS[name], *sizes(tmp_path / "model"), judge)
    run = tmp_path / "checkpoints" / folder
    assert {"actor/loss", "val-core/flow_grpo/ocr/reward/mean@1"} <= tiny.read_metrics(run)[1].keys()
    assert (run / "global_step_1" / "actor").is_dir()


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("flowgrpo-qwen-image-ocr-lora-rollout-corr", "qwen_image"),
        ("flowdppo-qwen-image-ocr-lora", "qwen_image"),
        ("grpoguard-qwen-image-ocr-lora", "qwen_image"),
        ("mixgrpo-qwen-image-ocr-lora-mixgrpo-npu", "qwen_image"),
        ("diffusionnft-qwen-image-ocr-lora", "qwen_image"),
        ("dpo-qwen-image-online-dpo-lora", "qwen_image"),
        ("flowgrpo-sd35-medium-ocr-lora-v1", "sd3"),
        ("dancegrpo-wan22-5b-t2v-hpsv3-auto", "wan"),
    ],
)
def test_a_real_command_of_each_method_trains_a_step(real, tmp_path, monkeypatch, name, family):
    monkeypatch.chdir(tmp_path)
    train, test = write_ocr_rows(tmp_path, "qwen_image" if family == "qwen_image" else "sd3")
    tiny_pipelines.PIPELINES[family]().save_pretrained("model")
    changes = [f"data.train_files={train}", f"data.val_files={test}", f"{PIPELINE}.max_sequence_length=32"]
    changes += [f"{FUNCTION}.path={STOCK}/jpeg_compressibility.py", f"{FUNCTION}.name=compute_score"]
    changes += [f"{JUDGE}.enable=False", "trainer.logger=console", "data.seed=0", "+covey.reward.workers=1"]
    translation = compat.translate(real[name]["module"], [*real[name]["args"], *sizes("model"), *changes])
    metrics = tiny.read_metrics(commands.train(translation.recipe))[1]
    assert metrics["actor/grad_norm"] > 0
    assert metrics["critic/rewards/mean"] < 0
