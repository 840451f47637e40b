"""verl's commands, from the command line to the end of a run."""

import json
import os
import re
import subprocess
import sys

import pytest
import transformers
import yaml

import tiny
from clusters import ray_cluster  # noqa: F401
from covey import commands as covey_commands
from covey import compat
from covey.recipe import load_recipe
from real_commands import features_of, translations

MAIN_PPO = "verl.trainer.main_ppo"
TWO_RANKS = [
    "trainer.device=cpu",
    "trainer.n_gpus_per_node=2",
    "actor_rollout_ref.rollout.tensor_model_parallel_size=2",
]
OWN_PPO = [
    *("actor_rollout_ref.rollout.name=vllm", "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4"),
    *("algorithm.kl_ctrl.kl_coef=0.001", "trainer.logger=[console,wandb]", "trainer.experiment_name=a/b"),
]


@pytest.fixture
def appended(recipe, tmp_path, monkeypatch):
    """What a user adds to a command to try it: the model, paths, sizes, frequencies and device count."""
    monkeypatch.chdir(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    rows = tiny.write_rows(tmp_path / "gsm8k.jsonl", [f"what is {n}?" for n in range(8)], data_source="openai/gsm8k")
    return [
        *(f"{role}.model.path={tmp_path / 'model'}" for role in ("actor_rollout_ref", "critic")),
        *(f"data.{split}_files={rows}" for split in ("train", "val")),
        *("data.train_batch_size=4", "actor_rollout_ref.actor.ppo_mini_batch_size=2", "data.max_response_length=12"),
        *("trainer.total_epochs=1", "trainer.test_freq=1", "trainer.save_freq=1", "trainer.n_gpus_per_node=1"),
    ]


def python(module, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    devices = dict.fromkeys(["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"], "0,1,2,3,4,5,6,7")
    environment |= {"HOME": os.getcwd(), **devices, **variables}  # noqa: PTH109
    command = [sys.executable, *module.split(), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize(
    "name", ["own", *(pytest.param(name, marks=pytest.mark.slow) for name in ("seed-ppo", "seed-grpo"))]
)
def test_a_command_trains_validates_saves_and_resumes(request, appended, tmp_path, name):
    arguments = [*(OWN_PPO if name == "own" else request.getfixturevalue("commands")[name]), *appended]
    first, second = (python(f"-m {MAIN_PPO}", *arguments, f"trainer.total_epochs={epochs}") for epochs in (1, 2))
    assert (first.returncode, first.stderr, second.returncode, second.stderr) == (0, "", 0, "")

    assert re.findall(r"^step:(\d) - .*val-core/openai/gsm8k/acc/mean@1:", first.stdout, re.MULTILINE) == [*"012"]
    assert re.findall(r"^step:(\d) - .*actor/pg_loss:", second.stdout, re.MULTILINE) == [*"34"]
    assert ("critic/vf_loss:" in first.stdout) == (name != "seed-grpo")
    assert 3 <= first.stdout.count("Notice: ") <= 5
    assert "kl_coef has no effect without algorithm.use_kl_in_reward=True" in first.stdout
    assert first.stdout.count("wandb sync") == 1
    assert "train.epochs is trainer.total_epochs" in second.stdout

    (run,) = (path.parent for path in tmp_path.glob("checkpoints/*/*/*/latest_checkpointed_iteration.txt"))
    assert (run / "latest_checkpointed_iteration.txt").read_text() == "4"
    assert list(tiny.read_metrics(run)) == [0, 1, 2, 3, 4]
    assert yaml.safe_load((run / "recipe.yaml").read_text())["versions"]["torch"]
    if name == "own":
        merged = python(
            "-m verl.model_merger merge --backend fsdp --target_dir out --local_dir", run / "global_step_4/actor"
        )
        assert (merged.returncode, merged.stderr) == (0, "")
        assert transformers.pipeline("text-generation", model="out")("a", max_new_tokens=1)
        assert python("-m covey export", run, "whole", "--dtype=float16").stdout.endswith("actor to whole.\n")


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("name", ["seed-ppo", pytest.param("seed-grpo", marks=pytest.mark.slow)])
def test_the_guides_command_runs_on_two_ranks_with_a_tensor_parallel_sampler(commands, appended, tmp_path, name):
    result = python(f"-m {MAIN_PPO}", *commands[name], *appended, *TWO_RANKS, "trainer.default_local_dir=run")
    assert result.returncode == 0, result.stdout + result.stderr
    cluster = yaml.safe_load((tmp_path / "run" / "recipe.yaml").read_text())["cluster"]
    assert (cluster["devices"], cluster["tensor_parallel"]) == (2, 2)
    metrics = tiny.read_metrics(tmp_path / "run")
    assert list(metrics) == [0, 1, 2]
    assert metrics[2]["training/rollout_probs_diff_max"] < 1e-4
    assert ("critic/vf_loss" in metrics[2]) == (name == "seed-ppo")
    assert (tmp_path / "run" / "latest_checkpointed_iteration.txt").read_text() == "2"


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    ("module", "arguments"),
    [
        (MAIN_PPO, "trainer.v1.trainer_mode=colocate_async"),
        ("verl.experimental.one_step_off_policy.main_ppo", "rollout.n_gpus_per_node=1"),
        (
            "verl.experimental.fully_async_policy.fully_async_main",
            "rollout.n_gpus_per_node=1 async_training.trigger_parameter_sync_step=2 data.train_batch_size=0",
        ),
    ],
)
def test_an_asynchronous_command_trains_with_importance_weights(appended, tmp_path, module, arguments):
    extra = ["trainer.device=cpu", "trainer.logger=console", "trainer.default_local_dir=run"]
    result = python(f"-m {module}", *appended, *extra, *arguments.split())
    assert result.returncode == 0, result.stdout + result.stderr
    metrics = tiny.read_metrics(tmp_path / "run")
    assert list(metrics) == [0, 1, 2]
    assert metrics[2]["rollout_corr/rollout_is_mean"] == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_under_torchrun_a_command_runs_once_on_its_devices(appended):
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    result = python(f"{torchrun} -m {MAIN_PPO}", *appended, "trainer.device=cpu", "trainer.logger=console")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^step:(\d) - ", result.stdout, re.MULTILINE) == [*"012"]
    assert "2 ranks" in result.stdout


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster", "appended")
def test_fine_tuning_runs_under_torchrun_and_its_last_step_can_be_merged(tmp_path):
    turns = [{"role": "user", "content": "what is it?"}, {"role": "assistant", "content": "seven"}]
    (tmp_path / "turns.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 4)
    template = "{% for m in messages %}{{ m.content }}{{ '</s>' if m.role == 'assistant' }}{% endfor %}"
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    result = python(
        f"{torchrun} -m verl.trainer.sft_trainer",
        *("data.train_files=turns.jsonl", "data.train_batch_size=2", "engine=fsdp", "model.path=model"),
        *(f'model.custom_chat_template="{template}"', "trainer={total_epochs:1,device:cpu,logger:console}"),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^step:(\d) - .*train/loss", result.stdout, re.MULTILINE) == [*"12"]
    assert "2 ranks" in result.stdout
    merged = python("-m verl.model_merger merge --target_dir out --local_dir checkpoints/gsm8k-sft/test/global_step_2")
    assert (merged.returncode, merged.stderr) == (0, "")
    assert (tmp_path / "out" / "model.safetensors").is_file()


def test_a_command_that_never_saves_says_so_and_can_be_run_again(appended, tmp_path, capsys):
    dumps = ["trainer.rollout_data_dir=rollouts", "trainer.validation_data_dir=checks", "trainer.logger=console"]
    translation = compat.translate(MAIN_PPO, [*appended, *dumps, "trainer.save_freq=-1", "trainer.device=cpu"])
    for _ in range(2):
        run = covey_commands.train(translation.recipe, spell=translation.spell)
    assert re.search("will not save.*\n.*checkpoint.every is trainer.save_freq", capsys.readouterr().out)
    kept = {"recipe.yaml", "metrics.jsonl", "report.html", "advantages", "trackers", "earlier-1"}
    assert {path.name for path in run.iterdir()} == kept
    assert len(tiny.read_lines(tmp_path / "rollouts" / "2.jsonl")) == 4
    assert {"input", "output", "gts", "score", "step", "reward", "acc"} < tiny.read_lines(
        tmp_path / "checks" / "0.jsonl"
    )[0].keys()


def test_a_reward_file_written_for_verl_works(appended, tmp_path):
    (tmp_path / "reward.py").write_text(
        "from verl.utils.reward_score import gsm8k\n"
        "def mine(data_source, solution_str, ground_truth, extra_info, bonus):\n"
        "    score = gsm8k.compute_score(solution_str, ground_truth) + bonus\n"
        "    return {'score': score, 'turns': extra_info['num_turns'], 'pred': 'x'}\n"
    )
    reward = [
        "custom_reward_function.path=reward.py",
        "custom_reward_function.name=mine",
        "+custom_reward_function.reward_kwargs.bonus=3",
    ]
    metrics = tiny.read_metrics(
        covey_commands.train(compat.translate(MAIN_PPO, [*appended, *reward, "trainer.logger=[]"]).recipe)
    )
    assert {name: value for name, value in metrics[0].items() if "gsm8k" in name} == {
        "val-core/openai/gsm8k/reward/mean@1": 3,
        "val-aux/openai/gsm8k/score/mean@1": 3,
        "val-aux/openai/gsm8k/turns/mean@1": 2,
    }


def test_translate_prints_a_recipe_and_imports_no_torch(tmp_path):
    result = python("-X importtime -m covey translate", MAIN_PPO, "--config-name", "ppo_trainer", *OWN_PPO)
    assert result.returncode == 0
    assert load_recipe(yaml.safe_load(result.stdout)).run.name == "a/b"
    assert "Notice: " in result.stderr
    assert not re.search(r"\| +(torch|transformers|numpy)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("module", [f"-m {MAIN_PPO}", f"-m covey translate {MAIN_PPO}"])
def test_a_refused_command_exits_2_in_a_few_lines(module):
    result = python(module, "algorithm.use_pf_ppo=True")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 2)
    assert "(PF-PPO) (algorithm.use_pf_ppo=True)" in result.stderr


def test_under_torchrun_only_the_first_copy_runs():
    result = python(f"-m {MAIN_PPO}", "no.key=1", TORCHELASTIC_RUN_ID="none", RANK="1")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_each_distinct_real_recipe_trains_a_step(commands, recipe, tmp_path, monkeypatch):
    """Only the files, sizes, devices and reward are changed. Recipes that are then the same are run once."""
    from test_lora import save_adapter

    monkeypatch.chdir(tmp_path)
    save_adapter(tmp_path / "adapter")
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str):\n"
        "    score = sum(solution_str.encode()) % 100 / 100\n"
        "    return {'score': score, 'accuracy_reward': score, 'format_reward': len(solution_str)}\n"
    )
    distinct = {}
    for name, translation in translations(commands).items():
        if features_of(translation.recipe, commands[name]):
            continue  # tests/test_verl_features.py trains these
        tree, original = yaml.safe_load(translation.as_yaml()), translation.recipe
        changes = {
            **{f"model.{key}": value for key, value in recipe["model"].items()},
            **dict.fromkeys(["data.train_files", "data.val_files"], recipe["data"]["train_files"]),
            "data.max_prompt_length": 64,
            "sampling.max_response_length": 8,
            "sampling.n": min(original.sampling.n, 4),
            "train.prompts_per_step": 4,
            "train.prompts_per_update": 2,
            "train.steps": 1,
            "train.epochs": 1,
            "train.max_epochs": None,
            "validation.before_training": False,
            "validation.every": 1,
            "validation.after_training": True,
            "checkpoint.every": None,
            "critic.path": None,
            "reward.function": "reward.py",
            "reward.workers": 1,
            "reward.add_turn_info": True,
            **({"reward.overlong_tokens": 4, "reward.overlong_limit": 8} if original.reward.overlong_tokens else {}),
            **({"lora.adapter": "adapter"} if original.lora.adapter else {}),
        }
        small = load_recipe({**tree, "run": {"save_model": False}, "cluster": {}, **changes})
        distinct.setdefault(json.dumps(small.model_dump()), (name, small))
    assert len(distinct) > 25
    for name, small in distinct.values():
        step = tiny.read_metrics(covey_commands.train(small))[1]
        assert step["actor/grad_norm"] > 0, name
        assert ("critic/grad_norm" in step) == small.has_critic, name
