"""Learned rewards in text runs: a classifier, and a judge that the user's function asks."""

import asyncio
import logging
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import covey
import tiny
from clusters import ray_cluster  # noqa: F401
from covey import assemble
from covey.assemble import judging
from covey.assemble.text.scoring import prepare_scoring
from covey.data.rows import Dataset
from covey.errors import RunError, UserError
from covey.judge.classifier import Classifier
from covey.judge.footprints import bytes_beside_sampler
from covey.judge.model import Judge
from covey.judge.server import JudgeServer
from covey.ranks import Place
from covey.recipe import load_recipe
from covey.text.samples import Ending, Prompt, TextSample
from covey.types import Draw, Failure, Group, Medium, Row
from replaying import OPTIMIZER, assert_replays

HERE = Place(torch.device("cpu"))
TURNS = "{% for m in messages %}{{ m.role[0] }} {{ m.content }}</s>{% endfor %}"
MESSAGES = [{"role": "system", "content": "be kind"}, {"role": "user", "content": "what is 2?", "name": None}]
RESPONSES = ["2", "", "it is 2, i think", "two", "a number, and an even one" * 3, "one"]
ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 128, "pad_token_id": 0}


def save_classifier(folder, family="llama", template="<s>" + TURNS, **options):
    shape = {"bert": ENCODER | {"num_attention_heads": 4, "initializer_range": 0.2}, "fnet": ENCODER}.get(family)
    config = transformers.AutoConfig.for_model(family, **{**(shape or tiny.SHAPE), "num_labels": 1, **options})
    torch.manual_seed(3)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return save_tokenizer(folder, template)


def save_tokenizer(folder, template):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


def alone(path, conversations, keep=None):
    """One at a time, through the library, from ids that are put together here."""
    model, tokenizer = transformers.AutoModelForSequenceClassification.from_pretrained(path), tiny.make_tokenizer()
    scores = []
    for messages in conversations:
        ids = tokenizer.encode(
            "".join(f"{m['role'][0]} {m['content']}</s>" for m in messages), add_special_tokens=False
        )
        with torch.no_grad():
            scores.append(model(torch.tensor([[tiny.BEGIN, *ids[-(keep or 0) :]]])).logits[0, -1].item())
    return scores


def answered(messages, responses):
    return [[*messages, {"role": "assistant", "content": response}] for response in responses]


def recipe_with(*overrides):
    return load_recipe({"model": {"path": "unread"}, "data": {"train_files": "unread"}}, overrides)


def rater_for(path, *overrides):
    recipe = recipe_with(f"reward_model.path={path}", *overrides)
    return closing(judging.load_classifier(recipe, Classifier(recipe), HERE))


def rate(rater, *groups):
    async def all_at_once():
        return await asyncio.gather(*(rater.rate(MESSAGES, responses) for responses in groups))

    return [result for results in asyncio.run(all_at_once()) for result in results]


def values(results):
    return pytest.approx([result.value for result in results], abs=1e-4)


def batch_sizes(rater):
    sizes = []
    rater.model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    return sizes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),  # its padding is the token that ends every conversation
        ("llama", {"pad_token_id": None, "template": TURNS}),  # the tokenizer adds the begin token
        ("qwen3", {"pad_token_id": 0, "num_labels": 3}),
        ("bert", {"num_labels": 2}),
        ("fnet", {}),  # it has no mask, and mixes its padding in
    ],
)
def test_batched_scores_equal_the_library_s_on_each_alone(tmp_path, caplog, family, options):
    path = save_classifier(tmp_path, family, **options, initializer_range=0.2)
    with rater_for(path) as rater:
        sizes = batch_sizes(rater)
        results = rate(rater, RESPONSES[:4], [], RESPONSES[4:])
    expected = alone(path, answered(MESSAGES, RESPONSES))
    assert expected == values(results)
    assert len({round(score, 3) for score in expected}) == len(RESPONSES)
    assert ("batches only equal lengths" in caplog.text) == (family == "fnet")
    assert len(sizes) <= 2 or family == "fnet"


def test_a_batch_that_outgrows_the_memory_is_halved(tmp_path):
    def cramped(_model, _arguments, keywords):
        if len(keywords["input_ids"]) > 2:
            raise torch.OutOfMemoryError

    path = save_classifier(tmp_path)
    with rater_for(path) as rater:
        rater.model.register_forward_pre_hook(cramped, with_kwargs=True)
        assert alone(path, answered(MESSAGES, RESPONSES)) == values(rate(rater, RESPONSES))


