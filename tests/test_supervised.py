"""Fine-tuning and DPO, against plain Transformers on tokens that are spelt out by hand."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

import covey
import tiny
import tiny_vision
from clusters import ray_cluster  # noqa: F401
from covey import assemble, commands
from covey.algorithms.reductions import Counts
from covey.algorithms.supervised import Dpo
from covey.errors import UserError
from covey.recipe import load_recipe
from covey.recipe.notices import diffusion_notices, text_notices
from covey.recipe.stages import DpoSettings
from covey.types import Column
from replaying import OPTIMIZER, assert_replays, load, logprobs_after

TEMPLATE = (
    "<s>{% for tool in tools or [] %}{{ tool | join('.') }},{% endfor %}"
    "{% for m in messages %}<plan>{{ m.role }}#{{ m.content }}"
    "{% for call in m.tool_calls %}?{{ call.name }} {{ call.arguments | join(',') }}{% endfor %}</s> {% endfor %}"
    "{% if add_generation_prompt %}<plan>assistant#{% endif %}"
)
# As Qwen3's: thinking, here between commas, is kept only after the user's last message.
THINKING = (
    "{% set last = messages | map(attribute='role') | list | reverse | list %}"
    "{% for m in messages %}<plan>{{ m.role }}#"
    "{% if m.role == 'assistant' and loop.revindex <= last.index('user') %},{{ m.reasoning_content }},{% endif %}"
    "{{ m.content }}</s> {% endfor %}"
    "{% if add_generation_prompt %}<plan>assistant#{% if enable_thinking is false %},,{% endif %}{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def write(path, rows):
    if path.suffix == ".parquet":
        columns = dict.fromkeys(name for row in rows for name in row)
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in columns}), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_recipe(folder, method, rows, template=TEMPLATE, suffix="jsonl"):
    file = write(folder / f"rows.{suffix}", rows)
    return {
        "seed": 1,
        "model": {**tiny.save_checkpoint(folder, tiny.make_model()), "chat_template": template},
        "data": {"train_files": file, "val_files": file, "shuffle": False},
        "supervised": {"method": method},
        "optimizer": OPTIMIZER,
        "train": {"prompts_per_step": len(rows), "steps": 2},
        "system": {"device": "cpu"},
        "run": {"dir": str(folder / "run")},
    }


def logprobs(model, spelt):
    """Of the tokens in brackets."""
    tokenizer, ids, mask = tiny.make_tokenizer(), [], []
    for number, text in enumerate(spelt.replace("]", "[").split("[")):
        ids += (part := tokenizer.encode(text, add_special_tokens=False))
        mask += [number % 2 == 1] * len(part)
    return tiny.library_logprobs(model, ids[:1], ids[1:])[torch.tensor(mask[1:])]


def spell(recipe, *overrides):
    """Each row's streams, with the trained tokens in brackets."""
    with assemble.prepare(load_recipe(recipe, overrides)) as preparation:
        return [[_spelt(stream) for stream in row.streams] for row in preparation.plan.train_rows]


def _spelt(stream):
    words = [f"[{tiny.WORDS[i]}]" if on else tiny.WORDS[i] for i, on in zip(stream.ids, stream.mask, strict=True)]
    return "".join(words).replace("][", "")


CONVERSATIONS = [
    {"messages": [user("one"), assistant("1")], "data_source": "short"},
    {"messages": [user("two"), assistant("2"), user("and three"), assistant("it is 3"), user("thanks")]},
    {
        "messages": [
            user("sum"),
            assistant(None, tool_calls=[{"name": "add", "arguments": {"x": 1}}]),
            {"role": "tool", "content": "5"},
            assistant("so", tool_calls=[{"name": "neg", "arguments": {"y": 1}}]),
        ],
        "tools": [{"add": "a"}, {"neg": "n"}],
    },
]
SPELT = [
    "<s><plan>user#one</s> <plan>assistant#[1</s>]",
    "<s><plan>user#two</s> <plan>assistant#[2</s>] <plan>user#and three</s> <plan>assistant#[it is 3</s>]",
    "<s>add,neg,<plan>user#sum</s> <plan>assistant#[?add x</s>] <plan>tool#5</s> <plan>assistant#[so?neg y</s>]",
]


