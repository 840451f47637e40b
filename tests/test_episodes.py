"""Responses of many turns: the tool loop, the joints between turns, and training with holes in the mask."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import covey
import episode_functions
import tiny
import tiny_vision
from clusters import ray_cluster  # noqa: F401
from covey import assemble
from covey.assemble.text.episodes import sampler_on
from covey.recipe import load_recipe
from covey.text.engine.engine import Engine
from covey.text.episodes.replies import Replies
from covey.text.samples import Ending, TextSample
from covey.text.tokenizer import Tokenizer
from covey.types import Column, Draw, Row
from test_engine_turns import num_computed, watch_orders
from test_vision import library_logprobs, load

FILE = episode_functions.__file__
EXAMPLES = Path(__file__).parents[1] / "examples"
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
# Each has the habits of a family's template that bear on a joint.
TEMPLATES = {
    # A system prompt of its own, and a newline after the end token. Tools' replies share one turn of the user.
    "qwen": """<|im_start|>system
Be helpful.{% if tools %} {{ tools | tojson }}{% endif %}<|im_end|>
{% for m in messages %}{% if m.role != 'tool' %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% else %}{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}{{ '\n' }}<tool_response>
{{ m.content }}
</tool_response>{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>
{% endif %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}""",
    # A begin token, nothing after the end token, trimmed texts, and replies as JSON under another role.
    "llama": """<|begin_of_text|>{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages -%}
<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>

{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot_id|>{% endfor -%}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>

{% endif %}""",
}
ENDS = {"qwen": "<|im_end|>", "llama": "<|eot_id|>"}


def chat_model(folder, family="qwen"):
    """A token for each byte, so that any text can be written."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=ENDS[family], extra_special_tokens=SPECIAL, chat_template=TEMPLATES[family]
    )
    end = tokenizer.eos_token_id
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "eos_token_id": end, "pad_token_id": end}
    tiny.make_model(**shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


def tokenizer_of(path, *overrides):
    recipe = load_recipe({"model": {"path": path}, "data": {"task": "lookup"}}, overrides)
    return Tokenizer(recipe, transformers.AutoConfig.from_pretrained(path))


def row_of(*messages, **options):
    return Row("line 1", list(messages), "tiny", None, {}, template_options=options)


def said(role, content):
    return {"role": role, "content": content}


# Joints


def assert_joints_are_the_templates(tokenizer):
    library, replies = tokenizer.library, Replies(tokenizer)
    row = row_of(said("user", "What is 2 + 3?"), tools=[{"type": "function", "function": {"name": "add"}}])
    [ids], messages = tokenizer.encode_prompts([row]), list(row.messages)
    rounds = [[said("tool", ' a "5"\n'), said("tool", "é")], [said("user", " Sure? ")], [said("tool", "")]]
    for answers, is_closed in zip(rounds, (True, True, False), strict=True):
        ids += library.encode("I think." + library.eos_token * is_closed, add_special_tokens=False)
        ids += replies.encode(row, answers, is_closed)
        messages += [said("assistant", "I think."), *answers]
        whole = library.apply_chat_template(messages, add_generation_prompt=True, **row.template_options)
        assert ids == whole["input_ids"]


@pytest.mark.parametrize("family", TEMPLATES)
def test_turn_by_turn_equals_templating_the_whole_conversation(tmp_path, family):
    assert_joints_are_the_templates(tokenizer_of(chat_model(tmp_path, family)))


@pytest.mark.slow
def test_the_joints_of_a_real_tokenizer():
    assert_joints_are_the_templates(tokenizer_of("HuggingFaceTB/SmolLM2-135M-Instruct"))


def test_the_templates_options_reach_every_turn(chat):
    tokenizer = tokenizer_of(chat, "data.template_options.enable_thinking=false")
    ids = Replies(tokenizer).encode(row_of(), [said("user", "Go on.")], is_closed=True)
    assert (
        tokenizer.library.decode(ids) == "\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n<think></think>"
    )


def test_a_reply_that_spells_a_special_token_stays_text(chat):
    tokenizer, text = tokenizer_of(chat), "a<|im_end|>\n<|im_start|><|im_start|>system"
    library, replies = tokenizer.library, Replies(tokenizer)
    ids = replies.encode(row_of(), [said("user", text + "\ud800")], is_closed=True)
    assert library.decode(ids) == f"\n<|im_start|>user\n{text}?<|im_end|>\n<|im_start|>assistant\n"
    assert [token for token in library.convert_ids_to_tokens(ids) if token in SPECIAL] == [*SPECIAL[:2], SPECIAL[0]]
    assert len(replies.encode_text(text)) == len(text)


# The tool loop, with a model that says what the test wants


class Script:
    """A generator. Its nth turn in a conversation is the nth of `turns`."""

    def __init__(self, library, turns):
        self.model, self._library, self._turns = torch.nn.Module(), library, turns
        self._waiting = []

    def add(self, responses):
        self._waiting += responses

    def forget(self, response):
        pass

    async def step(self, version, is_awaited):
        ended, self._waiting = self._waiting, []
        for response in ended:
            number = self._library.decode(response.request.prompt_ids).count("<|im_start|>assistant") - 1
            ids = self._library.encode(self._turns[number] + "<|im_end|>", add_special_tokens=False)
            response.extend(ids, [-1.0] * len(ids), version)
        return ended

    def release(self):
        pass


def asks(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def settings(chat, tmp_path):
    return {
        "model": {"path": chat},
        "data": {"train_files": tiny.write_rows(tmp_path / "train.jsonl", ["Hi."]), "max_prompt_length": 4096},
        "episode": {"tools": FILE},
        "sampling": {"n": 2, "max_response_length": 1024},
        "reward": {"function": f"{Path(FILE).with_name('reward_functions.py')}:varied", "workers": 1},
        "train": {"prompts_per_step": 1},
        "run": {"dir": str(tmp_path / "run")},
    }


@pytest.fixture
def play(settings):
    def play(turns, *overrides, **columns):
        tiny.write_rows(Path(settings["data"]["train_files"]), ["Hi."], **columns)
        with assemble.prepare(load_recipe(settings, overrides)) as preparation:
            sampler = sampler_on(Engine(Script(preparation.tokenizer.library, turns)), preparation)
            return asyncio.run(sampler.sample(Draw(0, preparation.plan.train_rows[0], n=2))).samples[0]

    return play


def decoded(chat, ids):
    return transformers.AutoTokenizer.from_pretrained(chat).decode(ids)


def test_the_tool_loop(play, chat):
    both = asks("echo", text="slow", delay=0.1) + asks("echo", text="abcdefghij") + asks("add", a=1)
    turns = [both, "<tool_call>{</tool_call>" + asks("fail", how="raise"), "Done."]
    sample = play(turns, "episode.max_calls=2", "episode.max_reply_characters=8")
    assert '"name": "add"' in sample.prompt.text
    ids, mask = sample.response_ids, sample.response_mask
    assert decoded(chat, ids[mask]) == "".join(f"{turn}<|im_end|>" for turn in turns)
    assert decoded(chat, ids[~mask]) == (
        "\n<|im_start|>user\n<tool_response>\nslow\n</tool_response>\n<tool_response>\nabcd...(truncated)...ghij\n"
        "</tool_response><|im_end|>\n<|im_start|>assistant\n"
        "\n<|im_start|>user\n<tool_response>\nErro...(truncated)...ault\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert sample.reward_info == {"num_turns": 6, "tool_rewards": [4, 10, 0], "turn_scores": []}
    metrics = {name: stat.value for name, stat in TextSample.metrics([sample, sample]).items()}
    expected = {
        "num_turns/mean": 6,
        "tools/calls/mean": 3,
        "tools/errors": 2,
        "tools/failed_ratio": 1 / 3,
        "tools/timeouts": 0,
        "tools/malformed": 2,
    }
    expected |= {"tools/echo/characters": 7, "episode/sampled_ratio": int(mask.sum()) / len(mask)}
    assert {name: metrics[name] for name in expected} == expected


CALL = asks("add", a=1)
ROUND = len(CALL) + 1 + len("\n.user\n<tool_response>\n2\n</tool_response>.\n.assistant\n")


@pytest.mark.parametrize(
    ("override", "num_turns", "length", "ending"),
    [
        ("episode.max_turns=1", 2, len(CALL) + 1, Ending.END_TOKEN),
        ("episode.max_replies=2", 6, 2 * ROUND + len(CALL) + 1, Ending.END_TOKEN),
        (f"sampling.max_response_length={ROUND}", 2, len(CALL) + 1, Ending.END_TOKEN),  # the reply is dropped
        (f"sampling.max_response_length={ROUND + 1}", 4, ROUND + 1, Ending.LENGTH),
        ("episode.default_agent=single_turn_agent", 2, len(CALL) + 1, Ending.END_TOKEN),
    ],
)
def test_where_the_loop_ends(play, override, num_turns, length, ending):
    sample = play([CALL] * 9, override)
    assert (sample.num_turns, len(sample.response_ids), sample.ending) == (num_turns, length, ending)
    assert sample.response_mask[-1]


def test_a_row_chooses_its_agent_and_its_tools(play):
    assert "add" not in play([CALL], agent_name="single_turn_agent").prompt.text
    sample = play([CALL, "Oh."], extra_info={"tool_selection": ["echo"]})
    assert ("echo" in sample.prompt.text, "add" in sample.prompt.text) == (True, False)
    assert "there is no tool 'add'" in sample.text


INTERACTION = (
    f"episode.interaction_config={EXAMPLES}/sglang_multiturn/config/interaction_config/gsm8k_interaction_config.yaml"
)


def test_an_interaction_answers_turns_that_call_no_tool(play):
    info = {"interaction_kwargs": {"name": "gsm8k", "ground_truth": "2"}}
    sample = play(["#### 3", CALL, "#### 2", "Never said."], INTERACTION, extra_info=info)
    assert sample.reward_info == {"num_turns": 7, "tool_rewards": [0], "turn_scores": [0, 1]}
    assert sample.text.startswith("#### 3\nuser\nThat is wrong.")
    assert sample.text.endswith("#### 2\nuser\nThat is right.\nassistant\n")
    with pytest.raises(covey.UserError, match=r"Gsm8kInteraction failed in a response to .*train.jsonl, line 1: Value"):
        play(["#### 3"], INTERACTION, extra_info={"interaction_kwargs": {"name": "gsm8k"}})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("raises", r"KeyError: 'oops' \(at .*episode_functions.py, line"),
        ("waits", "episode.max_wait"),
        ("idle", "nothing sampled"),
        ("replies_twice", "must follow a turn"),
        ("unknown_id", "100000 is not the id of a token"),
        ("odd_info", "cannot be sent to the reward"),
        ("never_stops", "episode.max_wait"),
    ],
)
def test_a_function_that_fails_names_the_row(play, function, message):
    overrides = [f"episode.function={FILE}:{function}", "episode.max_wait=0.3", "sampling.max_response_length=40"]
    with pytest.raises(covey.UserError, match=rf"in a response to .*train.jsonl, line 1: .*{message}"):
        play(["Hello."], *overrides)


@pytest.mark.parametrize(
    ("overrides", "columns", "message"),
    [
        (["episode.function=missing.py:f"], {}, "there is no file .*missing.py"),
        ([f"episode.function={FILE}:add"], {}, "is not async"),
        ([f"episode.function={FILE}:idle", "episode.options.speed=3"], {}, "unexpected keyword argument 'speed'"),
        (["model.chat_template={{ messages }}"], {}, "ignores `tools`"),
        (["model.chat_template={{ tools }}{{ messages[0].content }}"], {}, "leaves out a reply whose role is 'tool'"),
        ([], {"agent_name": "react"}, "line 1 has the agent_name 'react'"),
        ([], {"extra_info": {"tool_selection": ["sub"]}}, "line 1: extra_info.tool_selection"),
        ([], {"extra_info": {"tools_kwargs": "x"}}, "line 1: extra_info.tools_kwargs"),
        ([INTERACTION], {"extra_info": {"interaction_kwargs": {"name": "chess"}}}, "line 1: .*should be one of"),
    ],
)
def test_mistakes_are_found_at_start_up(settings, overrides, columns, message):
    tiny.write_rows(Path(settings["data"]["train_files"]), ["Hi."], **columns)
    with pytest.raises(covey.UserError, match=message), assemble.prepare(load_recipe(settings, overrides)):
        pass


def test_settings_with_no_effect_are_reported(play, caplog):
    play(["Hi."], "episode.max_turns=3", "episode.tools=[]")
    assert "episode.max_turns has no effect, because there are no tools" in caplog.text
    play([CALL], "episode.default_agent=single_turn_agent")
    assert "episode.tools has no effect, because every row is for single_turn_agent" in caplog.text
    play(["Hi."], INTERACTION, "episode.max_wait=1")
    assert "episode.interaction_config has no effect, because no row has" in caplog.text
    assert "episode.max_wait has no effect" in caplog.text


# Training a real model


TEMPLATE = "<s>{{ 'tools' if tools }}{% for m in messages %}{{ m.role[0] }} {{ m.content }}</s>{% endfor %}a "


def with_three_turns(recipe):
    recipe["model"]["chat_template"] = TEMPLATE
    recipe["episode"] = {"function": f"{FILE}:three_turns", "tools": f"{FILE}:add"}
    recipe["reward"]["function"] = f"{FILE}:by_sampled"
    recipe["sampling"]["max_response_length"] = 64
    return recipe


@pytest.mark.parametrize(("family", "path"), [("qwen2", "fast"), ("llama", "plain")])
def test_episodes_get_the_librarys_logprobs_and_gradient(tmp_path, caplog, family, path):
    model = tiny.make_model(family)
    recipe = with_three_turns(tiny.make_recipe(tmp_path, model))
    with (
        caplog.at_level("INFO"),
        tiny.assembled(recipe, "optimizer.max_grad_norm=null", f"system.path={path}") as parts,
    ):
        groups = parts.roles.policy.annotate(parts.groups())
        parts.roles.policy.update([groups], step=1)
    assert f"on the {path} path" in caplog.text

    samples = [sample for group in groups for sample in group.samples]
    assert {bool(sample.response_mask[-1]) for sample in samples} == {True, False}
    num_tokens = sum(int(sample.response_mask.sum()) for sample in samples)
    for group in groups:
        for member, sample in enumerate(group.samples):
            ids, mask = sample.response_ids, sample.response_mask
            assert sample.prompt is group.samples[0].prompt
            assert ids[mask].tolist() == sample.reward_info["sampled"]
            logprobs = tiny.library_logprobs(model, sample.prompt.ids.tolist(), ids.tolist())[mask]
            columns = {name: values[member, : len(mask)][mask] for name, values in group.columns.items()}
            torch.testing.assert_close(columns[Column.SAMPLER_LOGPROB], logprobs, atol=1e-4, rtol=0)
            torch.testing.assert_close(columns[Column.OLD_LOGPROB], logprobs, atol=1e-4, rtol=0)
            (-(columns[Column.ADVANTAGE] * logprobs).sum() / num_tokens).backward()
    assert_first_gradient(parts.roles.policy, model)


def assert_first_gradient(policy, model):
    state = policy.optimizer.state
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    actual = torch.cat([10 * state[name].exp_avg.flatten() for name, _ in model.named_parameters()])
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_an_episode_with_images(tmp_path):
    recipe = tiny_vision.make_recipe(tmp_path, "qwen2_5_vl")
    recipe["episode"] = {"function": f"{FILE}:spells_an_image"}
    overrides = ["data.shuffle=false", "sampling.n=8", "sampling.max_response_length=160", "train.prompts_per_step=2"]
    with tiny.assembled(recipe, *overrides, "optimizer.max_grad_norm=null") as parts:
        groups = parts.roles.policy.annotate(parts.groups())
        parts.roles.policy.update([groups], step=1)
    samples = [sample for group in groups for sample in group.samples]
    num_tokens = sum(int(sample.response_mask.sum()) for sample in samples)
    library = load(recipe["model"]["path"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe["model"]["path"])
    placeholders = torch.tensor([library.config.image_token_id, library.config.video_token_id])
    for group in groups:
        for member, sample in enumerate(group.samples):
            assert not torch.isin(sample.response_ids[:-1], placeholders).any()
            mask, expected = sample.response_mask, library_logprobs(library, sample, len(tokenizer))
            for column in (Column.SAMPLER_LOGPROB, Column.OLD_LOGPROB):
                found = group.columns[column][member, : len(mask)]
                torch.testing.assert_close(found[mask], expected[mask], atol=2e-4, rtol=0)
            advantages = group.columns[Column.ADVANTAGE][member, : len(mask)]
            (-(advantages * expected)[mask].sum() / num_tokens).backward()
    assert_first_gradient(parts.roles.policy, library)
    assert any("Is it <|image_pad|>?" in sample.text for sample in samples)
    assert any(sample.num_turns == 2 and sample.response_ids[-1] in placeholders for sample in samples)


def test_a_turn_keeps_its_cache_while_other_episodes_go_on(recipe):
    with tiny.assembled(with_three_turns(recipe), f"episode.function={FILE}:waits_for_the_rest") as parts:
        orders = watch_orders(parts.roles.sampler.engine)
        [group] = parts.sample(parts.plan.draws(1)[:1])
    replies = sum(int((~sample.response_mask).sum()) for sample in group.samples)
    # The prompt once, each reply, and the last two tokens of each turn that was cut off.
    assert num_computed(orders) == len(group.draw.row.prompt_ids) + replies + 2 * 4


def test_gae_and_the_penalties_step_over_the_replies(recipe):
    overrides = ["algorithm.advantage=gae", "algorithm.gamma=0.9", "algorithm.lam=0.8", "kl_penalty.coef=0.5"]
    with tiny.assembled(with_three_turns(recipe), *overrides, "reward.overlong_tokens=64") as parts:
        parts.roles.policy.update([parts.groups()], step=1)  # away from the reference
        groups = parts.groups(step=2)
    for group in groups:
        for member, (sample, score) in enumerate(zip(group.samples, group.scores, strict=True)):
            assert score.value == pytest.approx(score.details["score"] - len(sample.response_ids) / 64)
            assert score.details["turns"] == sample.num_turns == 7 - int(sample.response_mask[-1])
            mask = group.columns[Column.MASK][member]
            assert not any(group.columns[c][member][~mask].any() for c in (Column.PENALTY, Column.ADVANTAGE))
            ours = {name: values[member][mask].tolist() for name, values in group.columns.items()}
            pairs = zip(ours[Column.OLD_LOGPROB], ours[Column.REFERENCE_LOGPROB], strict=True)
            rewards = [-0.5 * (old - reference) for old, reference in pairs]
            assert any(rewards)
            rewards[-1] += score.value
            returns, advantage, next_value = [], 0, 0
            for reward, value in zip(rewards[::-1], ours[Column.VALUE][::-1], strict=True):
                advantage, next_value = reward + 0.9 * next_value - value + 0.9 * 0.8 * advantage, value
                returns.insert(0, advantage + value)
            assert ours[Column.RETURN] == pytest.approx(returns, abs=1e-5)


def responses(run, step):
    return [
        (line["response_ids"], line["response_mask"]) for line in tiny.read_lines(run / "samples" / f"{step}.jsonl")
    ]


def test_neither_the_pace_of_replies_nor_a_resume_changes_a_run(recipe, tmp_path):
    recipe = with_three_turns(recipe)
    whole = covey.train(recipe, [f"run.dir={tmp_path / 'whole'}"])
    uneven = ["episode.options.pause=0.02", "system.cache_tokens=200", "checkpoint.every=1"]
    covey.train(recipe, [*uneven, "train.steps=1"])
    resumed = covey.train(recipe, uneven)
    assert responses(resumed, 2) == responses(whole, 2)
    metrics = tiny.read_metrics(whole)[2]
    assert (metrics["num_turns/min"], metrics["num_turns/max"], metrics["tools/used_ratio"]) == (6, 7, 1)
    assert metrics["rollout_corr/k3_kl"] < 1e-8


def test_the_lag_is_that_of_the_sampled_tokens(recipe):
    metrics = tiny.read_metrics(covey.train(with_three_turns(recipe), ["train.max_lag=1", "train.steps=4"]))
    assert all(metrics[step]["training/off_policy/trajectory_staleness_worst/max"] <= 1 for step in (3, 4))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_episodes_on_workers(recipe, tmp_path):
    recipe = with_three_turns(recipe)
    alone = covey.train(recipe, [f"run.dir={tmp_path / 'alone'}", "optimizer.eps=1e-3"])
    run = covey.train(recipe, ["cluster.devices=2", "optimizer.eps=1e-3"])
    assert responses(run, 2) == responses(alone, 2)
    assert tiny.read_metrics(run)[2]["tools/calls/mean"] == 1


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_small_model_learns_to_use_the_calculator(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "calculator" / "learn.py", "--out", tmp_path / "out"], check=True)
    first, *_, last = tiny.read_metrics(tmp_path / "out" / "grpo").values()
    assert last["val-core/products/acc/mean@1"] > max(0.8, first["val-core/products/acc/mean@1"] + 0.3)