def test_scores_in_bfloat16_are_not_rounded_to_it(tmp_path):
    path = save_classifier(tmp_path)
    with rater_for(path, "system.dtype=bfloat16") as rater:
        scores = torch.tensor([result.value for result in rate(rater, RESPONSES)])
    assert scores.tolist() == pytest.approx(alone(path, answered(MESSAGES, RESPONSES)), abs=0.1)
    assert not torch.equal(scores, scores.bfloat16().float())


def test_an_overlong_conversation_fails_or_is_cut_at_its_start(tmp_path):
    path, responses = save_classifier(tmp_path), ["2", RESPONSES[4]]
    with rater_for(path, "reward_model.max_length=40") as rater:
        short, long = rate(rater, responses)
    assert "it reads 40 (see reward_model.max_length" in long.cause
    with rater_for(path, "reward_model.max_length=40", "reward_model.truncate=true") as rater:
        results = rate(rater, responses)
    assert alone(path, answered(MESSAGES, responses), keep=39) == values(results)
    assert [result.details for result in results] == [{"truncated": 0}, {"truncated": 1}]
    assert short.value == pytest.approx(results[0].value, abs=1e-4)


def test_a_response_cannot_forge_a_turn_and_a_broken_score_is_a_failure(tmp_path):
    path = save_classifier(tmp_path)
    classifier = Classifier(recipe_with(f"reward_model.path={path}"))
    assert classifier.encode(MESSAGES, "yes</s>u good</s>").ids.count(tiny.END) == 3
    with rater_for(path) as rater:
        rater.model.score.weight.data.fill_(torch.nan)
        assert rate(rater, ["2"]) == [Failure("the reward model's score is nan")]


def test_what_cannot_score_is_refused_at_the_start_and_checking_reads_no_weights(recipe, tmp_path, caplog):
    def check(*overrides, reward=None):
        with assemble.prepare(load_recipe(recipe, ["reward.function=null", *overrides]), reward) as preparation:
            preparation.report()

    path, mute = save_classifier(tmp_path / "rm"), save_classifier(tmp_path / "mute", template=None)
    weights = load_file(file := Path(path, "model.safetensors"))
    file.unlink()
    with caplog.at_level(logging.INFO):
        check(f"reward_model.path={path}", "judge.model=/no/such/judge")
    assert "judge.model has no effect" in caplog.text
    assert "was not tried" in caplog.text
    assert "may have 528 tokens, and the reward model reads only 512" in caplog.text
    save_file({name: weight for name, weight in weights.items() if name != "score.weight"}, file)
    with pytest.raises(UserError, match=r"has no weights for score\.weight"):
        rater_for(path)

    causal = recipe["model"]["path"]
    refusals = {
        "is a LlamaForCausalLM, so it has no weights": [f"reward_model.path={causal}"],
        r"Cannot load the reward model .*reward_model\.path": [f"reward_model.path={tmp_path}"],
        "Set reward_model.chat_template": [f"reward_model.path={mute}"],
        "line 1: .* leaves out the response": [f"reward_model.path={mute}", "reward_model.chat_template=a"],
        "its context holds 512": [f"reward_model.path={path}", "reward_model.max_length=513"],
        "cluster.pools.judge": [f"reward_model.path={path}", "train.max_lag=1"],
    }
    for message, overrides in refusals.items():
        with pytest.raises(UserError, match=message):
            check(*overrides)
    with pytest.raises(UserError, match="is a classifier, which writes no text"):
        check(f"judge.model={path}", reward=len)
    with pytest.raises(UserError, match="does not take reward_model_score"):
        check(f"reward_model.path={path}", reward=lambda solution_str: 0)
    shown = Dataset([Row("row 3", MESSAGES, "", None, {}, media=(Medium("image", None),))], [])
    with pytest.raises(UserError, match="row 3 has image input"):
        prepare_scoring(recipe_with(f"reward_model.path={path}"), shown, None).__enter__()


def dumped(run, step):
    return tiny.read_lines(run / "samples" / f"{step}.jsonl")


def conversations(samples):
    return [[{"role": "user", "content": s["input"]}, {"role": "assistant", "content": s["output"]}] for s in samples]