def test_what_the_template_hides_from_the_model_is_told(tmp_path, caplog):
    spell(make_recipe(tmp_path, "sft", CONVERSATIONS))
    spell(make_recipe(tmp_path, "sft", CONVERSATIONS[2:], "{% for tool in tools %}{% endfor %}" + TEMPLATE))
    assert "has `tools`" not in caplog.text
    spell(make_recipe(tmp_path, "sft", CONVERSATIONS, "{% set tools = [] %}" + TEMPLATE))
    assert "line 3 has `tools`, which the chat template ignores" in caplog.text
    deaf = "{% set messages = messages | rejectattr('role', 'eq', 'tool') | list %}" + TEMPLATE
    with pytest.raises(UserError, match="line 3: the chat template leaves out the message whose role is 'tool'"):
        spell(make_recipe(tmp_path, "sft", CONVERSATIONS, deaf))


def test_pairs_that_do_not_differ_are_pointed_out(tmp_path, caplog):
    spell(make_recipe(tmp_path, "dpo", [{"prompt": "one", "chosen": "1", "rejected": side} for side in "21"]))
    assert re.search("In 1 of 2 rows, such as .*line 2, the chosen and the rejected response are the same", caplog.text)


def cross_entropy(model, _step=None, spelt=SPELT):
    return -torch.cat([logprobs(model, each) for each in spelt]).mean()


@pytest.mark.parametrize("overrides", [[], ["system.micro_batch_tokens=1", "train.max_lag=1"], ["system.path=plain"]])
def test_fine_tuning_descends_the_cross_entropy_of_the_assistants_tokens(tmp_path, overrides, capsys):
    recipe = make_recipe(tmp_path, "sft", CONVERSATIONS, suffix="parquet")  # which fills in the missing arguments
    run = covey.train(recipe, overrides=[*overrides, "sampling.temperature=0.5", "sampling.n=3"])

    trained = assert_replays(run, recipe["model"]["path"], cross_entropy, "train/loss")
    metrics = tiny.read_metrics(run)
    assert metrics[2]["val/loss"] == pytest.approx(cross_entropy(trained).item(), rel=1e-4)
    assert metrics[2]["val-aux/short/loss"] == pytest.approx(cross_entropy(trained, spelt=SPELT[:1]).item(), rel=1e-4)
    assert metrics[2]["val/loss"] < metrics[2]["train/loss"] < metrics[0]["val/loss"]
    assert not [name for name in metrics[1] if name.startswith(("critic/", "reward/"))]
    assert "sampling.n, sampling.temperature have no effect" in capsys.readouterr().out
    assert transformers.AutoTokenizer.from_pretrained(run / "model").chat_template == TEMPLATE


def test_a_turn_that_the_template_later_rewrites_is_trained_in_its_own_context(tmp_path):
    first, second = assistant("1", reasoning_content="hm"), assistant("2", reasoning_content="ah")
    rows = [
        {"messages": [user("x"), first, user("y"), second]},
        {"messages": [user("x"), first, {"role": "tool", "content": "y"}, second]},
        {"messages": [user("x"), assistant("1"), user("y"), assistant("2")], "enable_thinking": False},
    ]
    recipe, start = make_recipe(tmp_path, "sft", rows, THINKING), "<plan>user#x</s> <plan>assistant#"
    expected = [
        [start + "[,hm,1</s>]", start + "1</s> <plan>user#y</s> <plan>assistant#[,ah,2</s>]"],
        [start + "[,hm,1</s>] <plan>tool#y</s> <plan>assistant#[,ah,2</s>]"],
        [start + ",,[1</s>]", start + "1</s> <plan>user#y</s> <plan>assistant#,,[2</s>]"],
    ]
    assert spell(recipe) == expected
    spelt, run = [stream for streams in expected for stream in streams], covey.train(recipe)
    assert_replays(run, recipe["model"]["path"], lambda model, _: cross_entropy(model, spelt=spelt), "train/loss")

    write(tmp_path / "rows.jsonl", [{"messages": [user("x"), first], "enable_thinking": False}])
    with pytest.raises(UserError, match=r"line 1: the chat template asks for message 2 .* enable_thinking"):
        spell(recipe)


