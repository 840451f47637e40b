"""verl's command lines -> recipes."""

import re
from pathlib import Path

import pytest
import yaml

from covey import UserError, compat
from covey.compat import features, omni, ppo, sft, torchrun
from covey.recipe import load_recipe
from covey.recipe.loading import every_setting

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
CORRECTION = "algorithm.rollout_correction"
MAIN, ONE_STEP_OFF = "verl.trainer.main_ppo", "verl.experimental.one_step_off_policy.main_ppo"
FULLY_ASYNC = "verl.experimental.fully_async_policy.fully_async_main"
GPUS, TENSOR, ULYSSES = (
    "trainer.n_gpus_per_node",
    f"{ROLLOUT}.tensor_model_parallel_size",
    "ulysses_sequence_parallel_size",
)
COLOCATED, SEPARATE = (f"trainer.v1.trainer_mode={mode}_async" for mode in ("colocate", "separate"))
STREAM = f"{ACTOR}.ppo_mini_batch_size=2"


def translate(*arguments):
    return compat.translate(MAIN, arguments)


def setting(arguments, name):
    value = translate(*arguments.split()).recipe
    for part in name.split("."):
        value = getattr(value, part)
    return value


def test_the_defaults_are_verls():
    recipe = translate().recipe
    assert (recipe.algorithm.advantage, recipe.sampling.n, recipe.seed) == ("gae", 1, 42)
    assert (recipe.train.prompts_per_step, recipe.train.prompts_per_update, recipe.train.epochs) == (1024, 256, 30)
    assert (recipe.run.dir, recipe.run.trackers) == ("checkpoints/verl_examples/gsm8k", ["wandb"])
    assert (recipe.has_reference, recipe.checkpoint.every, recipe.validation.after_training) == (False, None, False)


@pytest.mark.parametrize(
    "tables",
    [
        *(entry.tables for entry in (ppo.MAIN, ppo.ONE_STEP_OFF, ppo.FULLY_ASYNC)),
        features.EVERY_KEY,
        sft.TABLES,
        omni.DPO_TABLES,
    ],
)
def test_the_tables_name_real_settings_and_keys(tables):
    assert {mapped.setting for mapped in tables.mapped.values()} - {""} <= dict(every_setting()).keys()
    assert set(tables.older.values()) <= tables.mapped.keys()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("nUll", None),
        ("TRUE", True),
        ("1e-6", 1e-6),
        ("0.5_2", 0.52),
        ("007", "007"),
        ("0.6_1.6", "0.6_1.6"),
        ("None", "None"),
        (".*visual.*", ".*visual.*"),
        ("a b", "a b"),
        ("", ""),
        ("'3'", "3"),
        (r"a\,b", "a,b"),
        ('[a, "b", [1]]', ["a", "b", [1]]),
        ("{k:{j:1}}", {"k": {"j": 1}}),
        ("${data.train_batch_size}", 1024),
        ("${.other}", 5),
        ("${oc.env:COVEY_TEST}", "set"),
        ("${oc.select:no.key,7}", 7),
    ],
)
def test_values_are_read_as_hydra_reads_them(monkeypatch, text, value):
    monkeypatch.setenv("COVEY_TEST", "set")
    recipe = translate(*(f"+data.apply_chat_template_kwargs.{pair}" for pair in (f"x={text}", "other=5"))).recipe
    assert recipe.data.template_options["x"] == value