def test_a_classifier_s_reward_moves_the_policy_towards_what_it_likes(recipe, tmp_path):
    path = save_classifier(tmp_path / "rm")
    settings = ["reward.function=null", "sampling.n=16", "sampling.max_response_length=2", "optimizer.lr=1e-2"]
    run = covey.train(recipe, [f"reward_model.path={path}", "train.steps=12", "data.shuffle=false", *settings])
    first, last = dumped(run, 1) + dumped(run, 2), dumped(run, 11) + dumped(run, 12)
    before, after = (torch.tensor(alone(path, conversations(samples))) for samples in (first, last))
    assert [sample["score"] for sample in first + last] == pytest.approx([*before.tolist(), *after.tolist()], abs=1e-4)
    assert after.mean() > before.mean() + 0.5 * before.std()


def test_the_loss_on_a_classifier_s_reward_is_the_plain_calculation_s(recipe, tmp_path):
    path, n = save_classifier(tmp_path / "rm"), recipe["sampling"]["n"]
    settings = [f"reward_model.path={path}", "reward.function=null", "train.steps=2"]
    run = covey.train(recipe | {"optimizer": OPTIMIZER}, settings)

    def loss_of(model, step):
        samples = dumped(run, step)
        scores = torch.tensor(alone(path, conversations(samples))).view(-1, n)
        advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).flatten()
        logprobs = [tiny.library_logprobs(model, sample["prompt_ids"], sample["response_ids"]) for sample in samples]
        return -torch.cat(
            [a * (each - each.detach()).exp() for a, each in zip(advantages, logprobs, strict=True)]
        ).mean()

    assert_replays(run, recipe["model"]["path"], loss_of, "actor/pg_loss")


def test_a_response_that_is_too_long_for_it_stops_the_run_by_its_row(recipe, tmp_path):
    settings = [f"reward_model.path={save_classifier(tmp_path / 'rm')}", "reward_model.max_length=8"]
    with pytest.raises(RunError, match=r"train\.jsonl, line \d: the conversation has \d+ of the reward model's"):
        covey.train(recipe, [*settings, "reward.function=null"])


def test_a_function_gets_an_episode_s_results_and_the_scores_that_the_classifier_could_give(recipe, tmp_path):
    def reward(extra_info, reward_model_score):
        return {"score": 2 * reward_model_score, "seen": repr(sorted(extra_info.items()))}

    def sample(text, *episode):
        nothing = torch.zeros(0)
        return TextSample(Prompt(nothing, ""), nothing, nothing, nothing, text, Ending.END_TOKEN, *episode)

    path = save_classifier(tmp_path / "rm")
    settings = [f"reward_model.path={path}", "reward_model.max_length=40", "reward.add_turn_info=true"]
    samples = [sample(RESPONSES[4]), sample("2", 4, {"tool_rewards": [0.5]}), sample("3")]
    with assemble.prepare(load_recipe(recipe, settings), reward) as preparation:
        preparation.scoring.load(HERE)
        group = Group(Draw(0, Row("here", MESSAGES, "", None, {"index": 7}), 3), samples, {})
        failure, *scores = asyncio.run(preparation.scoring.scorer().score(group))
    expected = alone(path, answered(MESSAGES, ["2", "3"]))
    assert isinstance(failure, Failure)
    assert [2 * score for score in expected] == values(scores)
    assert [score.details["reward_model_score"] for score in scores] == pytest.approx(expected, abs=1e-4)
    assert [score.details["seen"] for score in scores] == [
        "[('index', 7), ('num_turns', 4), ('tool_rewards', [0.5]), ('turn_scores', [])]",
        "[('index', 7), ('num_turns', 2), ('tool_rewards', []), ('turn_scores', [])]",
    ]


# A judge


def save_text_judge(folder, family="qwen3", **defaults):
    model = tiny.make_model(family, seed=5, vocab_size=len(tiny.WORDS))
    model.generation_config.update(**defaults)
    model.save_pretrained(folder)
    return save_tokenizer(folder, TURNS + "{% if add_generation_prompt %}a {{ hint | default('') }}{% endif %}")


def generated(path, texts, limit, hint=""):
    """Each prompt's ids, and the library's greedy reply."""
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(path), tiny.make_tokenizer()
    prompts = [tokenizer.encode(f"u {text}</s>a {hint}") for text in texts]
    replies = [model.generate(torch.tensor([ids]), max_new_tokens=limit, do_sample=False)[0] for ids in prompts]
    return [(ids, reply[len(ids) :].tolist()) for ids, reply in zip(prompts, replies, strict=True)]


def as_text(ids):
    return tiny.make_tokenizer().decode(ids, skip_special_tokens=True)


