"""What is particular to vLLM as the sampler. `test_samplers.py` has the contract that it shares with the others."""

import logging
import multiprocessing
import queue
import statistics
import threading
import time
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest
import safetensors.torch
import torch
import transformers

import covey
import tiny
from covey.backends.vllm import staging, support
from covey.backends.vllm.watching import while_alive
from covey.compat import translate
from covey.recipe import load_recipe
from covey.recipe.model import LoraSettings
from covey.recipe.notices import text_notices
from covey.training import lora

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM; see tests/build_vllm.sh")


@pytest.fixture
def recipe(tmp_path):
    settings = tiny.make_recipe(tmp_path, tiny.make_model(head_dim=32))
    settings["system"]["engine"] = "vllm"
    return settings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.devices=2"], "cannot have cluster.devices above 1"),
        (["cluster.pools={sampler: 1}"], "cluster.pools"),
        (["cluster.shards=1"], "cluster.shards"),
        (["diffusion.method=flow_grpo"], "samples only text"),
        (["system.engine=covey", "cluster.tensor_parallel=2"], r"tensor_parallel \(2\) must divide cluster.devices"),
    ],
)
def test_recipes_that_it_cannot_run_are_refused(recipe, overrides, message):
    with pytest.raises(covey.UserError, match=message):
        load_recipe(recipe, overrides)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"rank": 513}, {}, "rank is over 512"),
        ({"rank": 4, "targets": ["lm_head"]}, {}, "trains lm_head.lora_A"),
        ({"rank": 4, "targets": ["embed_tokens"]}, {}, "trains model.embed_tokens.lora_embedding_A"),
        ({"rank": 4}, {"alpha_pattern": {"q_proj": 2}}, "an adapter with alpha_pattern"),
    ],
)
def test_adapters_that_it_would_get_wrong_are_refused(settings, options, message):
    lora.attach(model := tiny.make_model(), LoraSettings(**settings))
    vars(model.peft_config["default"]).update(options)
    with pytest.raises(covey.UserError, match=message):
        support.check(model)


def test_a_model_that_reads_images_is_refused():
    config = transformers.AutoConfig.for_model("llava")
    with torch.device("meta"):
        skeleton = transformers.AutoModelForImageTextToText.from_config(config)
    with pytest.raises(covey.UserError, match="a model that reads images"):
        support.check(skeleton)


@pytest.mark.skipif(bool(find_spec("vllm")), reason="vLLM is installed")
def test_without_it_the_error_gives_the_extra(recipe):
    with pytest.raises(covey.UserError, match=r"pip install '\.\[vllm\]'"):
        covey.train(recipe)


@pytest.mark.parametrize(("version", "is_tested"), [("0.30.0", True), ("0.30.0+rocm700", True), ("0.31.0", False)])
def test_an_untested_version_is_named(tmp_path, monkeypatch, caplog, version, is_tested):
    for name in ("vllm", "vllm-0.dist-info"):
        (tmp_path / name).mkdir()
    (tmp_path / "vllm-0.dist-info" / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(logging.getLogger("covey"), "propagate", True)
    support.check(tiny.make_model())
    assert (f"vLLM {version} is installed, but covey has been tested only with 0.30.0" in caplog.text) != is_tested


@pytest.mark.parametrize(
    ("overrides", "setting"),
    [
        (["system.cache_tokens=999"], "system.cache_tokens"),
        (["system.engine=covey", "system.engine_options={block_size: 32}"], "system.engine_options"),
    ],
)
def test_the_other_engines_settings_have_no_effect(recipe, overrides, setting):
    assert any(n.startswith(f"{setting} has no effect") for n in text_notices(load_recipe(recipe, overrides), True, ()))


def test_verls_rollout_name_only_points_to_the_setting():
    command = ["data.train_files=a", "actor_rollout_ref.model.path=b", "actor_rollout_ref.rollout.name=vllm"]
    ours = translate("verl.trainer.main_ppo", command)
    assert ours.recipe.system.engine == "covey"
    assert any("+covey.system.engine=vllm" in notice for notice in ours.notices)
    theirs = translate("verl.trainer.main_ppo", [*command, "+covey.system.engine=vllm"])
    assert theirs.recipe.system.engine == "vllm"
    assert not any("own engine" in notice for notice in theirs.notices)


def test_a_staged_model_is_whole_and_only_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "FILE_BYTES", 40_000)
    lora.attach(model := tiny.make_model(), LoraSettings(rank=4))
    with staging.staged_model(model, tmp_path):
        files = list(tmp_path.glob("*.safetensors"))
        assert len(files) > 2
        assert all(str(file.readlink().readlink()).startswith("/memfd:") for file in files)
        found = {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}
        torch.testing.assert_close(found, dict(tiny.make_model().state_dict()), atol=0, rtol=0)
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]


def vllms_processes():
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * child.name().startswith("VLLM")
    return found


@needs_vllm
def test_reward_rises_through_it_as_through_our_engine(recipe, tmp_path, capfd):
    recipe["reward"]["function"] = recipe["reward"]["function"].replace(":varied", ":share_of_digits")
    recipe["data"]["val_files"] = tiny.write_rows(tmp_path / "val.jsonl", ["one", "two"])
    overrides = ["train.steps=20", "optimizer.lr=0.01", "sampling.n=8"]
    run = covey.train(recipe, overrides)
    assert not vllms_processes()
    assert "Loading safetensors" not in capfd.readouterr().err
    steps = [data for step, data in tiny.read_metrics(run).items() if step]
    rewards = [data["critic/score/mean"] for data in steps]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.4
    assert max(data["rollout_corr/k3_kl"] for data in steps) < 1e-6

    ours = covey.train(recipe, [*overrides, "system.engine=covey", f"run.dir={tmp_path / 'ours'}"])
    assert rewards == [data["critic/score/mean"] for step, data in tiny.read_metrics(ours).items() if step]


@needs_vllm
@pytest.mark.parametrize(
    ("options", "message"),
    [("{logprobs_mode: raw_logits}", "logprobs_mode, which covey sets"), ("{no_such: 1}", "did not start.*no_such")],
)
def test_wrong_engine_options_are_named(recipe, options, message):
    with pytest.raises(covey.UserError, match=message):
        covey.train(recipe, [f"system.engine_options={options}"])


def test_a_watched_call_gives_its_result_or_its_error_and_ends_with_the_process():
    process = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[999], daemon=True)
    process.start()
    answers = queue.Queue()
    answers.put(7)
    assert while_alive([process], answers.get) == 7
    with pytest.raises(queue.Empty):
        while_alive([process], answers.get_nowait)
    threading.Timer(0.3, process.kill).start()
    for call in (answers.get, answers.get_nowait):
        with pytest.raises(ChildProcessError):
            while_alive([process], call)
    answers.put(None)  # which ends the thread that still waits
    process.join()


@needs_vllm
@pytest.mark.parametrize("while_awaited", [False, True])
def test_its_death_stops_the_run(recipe, while_awaited):
    with tiny.assembled(recipe) as parts:
        parts.sample(parts.plan.draws(1))
        for process in vllms_processes():
            process.suspend()
            threading.Timer(while_awaited * 1.0, process.kill).start()
        with pytest.raises(covey.RunError, match="vLLM's process has died"):
            parts.sample(parts.plan.draws(2))
