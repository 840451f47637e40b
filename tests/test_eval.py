"""`covey eval` and `covey check --sample`, against what real runs drew and logged."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import covey
import tiny
import tiny_pipelines
import tiny_vision
from clusters import ray_cluster  # noqa: F401
from covey import cli
from covey.export import export
from covey.run import heap
from covey.training.optimizer import Optimizer
from test_reward_models import save_classifier
from tiny_judge import save_judge

REWARDS = Path(__file__).with_name("reward_functions.py")
EPISODE = """
async def twice(episode):
    await episode.generate(max_tokens=4)
    episode.append("go on")
    await episode.generate(max_tokens=4)
"""
JUDGED = """
from PIL import Image
from covey.rewards.images import chat
async def compute_score(solution_image, reward_router_address):
    asked = [[chat.question(Image.fromarray(solution_image.permute(1, 2, 0).numpy()), "Read it.")]]
    [reply] = await chat.ask(reward_router_address, None, asked, {"temperature": 0, "max_tokens": 6}, 120)
    return {"score": sum(map(ord, reply)) / 1000, "reply": reply}
"""
SAMPLED = {"n": 4, "temperature": 0.8, "every": 1}


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs one in this process, and returns its standard output."""
    monkeypatch.setattr(heap.gc, "freeze", lambda: None)
    monkeypatch.setattr(heap, "_owns_process", False)

    def run(*arguments):
        capsys.readouterr()
        cli.app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return run