@pytest.mark.parametrize(
    ("arguments", "name", "value"),
    [
        (f"{ROLLOUT}.n=2 {ROLLOUT}.n=3", "sampling.n", 3),
        (f"++{ROLLOUT}.n=2", "sampling.n", 2),
        (f"{ROLLOUT}.n=2 ~{ROLLOUT}.n=2", "sampling.n", 1),
        (f"{ROLLOUT}.top_p=0.5 {ROLLOUT}={{n:2}}", "sampling.top_p", 0.5),
        ("data.train_files=[a,b] data.train_files=[c]", "data.train_files", ["c"]),
        ("trainer.experiment_name=n${trainer.nnodes} trainer.nnodes=2", "run.dir", "checkpoints/verl_examples/n2"),
        ("+size=7 data.train_batch_size=${size}", "train.prompts_per_step", 7),
        ("+covey.sampling.n=9 +covey.system.compile=false", "sampling.n", 9),
        ("+covey.reward.options.a=1 +custom_reward_function.reward_kwargs.b=2", "reward.options", {"a": 1, "b": 2}),
        (f"{CORRECTION}=null", "correction.weights", None),
        # Both versions' spellings.
        (f"{ACTOR}.grad_clip=0.5", "optimizer.max_grad_norm", 0.5),
        (f"{ACTOR}.grad_clip=1.0 {ACTOR}.optim.clip_grad=0.5", "optimizer.max_grad_norm", 0.5),
        ("critic.grad_clip=inf", "critic_optimizer.max_grad_norm", None),
        (f"{ACTOR}.optim.warmup_style=cosine", "optimizer.schedule", "cosine"),
        (f"+{ACTOR}.policy_loss.tau_neg=2", "algorithm.tau_neg", 2),
        ("critic.model.fsdp_config.model_dtype=bf16", "critic_optimizer.master_weights", False),
        ("custom_reward_function.path=r.py custom_reward_function.name=f", "reward.function", "r.py:f"),
        ("reward.custom_reward_function.path=pkg://a.b", "reward.function", "a.b:compute_score"),
        (
            "reward_model.reward_manager=dapo +reward_model.reward_kwargs.overlong_buffer_cfg={enable:true,len:9}",
            "reward.overlong_tokens",
            9,
        ),
        (
            "reward_model.reward_manager=dapo reward_model.overlong_buffer={enable:true,len:9}",
            "reward.overlong_tokens",
            9,
        ),
        (f"{ROLLOUT}.max_model_len=${{{ACTOR}.ppo_max_token_len_per_gpu}}", "sampling.max_length", 16384),
        (f"{MODEL}.path=x +actor_rollout_ref.ref.model.path=x", "model.path", "x"),
        ("algorithm.adv_estimator=grpo critic.model.lora_rank=8", "critic.enabled", None),
        # Settings that depend on several keys.
        ("data.truncation=left", "data.overlong", "left"),
        ("data.truncation=left data.filter_overlong_prompts=True", "data.overlong", "drop"),
        ("data.val_max_samples=5", "data.shuffle_val", True),
        ("+data.gen_batch_size=64", "train.prompts_per_step", 64),
        ("+data.gen_batch_size=64 +algorithm.filter_groups.enable=True", "train.prompts_per_step", 1024),
        ("algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc", "train.filter_by", "acc"),
        ("data.seed=3", "seed", 3),
        (f"{ROLLOUT}.seed=4", "seed", 4),
        (f"{ROLLOUT}.response_length=9", "sampling.max_response_length", 9),
        (f"{ACTOR}.clip_ratio=0.1", "algorithm.clip_high", 0.1),
        (f"{ACTOR}.clip_ratio=0.1 {ACTOR}.clip_ratio_high=0.2", "algorithm.clip_high", 0.2),
        (f"{ACTOR}.kl_loss_coef=0.1", "algorithm.kl_coef", 0),
        (f"{ACTOR}.use_kl_loss=True", "algorithm.kl_coef", 0.001),
        (f"{ACTOR}.fsdp_config.dtype=float32", "system.dtype", "float32"),
        (f"{ACTOR}.fsdp_config.model_dtype=bf16", "optimizer.master_weights", False),
        (f"{ACTOR}.checkpoint.save_contents=[model,hf_model]", "checkpoint.export", True),
        (f"{MODEL}.lora_rank=8 {MODEL}.target_modules=[q_proj]", "lora.targets", ["q_proj"]),
        (f"+{MODEL}.override_config={{attn_implementation:eager,a:1}}", "model.config_options", {"a": 1}),
        ("algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive", "kl_penalty.target", 0.1),
        (
            "algorithm.adv_estimator=gdpo +algorithm.gdpo_reward_keys=[a,b]",
            "algorithm.output_weights",
            {"a": 1, "b": 1},
        ),
        (f"{CORRECTION}.bypass_mode=true {CORRECTION}.loss_type=reinforce", "algorithm.loss", "gpg"),
        (f"{CORRECTION}.bypass_mode=true {CORRECTION}.rollout_is=token", "correction.weights", None),
        (
            f"{CORRECTION}.rollout_rs='token_k2,seq_max_k3' {CORRECTION}.rollout_rs_threshold=2",
            "correction.reject",
            {"token_k2": 2, "seq_max_k3": 2},
        ),
        ("trainer.critic_warmup=3", "critic.warmup_steps", 2),
        ("trainer.total_training_steps=9 trainer.total_epochs=2", "train.max_epochs", 2),
        ("trainer.resume_mode=disable", "checkpoint.resume", "never"),
        (
            "trainer.resume_mode=resume_path trainer.resume_from_path=a/global_step_2",
            "checkpoint.resume",
            "a/global_step_2",
        ),
        ("trainer.logger=tensorboard", "run.trackers", ["tensorboard"]),
        ("trainer.device=cpu", "system.device", "cpu"),
        # Devices.
        ("", "cluster.has_workers", False),
        (f"{GPUS}=8", "cluster.devices", 8),
        (f"{GPUS}=8", "cluster.nodes", None),
        (f"{GPUS}=8", "cluster.tensor_parallel", 1),
        (f"{GPUS}=4 trainer.nnodes=3", "cluster.devices", 12),
        (f"{GPUS}=4 trainer.nnodes=3", "cluster.nodes", 3),
        ("trainer.nnodes=2", "cluster.devices", 16),
        (f"{GPUS}=8 {TENSOR}=2", "cluster.tensor_parallel", 2),
        (f"{GPUS}=1 {TENSOR}=2", "cluster.tensor_parallel", 1),
        (f"{GPUS}=6 {TENSOR}=4", "cluster.tensor_parallel", 3),
        (f"{GPUS}=8 {TENSOR}=4 +covey.cluster.devices=2", "cluster.tensor_parallel", 2),
        (f"{GPUS}=8 {TENSOR}=4 +covey.cluster.pools.sampler=2", "cluster.tensor_parallel", 2),
        (f"{GPUS}=8 {ACTOR}.{ULYSSES}=4", "cluster.sequence_parallel", 4),
        (f"{GPUS}=8 +{ACTOR}.fsdp_config.{ULYSSES}=4 {ACTOR}.{ULYSSES}=1", "cluster.sequence_parallel", 4),
        (f"{GPUS}=8 critic.{ULYSSES}=2", "cluster.sequence_parallel", 2),
        (f"{GPUS}=8 critic.{ULYSSES}=2 algorithm.adv_estimator=grpo", "cluster.sequence_parallel", 1),
        (f"{GPUS}=8 {ACTOR}.{ULYSSES}=4 +covey.cluster.pools.critic=6", "cluster.sequence_parallel", 2),
        (f"{GPUS}=8 {ACTOR}.fsdp_config.fsdp_size=4", "cluster.shards", 4),
        (f"{GPUS}=8 {ACTOR}.fsdp_config.fsdp_size=32", "cluster.shards", 8),
        (f"{GPUS}=8 {ACTOR}.fsdp_config.fsdp_size=-1", "cluster.shards", None),
    ],
)
def test_a_key_reaches_its_setting(arguments, name, value):
    assert setting(arguments, name) == value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        # N9 (a): misspelt keys, even beside a wildcard.
        ("data.train_bacth_size=4", "There is no key data.train_bacth_size. Did you mean data.train_batch_size?"),
        (f"+{ACTOR}.entropy_coef=0.1", f"Did you mean {ACTOR}.entropy_coeff?"),
        (f"+{ACTOR}.fsdp_config.model_dtyp=bf16", f"Did you mean {ACTOR}.fsdp_config.model_dtype?"),
        (f"+{ROLLOUT}.multi_turn.tool_config_pth=a", "multi_turn.tool_config_path?"),
        ("actor.optim.lr=1", f"Did you mean {ACTOR}.optim.lr?"),
        ("~trainer.sav_freq", "Did you mean trainer.save_freq?"),
        ("trainer.project_name=${data.train_batch_size} data.train_batch=4", "Did you mean data.train_batch_size?"),
        ("reward.reward_model_enable=True", "Did you mean reward.reward_model.enable?"),
        ("+trainer.seed=1", "Did you mean data.seed?"),
        ("+reward_model.reward_kwargs.foo=1", "There is no key"),
        ("+zzz=1", "+covey.KEY=VALUE"),
        ("+covey.sampling.m=1", "There is no setting sampling.m"),
        ("data=3", "is a section"),
        # N9 (b): what would change the learning.
        ("critic.model.lora_rank=8", "LoRA on the critic"),
        (f"+{ROLLOUT}.engine_kwargs.vllm.quantization=fp8", "quantisation"),
        ("algorithm.use_pf_ppo=True", "PF-PPO"),
        ("--config-name=ppo_megatron_trainer", "another training engine"),
        (f"{ACTOR}.megatron.tensor_model_parallel_size=2", "another training engine"),
        (f"+{ROLLOUT}.quantization=fp8", "quantisation"),
        (f"{ACTOR}.optim.optimizer=SGD", "other than AdamW"),
        (f"+{ACTOR}.optim.override_optimizer_config.amsgrad=true", "amsgrad"),
        (f"{ACTOR}.policy_loss.loss_mode=kl_cov", "needs kl_cov"),
        (f"{ACTOR}.checkpoint.load_contents=[model]", "covey export"),
        (f"{ACTOR}.fsdp_config.dtype=float16", "covey takes only"),
        ("reward.reward_manager.name=batch", "covey takes only"),
        # The grammar, and values of the wrong kind.
        ("+data.train_batch_size=4", "it is 1024 already"),
        ("~data.shuffle=false", "its value is True"),
        ("data.train_files=~/a", "needs quotes"),
        ("data.train_files", "Write key=value"),
        ("data.train_files=a,b", "is a sweep"),
        ("--multirun", "unrecognized arguments"),
        ("--config-path=cgf --config-name=ppo_trainer", "There is no config ppo_trainer.yaml in cgf"),
        ("--config-name=mine", "There is no config mine.yaml"),
        ("trainer.project_name=${nowhere}", "Cannot work out the value of trainer.project_name"),
        ("trainer.save_freq=often", "trainer.save_freq is 'often', but should be a number"),
        ("data.shuffle=no", "should be true or false"),
        (f"{ACTOR}.ppo_epochs=0", f"train.passes is {ACTOR}.ppo_epochs"),
        (f"{ACTOR}.grad_clip=2 {ACTOR}.optim.clip_grad=3", "two spellings of one key"),
        (f"{CORRECTION}.rollout_rs=token_k1", "needs one value"),
        ("trainer.resume_mode=resume_path", "must name a checkpoint"),
        (f"{GPUS}=0", f"{GPUS} is 0, but should be a whole number, 1 or more"),
        (f"{TENSOR}=1.5", "should be a whole number"),
        (f"{GPUS}=4 +covey.cluster.shards=3", f"cluster.devices is {GPUS} times trainer.nnodes"),
        (SEPARATE, f"{ROLLOUT}.nnodes is 0"),
        (
            f"{SEPARATE} {ROLLOUT}.nnodes=1 +covey.cluster.tensor_parallel=3",
            f"cluster.pools.sampler is {ROLLOUT}.n_gpus_per_node times {ROLLOUT}.nnodes",
        ),
        ("trainer.v1.trainer_mode=async", "covey takes only sync"),
        ("async_training.staleness_threshold=1", "There is no key"),
    ],
)
def test_n9_a_command_that_cannot_be_obeyed_is_refused(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        translate(*arguments.split())


@pytest.mark.parametrize(
    ("arguments", "notice"),
    [
        ("algorithm.kl_ctrl.kl_coef=0.001", "kl_ctrl.kl_coef has no effect without algorithm.use_kl_in_reward=True"),
        (f"{ACTOR}.kl_loss_coef=0.1", f"has no effect without {ACTOR}.use_kl_loss=True"),
        ("algorithm.adv_estimator=grpo critic.optim.lr=1", "critic.optim.lr has no effect without a critic"),
        (f"{MODEL}.lora_alpha=8", "has no effect without"),
        (f"{ACTOR}.clip_ratio=0.1", "sets the low and high clip"),
        (f"{ACTOR}.fsdp_config.param_offload=True critic.fsdp.param_offload=True", "plans itself: param_offload."),
        (f"{ROLLOUT}.val_kwargs.do_sample=True", "do nothing in verl either: do_sample"),
        ("reward.reward_model.model_path=a reward.reward_model.enable=False", "does not switch on: model_path"),
        (f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=0.5_2", "Every weight is cut to 0.52"),
        (f"{ROLLOUT}.name=sglang", "in place of sglang"),
        ("trainer.logger=[console,clearml]", "Nothing is logged to clearml"),
        ("trainer.nnodes=1", f"on one device, where verl would take 8. For more, set {GPUS}"),
        (f"{GPUS}=6 {TENSOR}=4", f"{TENSOR} is 3, not 4"),
        (f"{GPUS}=4 {ACTOR}.{ULYSSES}=2 critic.{ULYSSES}=1", f"{ACTOR}.{ULYSSES}=2 holds for"),
        (f"{ROLLOUT}.nnodes=1", f"has no effect without {SEPARATE}"),
        ("ray_kwargs.ray_init.num_cpus=4", "from Ray's options: ray_kwargs.*"),
        (COLOCATED, "Token importance weights correct for the lag"),
    ],
)
def test_n9_a_key_without_effect_is_reported(arguments, notice):
    assert sum(notice in line for line in translate(*arguments.split()).notices) == 1


@pytest.mark.parametrize(
    ("module", "arguments", "lag", "pool", "correction"),
    [
        (MAIN, "trainer.v1.trainer_mode=sync", 0, None, None),
        (MAIN, COLOCATED, 1, None, "token"),
        (MAIN, f"{COLOCATED} trainer.v1.colocate_async.num_warmup_batches=9", 7, None, "token"),
        (MAIN, f"{COLOCATED} trainer.v1.sampler.max_off_policy_threshold=1", 0, None, None),
        (MAIN, f"{COLOCATED} trainer.v1.sampler.max_off_policy_threshold=null", 1, None, "token"),
        (MAIN, f"{SEPARATE} {GPUS}=2 {ROLLOUT}.nnodes=3 trainer.v1.separate_async.num_warmup_batches=2", 2, 6, "token"),
        (MAIN, f"{SEPARATE} {ROLLOUT}.nnodes=1 {ROLLOUT}.n_gpus_per_node=3", 1, 3, "token"),
        (MAIN, "+covey.train.max_lag=3", 3, None, "token"),
        (MAIN, f"{COLOCATED} {CORRECTION}.rollout_is=sequence", 1, None, "sequence"),
        (MAIN, f"{COLOCATED} {CORRECTION}.bypass_mode=True", 1, None, "bypass"),
        (MAIN, f"{COLOCATED} +covey.correction.bypass=true", 1, None, "bypass"),
        (MAIN, f"{COLOCATED} {CORRECTION}.rollout_is=null", 1, None, "token"),
        (ONE_STEP_OFF, "--config-path=config --config-name=one_step_off_ppo_trainer.yaml", 1, 8, "token"),
        (ONE_STEP_OFF, f"rollout.nnodes=2 rollout.n_gpus_per_node=2 {CORRECTION}.bypass_mode=False", 1, 4, "token"),
        (ONE_STEP_OFF, f"{ROLLOUT}.nnodes=1 {ROLLOUT}.n_gpus_per_node=2", 1, 2, "token"),
        # A command that sets its own correction builds on that config's default.
        (ONE_STEP_OFF, f"{CORRECTION}.rollout_rs=seq_mean_k1 {CORRECTION}.rollout_rs_threshold=2", 1, 8, "bypass"),
        (FULLY_ASYNC, STREAM, 1, 8, "token"),
        (FULLY_ASYNC, f"{STREAM} async_training.staleness_threshold=0", 0, 8, "bypass"),
        (FULLY_ASYNC, f"{STREAM} async_training.staleness_threshold=1.5 rollout.n_gpus_per_node=4", 2, 4, "token"),
    ],
)
def test_an_asynchronous_mode_is_a_lag_a_pool_and_a_correction(module, arguments, lag, pool, correction):
    recipe = compat.translate(module, arguments.split()).recipe
    assert (recipe.train.max_lag, recipe.cluster.pools.get("sampler")) == (lag, pool)
    assert recipe.correction.bypass == (correction == "bypass")
    assert recipe.correction.weights == (None if correction == "bypass" else correction)


def test_a_fully_asynchronous_step_is_what_is_trained_between_two_transfers():
    arguments = [STREAM, "data.train_batch_size=0", "data.gen_batch_size=1", "trainer.total_epochs=3"]
    arguments += ["async_training={require_batches:3,trigger_parameter_sync_step:5,partial_rollout:true}"]
    translation = compat.translate(FULLY_ASYNC, [*arguments, "rollout={total_rollout_steps:650,test_freq:7,n:4}"])
    train = translation.recipe.train
    assert (train.prompts_per_step, train.prompts_per_update, train.steps, train.max_epochs) == (30, 2, 21, 3)
    assert (translation.recipe.validation.every, translation.recipe.sampling.n) == (7, 1)
    assert "staleness_threshold=0.1 becomes a lag of 1" in translation.notices[0]

    train = compat.translate(FULLY_ASYNC, [*arguments, "rollout.total_rollout_steps=null"]).recipe.train
    assert (train.steps, train.epochs) == (None, 3)
    with pytest.raises(UserError, match="total_rollout_steps counts prompts, so it must be at least a step's 30"):
        compat.translate(FULLY_ASYNC, [*arguments, "rollout.total_rollout_steps=29"])


def test_torchruns_devices_replace_the_commands_and_its_variables_are_removed(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    environment = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": "1"}
    environment |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "1", "HOME": "here"}
    launch = torchrun.take_launch(environment)
    assert (environment, torchrun.take_launch(environment)) == ({"HOME": "here"}, None)

    cluster = launch.translate(MAIN, [f"{GPUS}=8", f"{TENSOR}=4"]).recipe.cluster
    assert (cluster.devices, cluster.tensor_parallel) == (2, 2)
    assert launch.translate(ONE_STEP_OFF, [f"{GPUS}=1", "rollout.n_gpus_per_node=1"]).recipe.cluster.devices == 1
    with pytest.raises(UserError, match="asks for 9 devices, but torchrun was given 2"):
        launch.translate(ONE_STEP_OFF, [f"{GPUS}=1"])
    on_two_nodes = torchrun.Launch(rank=0, size=6, nodes=2)
    with pytest.raises(UserError, match="set RAY_ADDRESS"):
        on_two_nodes.translate(MAIN, [])
    cluster = on_two_nodes.translate(MAIN, ["+ray_kwargs.ray_init.address=auto"]).recipe.cluster
    assert (cluster.devices, cluster.nodes) == (6, 2)


def test_a_config_file_comes_between_the_defaults_and_the_overrides(tmp_path, monkeypatch):
    (tmp_path / "config").mkdir()
    (tmp_path / "config" / "base.yaml").write_text("defaults: [ppo_trainer, _self_]\ndata: {seed: 1, shuffle: false}")
    (tmp_path / "config" / "mine.yaml").write_text(
        "hydra:\n  searchpath:\n    - file://verl/trainer/config\ndefaults:\n  - base\n  - _self_\nlength: 77\n"
        "data:\n  seed: 2\n  max_prompt_length: ${length}\n  train_batch_size: 5\n"
        "actor_rollout_ref:\n  actor:\n    optim:\n      lr: 3e-6\n"
    )
    monkeypatch.chdir(tmp_path)
    for flags in (
        ["--config-path=config", "--config-name=mine"],
        ["-cp", str(tmp_path / "config"), "-cn", "mine.yaml"],
    ):
        recipe = translate("data.train_batch_size=6", *flags).recipe
        assert (recipe.seed, recipe.data.shuffle, recipe.data.max_prompt_length) == (2, False, 77)
        assert (recipe.optimizer.lr, recipe.train.prompts_per_step) == (3e-6, 6)
    assert translate("--config-path=./config", "--config-name=ppo_trainer.yaml").recipe == translate().recipe


def test_the_users_own_groups_and_base_config_are_composed_as_hydra_does(tmp_path):
    files = {
        "mine": "defaults:\n  - ppo_trainer\n  - actor@actor_rollout_ref.actor: dp_actor"
        "\n  - ref@actor_rollout_ref.ref: dp_ref"
        "\n  - sub/base\n  - override hydra/job_logging: disabled\n  - _self_\ndata: {image_key: images}",
        "ppo_trainer": "trainer: {save_freq: 5, project_name: '${hydra:runtime.cwd}'}",
        "actor/dp_actor": "optim: {lr: 3e-4}",
        "sub/base": "# @package _global_\ntrainer: {test_freq: 7}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    recipe = translate(f"--config-path={tmp_path}", "--config-name=mine").recipe
    assert (recipe.checkpoint.every, recipe.optimizer.lr, recipe.validation.every) == (5, 3e-4, 7)
    assert recipe.run.project == str(Path.cwd())


def test_the_workers_environment_is_kept_for_the_launcher():
    assert translate("+ray_kwargs.ray_init.runtime_env.env_vars.JUDGE=7").environment == {"JUDGE": "7"}
    assert translate("+ray_kwargs.ray_init.address=head:1").environment == {"RAY_ADDRESS": "head:1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: [", "Cannot read"),
        ("- a", "Cannot read"),
        ("", "should hold sections"),
        ("defaults: [other]", "needs other.yaml"),
        ("defaults: [ppo_megatron_trainer]", "another training engine"),
        ("data: {shufle: false}", "Did you mean data.shuffle"),
        ("a: !!python/object/apply:os.getpid []", "Cannot read"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        translate(f"--config-path={tmp_path}", "--config-name=mine")


def test_the_printed_recipe_is_the_whole_translation(tmp_path):
    translation = translate(
        *(f"{CORRECTION}.rollout_rs=token_k1", f"{CORRECTION}.rollout_rs_threshold=0.6_1.6", f"{MODEL}.lora_rank=2"),
        *("trainer.experiment_name='1e5'", f"{MODEL}.custom_chat_template='{{{{ a }}}}: é #'"),
    )
    (tmp_path / "printed.yaml").write_text(translation.as_yaml())
    assert load_recipe(tmp_path / "printed.yaml") == translation.recipe


@pytest.mark.parametrize("name", ["ppo", "grpo"])
def test_the_example_recipes_train_as_the_guides_commands_do(commands, name):
    ours = load_recipe(Path(__file__).parents[1] / "examples" / f"{name}_gsm8k.yaml").model_dump()
    theirs = yaml.safe_load(translate(*commands[f"seed-{name}"], f"{GPUS}=1").as_yaml())
    theirs = load_recipe(theirs, ["critic.path=null"]).model_dump()
    for recipe in (ours, theirs):
        del (
            recipe["seed"],
            recipe["run"],
            recipe["checkpoint"],
            recipe["data"]["train_files"],
            recipe["data"]["val_files"],
        )
    assert ours == theirs


@pytest.mark.parametrize(
    ("arguments", "name", "expected"),
    [
        ("algorithm.adv_estimator=grpo +covey.algorithm.advantage=gae critic.optim.lr=0.5", "critic_optimizer.lr", 0.5),
        ("algorithm.adv_estimator=grpo +covey.critic.enabled=true critic.model.path=other", "critic.path", "other"),
        (f"{ACTOR}.fsdp_config.model_dtype=bf16 +covey.lora.rank=8", "optimizer.master_weights", True),
    ],
)
def test_verls_keys_follow_what_coveys_own_settings_switch_on(arguments, name, expected):
    assert setting(arguments, name) == expected
