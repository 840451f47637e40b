"""Reading rows, encoding prompts, and the order in which they are drawn."""

import json
import re
from collections import Counter
from pathlib import Path

import pyarrow.parquet
import pytest
from PIL import Image

import covey
import tiny
from covey import assemble
from covey.data import counting, gsm8k, lookup
from covey.data.rows import encode_dataset, read_dataset
from covey.recipe import load_recipe
from covey.recipe.data import DataSettings
from covey.recipe.media import MediaSettings

ROWS = [
    {"prompt": [{"role": "user", "content": text}], "data_source": "s", "reward_model": {"ground_truth": "1"}}
    for text in ("caf\u00e9", "a line\u2028separator", "three")
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path, **settings):
    return read_dataset(DataSettings(train_files=str(path), **settings), seed=0).train


def plan_of(recipe, *overrides):
    with assemble.prepare(load_recipe(recipe, overrides)) as preparation:
        return preparation.plan


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", LINES.encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl", LINES.replace("\n", "\r\n\r\n").encode()),
        ("a.json", LINES.rstrip().encode()),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.jsonl", "".join(json.dumps(row, indent=2) for row in ROWS).encode()),
        ("a.parquet", None),
    ],
)
def test_every_form_of_a_file_gives_the_same_rows(tmp_path, name, content):
    if content:
        (tmp_path / name).write_bytes(content)
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    assert [(row.messages, row.ground_truth) for row in read(tmp_path / name)] == [(row["prompt"], "1") for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "\n{oops}", "line 5, column 2 is not valid JSON"),
        ("a.jsonl", LINES + "3", "line 4 should be an object"),
        ("a.jsonl", LINES.encode("latin-1", "replace"), "line 1 is not UTF-8"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.json", '[{"text": "x"}]', "row 1 has no 'prompt'. Its columns are 'text'. Set data.prompt_key"),
        ("a.jsonl", '{"prompt": " "}', "the prompt is empty"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": ""}]}', "the prompt is empty"),
        ("a.jsonl", '{"prompt": [{"role": "user"}]}', "should be text, or a list"),
        ("a.jsonl", '{"prompt": "x", "reward_model": "4"}', "'reward_model' should be an object"),
        ("a.jsonl", '{"prompt": "x", "images": ["a.png"]}', "has images"),
        ("a.parquet", LINES, "not a Parquet file"),
        ("a.txt", "prompt\nx", "Data files end in"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(covey.UserError, match=message) as error:
        read(tmp_path / name)
    assert name in str(error.value)


def test_a_prompt_may_be_plain_text_in_any_column(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "Why?"}')
    assert read(tmp_path / "a.jsonl", prompt_key="question")[0].messages == [{"role": "user", "content": "Why?"}]


@pytest.fixture
def long_prompts(tmp_path):
    """Row 5 has 65 tokens and row 6 has 64, counting the begin token and the two that a template option adds."""
    recipe = tiny.make_recipe(tmp_path, prompts=[*"cdef", "g" + "x" * 60 + "h", "y" * 61, *"ij"])
    recipe["data"] |= {"max_prompt_length": 64, "template_options": {"suffix": "??"}, "shuffle": False}
    (Path(recipe["model"]["path"]) / "model.safetensors").rename(tmp_path / "weights")
    return recipe


def test_d1_an_overlong_prompt_stops_the_run_at_start_up(long_prompts):
    with pytest.raises(covey.UserError, match=r"train\.jsonl, line 5: the prompt has 65 tokens.* is 64"):
        covey.train(long_prompts)


def test_d1_dropped_prompts_are_counted(long_prompts, caplog):
    rows = plan_of(long_prompts, "data.overlong=drop").train_rows
    assert [len(row.prompt_ids) for row in rows] == [4, 4, 4, 4, 64, 4, 4]
    assert "Dropped 1 of 8 training prompts" in caplog.text


@pytest.mark.parametrize(("side", "cut"), [("left", 0), ("middle", 32), ("right", 64)])
def test_d1_sampler_and_trainer_get_the_same_cut_prompt(long_prompts, tmp_path, side, cut):
    (tmp_path / "weights").rename(Path(long_prompts["model"]["path"]) / "model.safetensors")
    run = covey.train(long_prompts, [f"data.overlong={side}"])
    whole = [tiny.ID[word] for word in ["<s>", "g", *"x" * 60, "h", "?", "?"]]
    assert tiny.read_lines(run / "samples" / "2.jsonl")[0]["prompt_ids"] == whole[:cut] + whole[cut + 1 :]
    assert tiny.read_metrics(run)[2]["training/rollout_probs_diff_max"] < 1e-5


def test_d2_a_prompt_has_one_begin_token(recipe):
    assert tiny.make_tokenizer().encode("<s>c").count(tiny.BEGIN) == 2
    recipe["data"] |= {"val_files": recipe["data"]["train_files"], "shuffle": False, "max_prompt_length": 31}
    run = covey.train(recipe)  # the longest prompt fits exactly, and would not with two
    trained = [line["prompt_ids"] for step in (1, 2) for line in tiny.read_lines(run / "samples" / f"{step}.jsonl")]
    assert trained[::4] == [line["prompt_ids"] for line in tiny.read_lines(run / "validation" / "0.jsonl")]
    assert {ids.count(tiny.BEGIN) for ids in trained} == {1}
    assert max(map(len, trained)) == 31


def test_n10_too_few_rows_for_a_step_stop_the_run(recipe):
    with pytest.raises(covey.UserError, match="prompts_per_step is 4, but there are only 3 training rows"):
        covey.train(recipe, ["data.max_train_rows=3"])


def test_each_epoch_draws_rows_once_in_an_order_of_its_own(recipe):
    plan = plan_of(recipe, "train.prompts_per_step=3", "train.steps=null", "train.epochs=3")
    draws = [draw for step in range(1, plan.num_steps + 1) for draw in plan.draws(step)]
    assert [draw.index for draw in draws] == list(range(18))
    epochs = [tuple(draw.row.place for draw in draws[start : start + 6]) for start in (0, 6, 12)]
    assert [len(set(epoch)) for epoch in epochs] == [6, 6, 6]
    assert len(set(epochs)) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("reward.function=null", "no built-in reward fits the data_source 'tiny'"),
        ("model.chat_template={{ raise_exception('no') }}", "line 1: the chat template failed"),
        ("model.chat_template={{ '' }}", "empty prompt"),
        ("model.chat_template=template.jinja", r"(?s)model.chat_template.*every prompt would be this text.*cat FILE"),
        ("model.chat_template={{ 'why' }}", "line 1: the chat template leaves out the message whose role is 'user'"),
        ("sampling.max_response_length=500", "may reach 531. The model trains on up to 512"),
        ("system.cache_tokens=40", "may reach 47. system.cache_tokens is only 40"),
        ("data.val_files=gsm8k/test.parquet", "does not exist. `covey data gsm8k` prepares"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(recipe, override, message):
    with pytest.raises(covey.UserError, match=message):
        plan_of(recipe, override)


def test_a_message_that_the_template_would_drop_is_refused(recipe, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"prompt": [{"role": "User", "content": "why?"}]}\n' * 4)
    assert len(plan_of(recipe).train_rows) == 4
    picky = "<s>{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(covey.UserError, match="line 1: the chat template leaves out the message whose role is 'User'"):
        plan_of(recipe, f"model.chat_template={picky}")


@pytest.mark.parametrize(
    ("body", "is_dropped"),
    [
        ("{% if m.role != 'system' %}{{ m.content }}{% endif %}", True),
        ("{{ m.content | replace('be', '') | trim }}", False),
        ("{{ m.content | tojson }}", False),
        ("{{ m.content | capitalize }}", False),
        ("{{ raise_exception('no') if m.content.isdigit() else m.content }}", False),
    ],
)
def test_a_dropped_system_message_is_pointed_out_and_an_edited_one_is_not(recipe, tmp_path, caplog, body, is_dropped):
    chat = [{"role": "system", "content": 'be "brief" '}, {"role": "user", "content": "why?"}]
    (tmp_path / "train.jsonl").write_text('{"prompt": "why?"}\n' * 3 + json.dumps({"prompt": chat}))
    plan_of(recipe, "model.chat_template={% for m in messages %}\n" + body + "{% endfor %}")
    assert ("line 4: the chat template leaves out the message whose role is 'system'" in caplog.text) == is_dropped


def test_a_prompt_in_parts_is_refused_by_a_template_that_writes_only_text(recipe, tmp_path):
    chat = [{"role": "user", "content": [{"type": "text", "text": "why?"}]}]
    (tmp_path / "train.jsonl").write_text('{"prompt": "why?"}\n' * 3 + json.dumps({"prompt": chat}))
    picky = "<s>{% for m in messages if m.content is string %}{{ m.content }}{% endfor %}"
    with pytest.raises(covey.UserError, match=r"line 4: the chat template leaves out .* as text and not as a list"):
        plan_of(recipe, f"model.chat_template={picky}")


@pytest.mark.parametrize(
    ("columns", "overrides", "notices"),
    [
        ({"Image": "a.png"}, [], ["The column 'Image' is not read. .*line 1 is .* media.image_key"]),
        ({"audio_path": "a.wav"}, [], ["The column 'audio_path' is not read. .* media.audio_key"]),
        ({"image_path": "a.png", "images": []}, [], []),
        ({"image": "a.png"}, ["data.extra_keys=[image]"], []),
        ({"image_quality": 3}, [], []),
    ],
)
def test_media_under_another_name_are_pointed_out(recipe, tmp_path, caplog, columns, overrides, notices):
    (tmp_path / "train.jsonl").write_text((json.dumps({"prompt": "why?", **columns}) + "\n") * 4)
    plan_of(recipe, "data.val_files=[]", *overrides)
    said = [message for message in caplog.messages if "is not read" in message]
    assert all(re.match(*pair) for pair in zip(notices, said, strict=True))


def test_the_lookup_tasks_validation_problems_are_unseen():
    train, validation = ({record["prompt"][1]["content"] for _, record in split} for split in lookup.generate())
    assert (len(train), len(validation), train & validation) == (2000, 100, set())


def test_gsm8k_is_prepared_with_verls_columns(tmp_path):
    problem = {"question": "Two grand less a hundred?", "answer": "2000 - 100 = 1900\n#### 1,900"}
    (tmp_path / "train.jsonl").write_text(json.dumps(problem) + "\n" + json.dumps(problem))
    (tmp_path / "main").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([problem]), tmp_path / "main" / "test-00000-of-00001.parquet")

    assert list(gsm8k.prepare(tmp_path / "out", tmp_path).values()) == [2, 1]

    suffix = ' Let\'s think step by step and output the final answer after "####".'
    assert pyarrow.parquet.read_table(tmp_path / "out" / "train.parquet").to_pylist()[1] == {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": problem["question"] + suffix}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "1900"},
        "extra_info": {"split": "train", "index": 1, **problem},
    }


def test_the_counting_task_is_balanced_and_its_validation_pictures_are_new():
    train, validation = counting.generate()
    pictures = [record["images"][0]["bytes"] for _, record in [*train, *validation]]
    assert len(set(pictures)) == len(pictures)
    for split in (train, validation):
        assert len(set(Counter(record["reward_model"]["ground_truth"] for _, record in split).values())) == 1


@pytest.mark.parametrize("overlong", ["left", "middle", "right", "drop"])
def test_a_prompt_with_an_image_may_have_no_text_and_is_never_cut(tmp_path, overlong):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (path := tmp_path / "a.json").write_text(json.dumps([{"prompt": "<image>", "images": ["a.png"]}, {"prompt": "x"}]))
    settings = DataSettings(train_files=str(path), max_prompt_length=4, overlong=overlong)
    arguments = read_dataset(settings, 0, media=MediaSettings()), lambda rows: [[1] * 5, [1]][: len(rows)], settings
    if overlong == "drop":
        assert [row.place for row in encode_dataset(*arguments).train] == [f"{path}, row 2"]
    else:
        with pytest.raises(covey.UserError, match=r"row 1: the prompt has 5 tokens.* image tokens cannot be cut"):
            encode_dataset(*arguments)