def test_arguments_that_are_json_text_are_trained_as_json_once(tmp_path):
    model = tiny_vision.save_model(tmp_path / "bytes", "qwen3_vl")

    def trained(arguments, writing):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        template = TEMPLATE.replace("call.name", "call.function.name").replace("call.arguments | join(',')", writing)
        recipe = make_recipe(tmp_path, "sft", [{"messages": [user("sum"), assistant("", tool_calls=[call])]}], template)
        with assemble.prepare(load_recipe(recipe | {"model": {"path": model, "chat_template": template}})) as prepared:
            [stream] = prepared.plan.train_rows[0].streams
            return prepared.tokenizer.decode_prompt(stream.ids[stream.mask].tolist())

    as_json, as_text = "call.function.arguments | tojson", "'' + call.function.arguments"
    assert trained('{"x": "é"}', as_json) == trained('{"x": "é"}', as_text) == '?add {"x": "é"}</s> '
    with pytest.raises(UserError, match=r"line 1: the arguments of its call of 'add' should be an object"):
        trained("{x", as_json)


def test_a_template_that_drops_tool_calls_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 3: the chat template leaves out the text or the tool calls of message 2"):
        spell(make_recipe(tmp_path, "sft", CONVERSATIONS, THINKING))


def test_no_token_spans_the_prompt_and_the_turn(tmp_path, caplog):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"  # "ab" is one token
    recipe = make_recipe(tmp_path, "sft", [{"messages": [user("ca"), assistant("bc")]}], template)
    assert spell(recipe) == [["ca[bc]"]]
    assert "will not learn to stop" in caplog.text


@pytest.mark.parametrize(
    ("how", "limit", "expected"),
    [
        ("right", 30, "<s><plan>user#two</s> <plan>assistant#[2</s>]"),
        ("left", 10, "t#[it is 3</s>]"),
        ("middle", 10, "<s><plan>use[is 3</s>]"),
        ("drop", 30, SPELT[0]),
    ],
)
def test_a_long_conversation_is_cut_or_dropped(tmp_path, how, limit, expected):
    recipe = make_recipe(tmp_path, "sft", CONVERSATIONS[:2])
    overrides = [f"supervised.max_length={limit}", "train.prompts_per_step=1"]
    assert spell(recipe, *overrides, f"data.overlong={how}")[-1] == [expected]
    with pytest.raises(UserError, match=r"line \d has \d+ tokens, and supervised.max_length"):
        spell(recipe, *overrides)


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("sft", {"messages": [user("x")]}, "a message whose role is assistant"),
        ("sft", {"messages": [assistant("x")]}, "should have a prompt"),
        ("sft", {**CONVERSATIONS[0], "tools": "add"}, "'tools' should be a list"),
        ("sft", {**CONVERSATIONS[0], "enable_thinking": "no"}, "should be true or false"),
        ("sft", {"messages": [user("x"), assistant("", tool_calls=["add"])]}, "tool_calls should be a list"),
        ("dpo", {"prompt": "x", "chosen": "y"}, "has no 'rejected'"),
        ("dpo", {"prompt": "x", "chosen": 3, "rejected": "y"}, "'chosen' should be text"),
        ("dpo", {"prompt": "x", "chosen": [user("z"), assistant("y")], "rejected": "y"}, "should start with"),
    ],
)
def test_a_bad_row_is_named(tmp_path, method, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1.*{message}"):
        spell(make_recipe(tmp_path, method, [row]))


PAIRS = [
    {"prompt": "one", "chosen": "1", "rejected": "not so"},
    {"prompt": [user("two")], "chosen": assistant("it is 2"), "rejected": [assistant("3")]},
    {"prompt": [user("six")], "chosen": [user("six"), assistant("6")], "rejected": [user("six"), assistant("9")]},
]
SPELT_PAIRS = [
    [f"<s><plan>user#{prompt}</s> <plan>assistant#[{response}</s>]" for response in responses]
    for prompt, *responses in [("one", "1", "not so"), ("two", "it is 2", "3"), ("six", "6", "9")]
]


def margins(model, reference, total=torch.sum):
    ratios = [[total(logprobs(model, s) - logprobs(reference, s).detach()) for s in pair] for pair in SPELT_PAIRS]
    return 0.1 * torch.stack([chosen - rejected for chosen, rejected in ratios])


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["system.micro_batch_tokens=1"],
        ["system.micro_batch_tokens=70", "dpo.average_logprobs=true"],
        ["system.micro_batch_tokens=90", "system.path=plain"],  # three responses would fit
    ],
)
def test_dpo_prefers_the_chosen_response_however_it_is_batched(tmp_path, overrides):
    recipe = make_recipe(tmp_path, "dpo", PAIRS)
    run, start = covey.train(recipe, overrides=overrides), recipe["model"]["path"]
    reference, total = load(start), torch.mean if "dpo.average_logprobs=true" in overrides else torch.sum

    trained = assert_replays(run, start, lambda m, _: -logsigmoid(margins(m, reference, total)).mean(), "train/loss")
    last, expected = tiny.read_metrics(run)[2], margins(trained, reference, total)
    assert last["val/loss"] == pytest.approx(-logsigmoid(expected).mean().item(), rel=1e-4)
    assert last["val/reward_margin"] == pytest.approx(expected.mean().item(), rel=1e-3)
    assert last["val/reward_accuracy"] == 1