@pytest.fixture
def evaluate(command):
    return lambda *arguments: json.loads(command("eval", *arguments, "--json"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two steps with a critic and a reference, validated on two sources after each."""
    folder = tmp_path_factory.mktemp("eval")
    recipe = tiny.make_recipe(folder)
    recipe["data"]["val_files"] = [
        tiny.write_rows(folder / f"{source}.jsonl", [f"{source} {i}?" for i in range(3)], data_source=source)
        for source in ("tiny", "other")
    ]
    recipe |= {"validation": SAMPLED, "checkpoint": {"every": 1}, "algorithm": {"advantage": "gae", "kl_coef": 0.1}}
    return covey.train(recipe, ["optimizer.lr=0.02"])


def as_file(recipe, folder):
    (folder / "given.yaml").write_text(json.dumps(recipe))
    return folder / "given.yaml"


def contents(folder):
    files = {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}
    return files | {folder: folder.stat().st_mtime_ns}


def responses(path):
    """A picture stands for its bytes."""
    lines = tiny.read_lines(path)
    outputs = [line.get("response_ids") or hashlib.sha1(Path(line["output"]).read_bytes()).digest() for line in lines]
    return [(line["input"], output, line["score"]) for line, output in zip(lines, outputs, strict=True)]


def assert_same_responses(path, other, rounding=0):
    found, expected = responses(path), responses(other)
    assert [each[:2] for each in found] == [each[:2] for each in expected]
    assert [each[2] for each in found] == pytest.approx([each[2] for each in expected], rel=0, abs=rounding)


def assert_is_the_validation(found, run, step, rounding=0):
    logged = tiny.read_metrics(run)[step]
    means = {source: its["metrics"]["score"]["mean"] for source, its in found["sources"].items()}
    names = [name.split("/", 1)[1] for name in logged if name.endswith(f"/reward/mean@{found['n']}")]
    section = {name: logged.get(f"val-aux/{name}", logged.get(f"val-core/{name}")) for name in names}
    expected = {name.partition("/reward/")[0]: value for name, value in section.items()}
    assert means == pytest.approx(expected, rel=1e-12, abs=rounding)
    if found["responses"]:
        assert_same_responses(Path(found["responses"]), run / "validation" / f"{step}.jsonl", rounding)


# What is scored


@pytest.mark.parametrize(("name", "step"), [("recipe.yaml", 0), ("global_step_1", 1), (".", 2), ("model", 2)])
def test_eval_equals_the_runs_own_validation_and_leaves_its_folder_alone(run, evaluate, tmp_path, name, step):
    assert len({str(responses(run / "validation" / f"{each}.jsonl")) for each in range(3)}) == 3
    before = contents(run)
    found = evaluate(run / name, "--out", tmp_path / "new" / "responses.jsonl")
    assert_is_the_validation(found, run, step)
    assert contents(run) == before
    assert [(its["problems"], its["responses"]) for its in found["sources"].values()] == [(3, 12), (3, 12)]


def test_an_exported_model_scores_as_its_checkpoint(run, evaluate, tmp_path):
    export(run / "global_step_1", tmp_path / "exported")
    assert_is_the_validation(evaluate(tmp_path / "exported", "--recipe", run / "recipe.yaml"), run, 1)


def test_a_recipe_whose_teaching_would_be_refused_is_still_scored(recipe, evaluate, tmp_path):
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    recipe["distillation"] = {"teachers": {"self": {"path": recipe["model"]["path"]}}, "as_advantage": True}
    with pytest.raises(covey.UserError, match="As an advantage, k3"):
        covey.train(recipe)
    assert evaluate(as_file(recipe, tmp_path))


def test_an_adapter_scores_as_in_its_run(recipe, evaluate, tmp_path):
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    settings = {"validation": SAMPLED, "checkpoint": {"every": 1}, "lora": {"rank": 2}, "optimizer": {"lr": 0.05}}
    run = covey.train(recipe | settings)
    export(run / "global_step_1", tmp_path / "adapter")
    without_lora = as_file(recipe | {"validation": SAMPLED}, tmp_path)
    assert responses(run / "validation" / "0.jsonl") != responses(run / "validation" / "1.jsonl")
    for model in (run / "global_step_1", tmp_path / "adapter"):
        assert_is_the_validation(evaluate(model, "--recipe", without_lora), run, 1)

    with pytest.raises(covey.UserError, match=r"differ in .*lora_A"):
        evaluate(run, "lora.rank=3")
    for step in (1, 2):
        shutil.rmtree(run / f"global_step_{step}")
    (run / "latest_checkpointed_iteration.txt").unlink()
    assert_is_the_validation(evaluate(run), run, 2)


def test_a_checkpoint_in_shards_from_an_earlier_release_is_scored(evaluate, tmp_path, monkeypatch):
    """It has no validation of its own, so its export stands in."""
    stored = Path(__file__).with_name("stored")
    shutil.copytree(stored / "format-1", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    monkeypatch.chdir(tmp_path)
    run, options = stored / "format-2" / "run", ["--data", "train.jsonl", "-n", 2, "cluster.devices=1"]
    export(run, Path("exported"))
    evaluate(run, *options, "--out", "a.jsonl")
    evaluate("exported", "--recipe", run / "recipe.yaml", *options, "--out", "b.jsonl")
    assert responses(Path("a.jsonl")) == responses(Path("b.jsonl"))


def test_nothing_of_training_is_loaded(run, evaluate, monkeypatch, tmp_path):
    """Not the optimiser's state, the critic or the training rows, nor a second model for the reference."""
    checkpoint = shutil.copytree(run / "global_step_1", tmp_path / "global_step_1")
    shutil.rmtree(checkpoint / "critic")
    shutil.rmtree(checkpoint / "actor" / "optimizer")
    monkeypatch.delattr(Optimizer, "__init__")
    monkeypatch.delattr("covey.text.policy.Reference.__init__")
    found = evaluate(checkpoint, "data.train_files=gone.jsonl", "critic.path=./gone")
    assert_is_the_validation(found, run, 1)


def test_a_model_needs_no_recipe_and_a_seed_decides_its_samples(run, evaluate, tmp_path):
    def drawn(name, *options):
        files = ["--data", run.parent / "other.jsonl", "--out", tmp_path / f"{name}.jsonl"]
        found = (
            evaluate(run / "global_step_1", *files, *options) if name == "own" else evaluate(model, *files, *options)
        )
        return found, responses(tmp_path / f"{name}.jsonl")

    model = shutil.copytree(run / "model", tmp_path / "copy")
    options = ["-n", 3, f"reward.function={REWARDS}:varied", "reward.workers=1", "sampling.max_response_length=6"]
    found, first = drawn("first", *options)
    assert (found["seed"], found["temperature"], list(found["sources"])) == (0, 1, ["other"])
    assert list(found["sources"]["other"]["metrics"]) == ["score", "acc", "pass@1", "pass@2", "pass@3"]
    assert len({str(response) for response in first}) > 3
    assert drawn("again", *options)[1] == first
    assert drawn("seeded", *options, "--seed", 1)[1] != first


def test_the_console_gives_the_figures_of_the_json(run, command, evaluate):
    options = [run, "--pass-score", 0.5, "optimizer.lr=1"]
    found, text = evaluate(*options)["sources"]["other"], command("eval", *options)
    lines = tiny.read_lines(run / "validation" / "2.jsonl")[12:]
    rate, (low, high) = found["metrics"]["pass@1"].values()
    assert rate == pytest.approx(sum(line["score"] >= 0.5 for line in lines) / 12)
    assert found["cut_off"] == sum(line["response_ids"][-1] not in (tiny.END, tiny.OTHER_END) for line in lines)
    assert f"  pass@1  {rate:6.3f}  [{low:.3f}, {high:.3f}]\n" in text.partition("other: problems 3, responses 12")[2]
    assert "no use for optimizer.lr" in text


def test_json_is_alone_on_standard_output(run, evaluate, tmp_path):
    (tmp_path / "noisy.py").write_text("def compute_score():\n    print('hello', flush=True)\n    return 1")
    found = evaluate(run, f"reward.function={tmp_path / 'noisy.py'}")
    assert found["sources"]["tiny"]["metrics"]["pass@4"]["mean"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{run}/global_step_9"], "There is no .*global_step_9"),
        (["someone/model"], "name the problems with --data"),
        (["{run}/recipe.yaml", "--recipe", "quickstart"], "With --recipe, .* should be a model"),
        (["{run}", "data.val_files=[]"], "no data.val_files"),
        (["{run}", "--out", "{run}/mine.jsonl"], "--out is in the run folder"),
        (["{run}/model", "--out", "{run}/mine.jsonl"], "--out is in the run folder"),
        (["{run}", "--out", "{run}/../train.jsonl"], "--out would replace"),
        (["{run}", "--out", "{run}/../train.jsonl/more.jsonl"], "Cannot write"),
        (["{run}", "--out", "results.csv"], "should end in .jsonl"),
        (["{run}", "--pass-score", "nan"], "--pass-score should be a finite number"),
        (["{run}", "model.path={run}/model"], "was trained from other weights"),
        (["{run}", "supervised.method=sft", "algorithm.advantage=grpo"], "With supervised.method"),
    ],
)
def test_a_mistake_is_named(run, command, arguments, message):
    with pytest.raises(covey.UserError, match=message):
        command("eval", *(argument.format(run=run) for argument in arguments))


def test_a_model_with_no_recipe_is_pointed_to_one(recipe, command, capsys, tmp_path):
    (tmp_path / "mine.csv").write_text("Task,Result\nhalf of 4,2\n")
    with pytest.raises(covey.UserError, match="has no 'prompt'"):
        command("eval", recipe["model"]["path"], "--data", tmp_path / "mine.csv")
    assert "To score it as a run did, add --recipe." in capsys.readouterr().out


def test_a_run_with_no_weights_and_one_of_verls_are_refused(run, command, tmp_path):
    shutil.copy(run / "recipe.yaml", tmp_path)
    with pytest.raises(covey.UserError, match="has no checkpoint and no saved model"):
        command("eval", tmp_path)
    (tmp_path / "global_step_3" / "actor").mkdir(parents=True)
    (tmp_path / "global_step_3" / "actor" / "model_world_size_1_rank_0.pt").touch()
    with pytest.raises(covey.UserError, match=r"written by verl\. Run `covey export"):
        command("eval", tmp_path)


# check --sample


def test_the_sample_is_what_the_next_step_draws(run, command, tmp_path):
    """At the start, and where the run would resume. Five groups reach into a second batch."""
    before = contents(run)
    for step, start in [(1, [f"run.dir={tmp_path / 'run'}"]), (2, [f"checkpoint.resume={run / 'global_step_1'}"])]:
        out = tmp_path / f"{step}.jsonl"
        text = command("check", run / "recipe.yaml", *start, "--sample", "--groups", 5, "--out", out)
        assert responses(out)[:16] == responses(run / "samples" / f"{step}.jsonl")
        for line in tiny.read_lines(out):
            assert f"  prompt:   <s>{line['input']}\n  expected: {line['gts']}\n" in text
            assert f"  {line['score']:8.3f}  {line['output'].strip()}" in text
        assert "scores differ in 5 of 5 groups" in text
    assert contents(run) == before
    assert not (tmp_path / "run").exists()


def test_a_sample_with_no_spread_will_not_train(recipe, command, tmp_path):
    """The tiny model never writes the `####` that this rule looks for, and has no room to."""
    tiny.write_rows(tmp_path / "train.jsonl", ["a", "b", "c", "d"], data_source="openai/gsm8k")
    options = [as_file(recipe, tmp_path), "sampling.max_response_length=3", "--sample"]
    text = command("check", *options, "reward.function=null")
    for sign in ("no learning signal", "Most responses are cut off", "cannot extract", "this will not train"):
        assert sign in text
    assert "(cut off, no answer found" in text
    assert "in up to 31% of all groups" in text  # 0.69 ** 8 is 5%
    assert "ready to train" not in text

    text = command("check", *options)
    assert "Most responses are cut off" in text
    assert "will not train" not in text
    assert command("check", *options, "sampling.ignore_eos=true").endswith("The recipe is ready to train.\n")


def test_users_and_models_text_stays_text(recipe, command, tmp_path):
    hostile = "[bold]\x1b[2J\r\nThe recipe"
    (tmp_path / "reward.py").write_text(f"def compute_score():\n    return {{'score': 0, {hostile!r}: {hostile!r}}}")
    rows = {"data_source": hostile, "reward_model": {"ground_truth": hostile}}
    recipe["data"]["val_files"] = tiny.write_rows(tmp_path / "train.jsonl", ["a", "b", "c", "d"], **rows)
    recipe["reward"]["function"] = str(tmp_path / "reward.py")
    for arguments in (["check", "--sample"], ["eval"]):
        text = command(*arguments, as_file(recipe, tmp_path))
        assert "[bold]\\x1b[2J\\r\\nThe recipe" in text
        assert not {"\x1b", "\r"} & set(text)


def test_a_recipe_that_samples_nothing_is_refused(recipe, command, tmp_path):
    with pytest.raises(covey.UserError, match=r"With supervised\.method, .* Leave out --sample"):
        command("check", as_file(recipe, tmp_path), "supervised.method=sft", "--sample")
    with pytest.raises(covey.UserError, match="Add --sample"):
        command("check", as_file(recipe, tmp_path), "--groups", 2)


def test_failed_rewards_are_shown_or_stop_it(recipe, command, tmp_path):
    (tmp_path / "reward.py").write_text("def compute_score(ground_truth):\n    return 1 / int(ground_truth)")
    options = [as_file(recipe, tmp_path), f"reward.function={tmp_path / 'reward.py'}", "reward.retries=0"]
    options += ["data.shuffle=false", f"data.val_files={recipe['data']['train_files']}"]
    with pytest.raises(covey.RunError, match="ZeroDivisionError"):
        command("eval", *options)
    text = command("eval", *options, "reward.on_failure=skip")
    assert "ZeroDivisionError" in text
    assert "unscored and left out 1" in text
    with pytest.raises(covey.RunError, match=r"No response was scored\. .*ZeroDivisionError"):
        command("eval", *options, "reward.on_failure=skip", "data.max_val_rows=1")


# Other kinds of run


def assert_both_commands_agree_with(recipe, command, folder, *overrides):
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    recipe["data"]["max_val_rows"] = 3
    recipe |= {"checkpoint": {"every": "end"}, "validation": {"n": 2, "temperature": 0 if "diffusion" in recipe else 1}}
    recipe["train"]["steps"], recipe["optimizer"]["lr"] = 1, 0.02
    groups = ["--groups", recipe["train"]["prompts_per_step"]]
    text = command("check", as_file(recipe, folder), *overrides, "--sample", *groups, "--out", folder / "sample.jsonl")
    run = covey.train(recipe)
    rounding = 1e-5 if "reward_model" in recipe else 0  # its last digits depend on which responses share a batch
    assert_same_responses(folder / "sample.jsonl", run / "samples" / "1.jsonl", rounding)
    assert responses(run / "validation" / "0.jsonl") != responses(run / "validation" / "1.jsonl")
    assert_is_the_validation(
        json.loads(command("eval", run, *overrides, "--json", "--out", folder / "e.jsonl")), run, 1, rounding
    )
    return text


@pytest.mark.parametrize("lora", [{}, pytest.param({"rank": 2}, marks=pytest.mark.slow)])
def test_pictures(command, evaluate, tmp_path, monkeypatch, lora):
    text = assert_both_commands_agree_with(tiny_pipelines.make_recipe(tmp_path) | {"lora": lora}, command, tmp_path)
    for line in tiny.read_lines(tmp_path / "sample.jsonl"):
        assert f"  {line['score']:8.3f}  {line['output']}" in text

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    found = evaluate(tmp_path / "run" / "model")
    assert Path(found["responses"]).is_relative_to(tmp_path)
    assert_is_the_validation(found, tmp_path / "run", 1)


@pytest.mark.slow
def test_a_model_that_sees(command, tmp_path):
    assert_both_commands_agree_with(tiny_vision.make_recipe(tmp_path, "qwen2_5_vl"), command, tmp_path)


def test_a_reward_model(recipe, command, tmp_path):
    recipe |= {"reward": {}, "reward_model": {"path": save_classifier(tmp_path / "classifier")}}
    assert_both_commands_agree_with(recipe, command, tmp_path)


@pytest.mark.slow
def test_pictures_that_a_judge_scores(command, tmp_path):
    (tmp_path / "reward.py").write_text(JUDGED)
    recipe = tiny_pipelines.make_recipe(tmp_path) | {"judge": {"model": str(save_judge(tmp_path / "judge"))}}
    recipe["reward"] |= {"function": str(tmp_path / "reward.py"), "timeout": 150}
    assert "(reply " in assert_both_commands_agree_with(recipe, command, tmp_path)


def test_episodes(recipe, command, tmp_path):
    (tmp_path / "episode.py").write_text(EPISODE)
    recipe["episode"] = {"function": f"{tmp_path / 'episode.py'}:twice"}
    assert_both_commands_agree_with(recipe, command, tmp_path)
    assert any(0 in line["response_mask"] for line in tiny.read_lines(tmp_path / "e.jsonl"))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("placement", [["cluster.devices=2", "cluster.tensor_parallel=2"], ["cluster.pools.sampler=2"]])
def test_on_workers(recipe, command, tmp_path, placement):
    recipe |= {"reward": {}, "reward_model": {"path": save_classifier(tmp_path / "classifier")}}
    assert_both_commands_agree_with(recipe, command, tmp_path, *placement)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_pictures_on_workers(command, tmp_path):
    assert_both_commands_agree_with(tiny_pipelines.make_recipe(tmp_path), command, tmp_path, "cluster.devices=2")