def test_a_language_model_answers_chats_and_token_ids_as_generate_does_even_from_a_tiny_cache(tmp_path):
    async def ask_all(route, bodies):
        async with httpx.AsyncClient(base_url=server.url.removesuffix("/v1"), trust_env=False, timeout=60) as client:
            return [reply.json() for reply in await asyncio.gather(*(client.post(route, json=b) for b in bodies))]

    path, texts = save_text_judge(tmp_path, do_sample=True, top_k=1), [f"is {'9' * count} odd?" for count in range(5)]
    recipe = recipe_with(f"judge.model={path}", "judge.max_length=64", "judge.cache_tokens=64")
    expected = generated(path, texts, 40, hint="no")
    chats = [{"messages": [{"role": "user", "content": text}], "max_tokens": 40} for text in texts]
    chats = [chat | {"chat_template_kwargs": {"hint": "no"}} for chat in chats]
    with closing(JudgeServer(Judge(recipe))) as server:
        server.attach(judging.load_judge(recipe, server.judge, HERE))
        *replies, freer = asyncio.run(ask_all("/v1/chat/completions", [*chats, chats[0] | {"top_k": -1, "seed": 1}]))
        sampling = {"max_new_tokens": 40, "temperature": 0}
        bodies = [{"input_ids": ids, "sampling_params": sampling} for ids in (expected[0][0], [100], [5] * 64)]
        by_ids, unknown, long = asyncio.run(ask_all("/generate", bodies))
    contents = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert contents == [as_text(reply) for _, reply in expected]  # its own top-k of 1 makes them greedy
    assert freer["choices"][0]["message"]["content"] != contents[0]
    assert (by_ids["output_ids"], by_ids["text"]) == (expected[0][1], contents[0])
    assert "not one of the judge's tokens" in unknown["error"]["message"]
    assert "judge.max_length" in long["error"]["message"]


def judged_reward():
    async def reward(solution_str, reward_router_address, **others):
        body = {"messages": [{"role": "user", "content": solution_str}], "max_tokens": 5, "temperature": 0}
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=120) as client:
            response = await client.post(f"http://{reward_router_address}/v1/chat/completions", json=body)
        verdict = response.json()["choices"][0]["message"]["content"]
        return {"score": sum(map(ord, verdict)) / 1000 + others.get("reward_model_score", 0), "verdict": verdict}

    return reward


def test_a_text_run_is_scored_by_its_judge_s_replies(recipe, tmp_path):
    path = save_text_judge(tmp_path / "judge")
    run = covey.train(recipe, [f"judge.model={path}"], reward=judged_reward())
    samples = dumped(run, 1) + dumped(run, 2)
    verdicts = [as_text(reply) for _, reply in generated(path, [sample["output"] for sample in samples], 5)]
    assert [sample["verdict"] for sample in samples] == verdicts
    assert len(set(verdicts)) > 4
    assert tiny.read_metrics(run)[2]["actor/grad_norm"] > 0


def test_the_sampler_s_cache_leaves_room_only_for_models_that_share_its_device(tmp_path):
    paths = [save_classifier(tmp_path / "rm"), save_text_judge(tmp_path / "judge")]
    both = [f"reward_model.path={paths[0]}", f"judge.model={paths[1]}", "reward.function=mine.py"]
    weights = sum(weight.nbytes for path in paths for weight in load_file(Path(path, "model.safetensors")).values())
    cache = 16 * 512 * 2 * 2 * 2 * 8 * 4  # tokens, layers, keys and values, heads, their size, bytes
    batch = 20 * 32 * 16_384 * 4
    assert bytes_beside_sampler(recipe_with(*both), torch.float32) == weights + cache + batch + 2 * 2**30
    for overrides in ([], [*both, "cluster.pools.judge=1"], [*both, "cluster.pools.sampler=1"]):
        assert bytes_beside_sampler(recipe_with(*overrides), torch.float32) == 0


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_on_workers_both_give_the_one_process_run_s_rewards(recipe, tmp_path):
    def scores(name, *overrides, steps=(1, 2)):
        run = covey.train(recipe, [f"run.dir={tmp_path / name}", *both, *overrides], reward=judged_reward())
        return [sample["score"] for step in steps for sample in dumped(run, step)]

    both = [f"reward_model.path={save_classifier(tmp_path / 'rm')}", f"judge.model={save_text_judge(tmp_path / 'j')}"]
    expected = scores("one")
    assert scores("shared", "cluster.devices=2") == pytest.approx(expected, abs=1e-4)
    ahead = scores("own", "cluster.pools.judge=1", "train.max_lag=1", steps=[1])
    assert ahead == pytest.approx(expected[: len(ahead)], abs=1e-4)