def test_cutting_a_pair_leaves_both_sides_one_prompt(tmp_path):
    rows = [{"prompt": "what is 2 and 3", "chosen": "5", "rejected": answer} for answer in ("it is 6", "6" * 40)]
    recipe, overrides = make_recipe(tmp_path, "dpo", rows), ["supervised.max_length=24", "data.overlong=left"]
    [pair] = spell(recipe, *overrides, "train.prompts_per_step=1")
    assert pair == ["d 3</s> <plan>assistant#[5</s>]", "d 3</s> <plan>assistant#[it is 6</s>]"]


def test_dpo_gives_verl_omnis_numbers(shared):
    for case in json.loads((shared / "vectors" / "diffusion.json").read_text())["sections"]["omni_dpo"]["cases"]:
        params, inputs, sides = case["params"], case["inputs"], ("chosen", "rejected")
        policy, reference = (
            torch.tensor([inputs[f"{model}_{side}_logps"] for side in sides]).T.reshape(-1, 1)
            for model in ("policy", "reference")
        )
        settings = DpoSettings(beta=params["beta"], loss=params["loss_type"], label_smoothing=params["label_smoothing"])
        columns = {Column.MASK: torch.ones(6, 1, dtype=torch.bool), Column.REFERENCE_LOGPROB: reference}
        loss = Dpo(settings)(policy.requires_grad_(), columns, Counts(6, 6))
        loss.value.backward()
        metrics = {name.replace("loss", "dpo_loss"): value.item() for name, value in loss.metrics.items()}
        assert metrics == pytest.approx(case["outputs"]["metrics"], rel=1e-5)
        for index, side in enumerate(sides):
            expected = case["gradients"][f"policy_{side}_logps"]
            assert policy.grad[index::2, 0].tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("method", "rows", "rank"), [("sft", CONVERSATIONS, 0), ("dpo", PAIRS, 4)])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, method, rows, rank, capsys):
    recipe = make_recipe(tmp_path, method, rows)
    common = ["train.prompts_per_step=1", "data.shuffle=true", "checkpoint.every=6", f"lora.rank={rank}"]
    whole = covey.train(recipe, overrides=[*common, "train.steps=6", f"run.dir={tmp_path / 'whole'}"])
    covey.train(recipe, overrides=common)
    resumed = covey.train(recipe, overrides=[*common, "train.steps=6"])

    for name in ("train/loss", "val/loss"):
        assert tiny.read_metrics(resumed)[6][name] == tiny.read_metrics(whole)[6][name]
    assert "learning signal" not in capsys.readouterr().out
    with pytest.raises(UserError, match=f"supervised.method was '{method}' and is now None"):
        covey.train(recipe, overrides=[*common, "train.steps=7", "supervised.method=null"])


def test_a_checkpoint_from_before_these_stages_is_not_resumed_as_one(tmp_path):
    stored = Path(__file__).with_name("stored") / "format-1" / "run" / "global_step_1"
    recipe = make_recipe(tmp_path, "sft", CONVERSATIONS)
    with pytest.raises(UserError, match=r"(?s)freeze_encoders was False.*supervised\.method was None and is now 'sft'"):
        covey.train(recipe, [f"checkpoint.resume={stored}", "media.freeze_encoders=true"])


