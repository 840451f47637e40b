"""What someone who brings their own table and reward is told, when they get them nearly right."""

import re
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

import covey
import tiny
from covey import cli, commands
from covey.recipe import load_recipe
from covey.recipe.loading import every_setting
from covey.recipe.suggestions import FAMILIAR, suggest

EXACT = "def compute_score(solution_str, ground_truth): return float(solution_str == ground_truth)"
NO_ANSWERS = "No row has an answer, so the reward function's ground_truth is always None."


@pytest.fixture
def own(recipe, tmp_path, monkeypatch):
    """Gives the recipe, with this text as its reward."""
    monkeypatch.chdir(tmp_path)
    Path("mine.csv").write_text("Question;Correct Result\n" + "half of 5;2,5\n" * 4)

    def with_reward(source, *overrides):
        Path("mine.py").write_text(source)
        return load_recipe(recipe, ["data.train_files=mine.csv", "reward.function=mine.py", *overrides])

    return with_reward


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (
            "def score(): ...",
            "mine.py has no function 'compute_score'; it defines score; to use one, write mine.py:score",
        ),
        (
            "def compute_score(response): ...",
            "missing a required argument: 'response'; it is called by keyword, so name each argument as one of "
            "data_source, solution_str, ground_truth, extra_info, or as a key of reward.options",
        ),
        ("len(1)", "TypeError: object of type 'int' has no len() (at mine.py, line 1)"),
    ],
)
def test_a_reward_that_cannot_be_called_is_told_the_fix(own, source, problem):
    with pytest.raises(covey.UserError) as raised:
        commands.check(own(source))
    assert str(raised.value) == f"Cannot use the reward function: {problem}."


@pytest.mark.parametrize(
    ("source", "warns"), [(EXACT, True), ("def compute_score(solution_str): return len(solution_str)", False)]
)
def test_an_answer_column_that_is_not_named_is_missed_aloud(own, capsys, source, warns):
    commands.check(own(source))
    assert (NO_ANSWERS in "".join(capsys.readouterr())) == warns


def test_an_own_reward_is_tried_on_the_bare_answer(own, capsys):
    commands.check(own(EXACT, "data.answer_key=Correct Result"))
    output = "".join(capsys.readouterr())
    assert "The response '2,5' would score 1." in output
    assert "Warning" not in output


def test_a_reward_that_rejects_the_rows_own_answer_gets_a_warning(own, capsys):
    commands.check(own("def compute_score(ground_truth): return ground_truth == 2.5", "data.answer_key=Correct Result"))
    assert re.search(r"Warning: That is the row's own answer\..* is the str '2,5'\.", capsys.readouterr().out)


@pytest.mark.parametrize(("prompt_key", "ending"), [("Question", "answer_key."), ("problem", "has that name.")])
def test_two_wrong_columns_are_named_at_once(own, prompt_key, ending):
    with pytest.raises(covey.UserError, match=rf"has no 'result'\..*{re.escape(ending)}$"):
        commands.check(own(EXACT, f"data.prompt_key={prompt_key}", "data.answer_key=result"))


def test_a_relative_path_says_where_it_was_looked_for(own):
    with pytest.raises(covey.UserError, match=re.escape(f"read from the current folder, {Path.cwd()}.")):
        commands.check(own(EXACT, "data.val_files=held out.csv"))


def test_every_unknown_setting_is_named_with_what_was_meant():
    keys = ["optimizer.learning_rate", "critic_optimizer.learning_rate", "train.step", "checkpoint.zzz"]
    with pytest.raises(covey.UserError) as raised:
        load_recipe("quickstart", [f"{key}=1" for key in keys])
    assert [line.partition(". ")[2] for line in str(raised.value).splitlines()] == [
        "Did you mean optimizer.lr?",
        "Did you mean critic_optimizer.lr?",
        "Did you mean train.steps?",
        "checkpoint has every, keep, best, export, resume, grace_seconds.",
    ]
    assert set(FAMILIAR.values()) <= dict(every_setting()).keys()


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("critic.model_name_or_path", "critic.path?"),
        ("critic.learning_rate", "critic_optimizer.lr?"),
        ("train.learning_rate", "optimizer.lr?"),
        ("data.max_response_len", "sampling.max_response_length?"),
        ("model.lora_rank", "lora.rank?"),
        ("validation.num_generations", "validation.n?"),
        ("judge.max_new_tokens", "judge"),
        ("reward_model.per_device_train_batch_size", "reward_model has "),
    ],
)
def test_a_hint_keeps_to_the_role_that_was_named(key, hint):
    assert suggest(key, dict(every_setting())).removeprefix("Did you mean ").startswith(hint)


@pytest.mark.parametrize("command", ["train", "check", "eval"])
def test_a_mistyped_option_is_not_taken_for_the_recipe(command):
    assert "There is no option --smaple;" in str(CliRunner().invoke(cli.app, [command, "--smaple", "gsm8k"]).exception)


def test_a_built_in_rule_that_wants_a_format_gets_no_warning(recipe, tmp_path, capsys):
    tiny.write_rows(tmp_path / "train.jsonl", ["a", "b", "c", "d"], data_source="math_dapo")
    commands.check(load_recipe(recipe, ["reward.function=null"]))
    output = capsys.readouterr().out
    assert "would score -1." in output
    assert "own answer" not in output


def test_a_failure_shows_the_inputs_that_caused_it(own):
    source = "def compute_score(ground_truth): return float(ground_truth)"
    with pytest.raises(
        covey.RunError, match=r"line 1\)\. The inputs were solution_str=.+ and ground_truth='2,5'\. Fix"
    ):
        commands.train(own(source, "data.answer_key=Correct Result", "reward.retries=0"))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--lr", "1e-5"], "Write it as key=value, such as optimizer.lr=1e-6"),
        (["--lr=1e-5"], "Did you mean optimizer.lr?"),
        (["data.prompt_key=Problem", "Text"], "in quotes if it has a space"),
    ],
)
@pytest.mark.parametrize("command", ["train", "check", "eval"])
def test_a_setting_typed_another_way_is_told_how(command, arguments, advice):
    assert advice in str(CliRunner().invoke(cli.app, [command, "quickstart", *arguments]).exception)


def test_the_quickstart_installs_no_extras():
    command = ["make", "--dry-run", "--always-make", "quickstart"]
    assert "--editable . --editable shim" in subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