def test_the_best_checkpoint_has_the_lowest_loss(tmp_path):
    recipe = make_recipe(tmp_path, "sft", CONVERSATIONS)
    run = covey.train(recipe, overrides=["checkpoint.best=val/loss", "validation.every=1", "checkpoint.keep=1"])
    assert [path.name for path in run.glob("global_step_*")] == ["global_step_2"]


def test_check_shows_the_trained_tokens(tmp_path, capsys):
    commands.check(load_recipe(make_recipe(tmp_path, "sft", CONVERSATIONS)))
    assert "The loss is on 2 of 25 tokens: 1</s>" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm.advantage=gae"], "cannot have a critic"),
        (["train.filter_by=acc"], "cannot have train.filter_by"),
        (["cluster.pools={sampler: 1}"], "supervised.method samples nothing"),
        (["diffusion.method=dpo"], "for language models"),
        (["distillation.teachers.big.path=x"], "unset one"),
    ],
)
def test_settings_that_need_sampling_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe({"model": {"path": "m"}, "data": {"train_files": "f"}, "supervised": {"method": "sft"}}, overrides)


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        (["dpo.beta=1", "supervised.max_length=9"], "supervised.max_length, dpo.beta have"),
        (["supervised.method=sft", "dpo.beta=1"], "dpo.beta has"),
        (
            ["supervised.method=dpo", "episode.max_calls=2", "algorithm.kl_coef=1"],
            "episode.max_calls, algorithm.kl_coef have",
        ),
        (["distillation.clamp=1"], "distillation.clamp has"),
        (
            ["distillation.teachers.a.path=x", "distillation.use_rewards=false", "distillation.coef=2"],
            "distillation.coef has",
        ),
        (["media.allow_urls=true"], "media.allow_urls has"),
        (["sandbox.memory_mb=1"], "sandbox.memory_mb has"),
        (["diffusion.method=nft", "media.allow_urls=true", "dpo.beta=1"], "media.allow_urls, dpo.beta have"),
    ],
)
def test_settings_of_other_stages_are_reported(overrides, keys):
    recipe = load_recipe({"model": {"path": "m"}, "data": {"train_files": "f"}}, overrides)
    notices = diffusion_notices(recipe) if recipe.is_diffusion else text_notices(recipe, False, (), has_media=False)
    assert [notice.partition(" no effect")[0] for notice in notices] == [keys]


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_responses_are_conditioned_on_the_prompts_image(tmp_path, method):
    picture, kind = tmp_path / "picture.png", transformers.AutoModelForImageTextToText
    picture.write_bytes(tiny_vision.picture(48, 80, 0))
    row = {"prompt": [user("<image>What?")], "chosen": "A cat", "rejected": "No", "images": [str(picture)]}
    recipe = make_recipe(tmp_path, method, [row | {"messages": [*row["prompt"], assistant("A cat")]}])
    path = tiny_vision.save_model(tmp_path / "vision", "qwen2_5_vl")
    run, reference = covey.train(recipe | {"model": {"path": path}}), load(path, kind)

    def loss_of(model, _):
        if method == "sft":
            return -logprobs_after(model, path, picture, "What?", "A cat<|im_end|>").mean()
        ours, theirs = (
            [logprobs_after(each, path, picture, "What?", f"{text}<|im_end|>").sum() for text in ("A cat", "No")]
            for each in (model, reference)
        )
        return -logsigmoid(0.1 * (ours[0] - ours[1] - (theirs[0] - theirs[1]).detach()))

    assert_replays(run, path, loss_of, "train/loss", kind)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_dpo_on_two_ranks_equals_the_plain_calculation(tmp_path):
    recipe = make_recipe(tmp_path, "dpo", PAIRS)  # so that one rank runs a filler
    run, start = (
        covey.train(recipe, overrides=["cluster.devices=2", "system.micro_batch_tokens=1"]),
        recipe["model"]["path"],
    )
    reference = load(start)
    trained = assert_replays(run, start, lambda model, _: -logsigmoid(margins(model, reference)).mean(), "train/loss")
    expected = margins(trained, reference).mean().item()
    assert tiny.read_metrics(run)[2]["val/reward_margin"] == pytest.approx(expected, rel=1e-3)
