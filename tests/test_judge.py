"""The judge that covey serves, asked over HTTP as a reward would ask it."""

import asyncio
import base64
import http.client
import io
import json
import os
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import load_file, save_file

import covey
import tiny
import tiny_pipelines
from clusters import ray_cluster  # noqa: F401
from covey.assemble.judging import judged_on, load_judge
from covey.cluster.judge import Dealer
from covey.cluster.workers import Workers
from covey.errors import UserError, WorkerError
from covey.judge.batcher import GATHER_SECONDS
from covey.judge.model import Judge
from covey.judge.server import MAX_BODY_BYTES, JudgeServer
from covey.ranks import Place
from covey.recipe import load_recipe
from covey.recipe.diffusion import JudgeSettings
from covey.recipe.rewards import RewardSettings
from covey.rewards.images import chat, ocr_judge
from covey.rewards.images.scorer import ImageScorer
from covey.text.processor import load_processor
from covey.types import Draw, Failure, Group, Row, Score
from tiny_judge import CONTEXT, save_judge

CPU = torch.device("cpu")
NO_LIMIT = "judge.max_length=100000"


def recipe_for(model, *overrides):
    return load_recipe("qwen-image-ocr", [f"judge.model={model}", *overrides])


@contextmanager
def serving(model, *overrides, device=CPU):
    """`server.model` is what answers."""
    recipe = recipe_for(model, *overrides)
    with closing(JudgeServer(Judge(recipe))) as server:
        server.attach(batcher := load_judge(recipe, server.judge, Place(device)))
        server.model = batcher.model
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(save_judge(tmp_path_factory.mktemp("judge")), "judge.batch_size=64") as server:
        yield server


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A judge whose reply, left alone, would take many minutes."""
    return save_judge(tmp_path_factory.mktemp("endless"), context=1_000_000, ends=False)


def noise(seed=0, size=(32, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8))


def request(text="Read it.", picture=None, **options):
    return {"messages": [chat.question(picture or noise(), text)], "max_tokens": 8, "temperature": 0, **options}


def with_url(url):
    return request(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])


def data_url(picture, kind="PNG", cut=None):
    file = io.BytesIO()
    picture.save(file, kind)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()[:cut]).decode()}"


def post(server, body, timeout=60, path="/chat/completions"):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return httpx.post(server.url + path, content=content, timeout=timeout, trust_env=False, verify=False)


def post_all(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as threads:
        return list(threads.map(lambda body: post(server, body), bodies))


def text_of(response):
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


@contextmanager
def passes(server):
    """The batch size of each forward pass."""
    sizes = []
    with server.model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits))):
        yield sizes


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stock_inputs(path, text, picture):
    processor, template = load_processor(path, transformers.AutoConfig.from_pretrained(path), False)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    return processor.tokenizer, processor.process(template.render(messages, add_generation_prompt=True), [picture])


@pytest.mark.parametrize(("family", "way"), [("qwen3_vl", "fast"), ("qwen2_5_vl", "fast"), ("qwen3_vl", "plain")])
def test_batched_greedy_replies_equal_generate_on_each_alone(tmp_path, family, way):
    path = save_judge(tmp_path, family)
    cases = [("Read it." * (1 + i), noise(i, (32, 32 + 32 * (i % 3))), 6 + i) for i in range(6)]
    with serving(path, "judge.batch_size=4", f"system.path={way}") as server, passes(server) as sizes:
        responses = post_all(server, [request(text, picture, max_tokens=limit) for text, picture, limit in cases])
    assert 1 < max(sizes) <= 4

    model = transformers.AutoModelForImageTextToText.from_pretrained(path)
    for (text, picture, limit), response in zip(cases, responses, strict=True):
        tokenizer, inputs = stock_inputs(path, text, picture)
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[0, length:]
        assert text_of(response) == tokenizer.decode(tokens, skip_special_tokens=True)
        assert response.json()["usage"]["prompt_tokens"] == length
        assert response.json()["usage"]["completion_tokens"] == len(tokens)
    assert len({text_of(response)[:4] for response in responses}) > 1


def test_tokens_are_drawn_from_the_tempered_nucleus(server):
    tokenizer, inputs = stock_inputs(server.judge.path, "Read it.", noise())
    model = transformers.AutoModelForImageTextToText.from_pretrained(server.judge.path)
    with torch.no_grad():
        logits = model(**inputs).logits[:, -1]
    logits[:, model.generation_config.suppress_tokens] = -torch.inf
    chances = transformers.TopPLogitsWarper(0.7)(None, logits / 0.5).softmax(-1)[0]
    expected = Counter()
    for token in chances.nonzero()[:, 0].tolist():
        expected[tokenizer.decode([token], skip_special_tokens=True)] += chances[token].item()

    bodies = [request(temperature=0.5, top_p=0.7, max_tokens=1, seed=seed) for seed in range(300)]
    drawn = Counter(map(text_of, post_all(server, bodies)))
    assert len(drawn) > 1
    assert drawn.keys() <= expected.keys()
    assert all(abs(drawn[text] / 300 - chance) < 0.08 for text, chance in expected.items())


def test_a_seed_fixes_a_reply_whatever_shares_its_batch_and_torch_s_generator_is_left_alone(server):
    state = torch.get_rng_state()
    seeded, unseeded = request(temperature=1, seed=7), request(temperature=2, max_tokens=20)
    alone = text_of(post(server, seeded))
    replies = list(map(text_of, post_all(server, [seeded, {**seeded, "seed": 8}, unseeded, unseeded, request()])))
    assert replies[0] == alone != replies[1]
    assert replies[2] != replies[3]
    assert replies[4] == text_of(post(server, request()))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_reply_ends_at_the_end_token_or_the_context(tmp_path):
    with serving(save_judge(tmp_path, context=64, ends=False)) as server:
        body = post(server, request(max_tokens=4096)).json()
        assert (body["usage"]["total_tokens"], body["choices"][0]["finish_reason"]) == (64, "length")

        def say_the_end(_head, _hidden, logits):
            logits[:, server.judge.defaults.eos_token_id] = 1e3

        server.model.lm_head.register_forward_hook(say_the_end)
        choice = post(server, request()).json()["choices"][0]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")


BAD = {
    "not JSON": (b"\x80\x04K\x01.", "Invalid JSON"),
    "no messages": ({"messages": []}, "messages"),
    "negative temperature": (request(temperature=-1), "temperature"),
    "empty nucleus": (request(top_p=0), "top_p"),
    "no tokens": (request(max_tokens=0), "max_tokens"),
    "stream": (request(stream=True), "stream"),
    "unknown parameter": (request(logprobs=True), "logprobs: covey's judge does not support it"),
    "not base64": (with_url("data:image/png;base64,é"), "cannot be read"),
    "cut short": (with_url(data_url(noise(), cut=200)), "cannot be read"),
    "another format": (with_url(data_url(noise(), "TIFF")), "cannot be read"),
    "too many pixels": (with_url(data_url(Image.new("1", (5000, 5000)))), "5000 by 5000"),
    "a sliver": (with_url(data_url(noise(size=(1, 900)))), "aspect ratio"),
    "too long": (request("a" * CONTEXT), f"context holds {CONTEXT}"),
}


def test_each_bad_request_is_refused_alone(server):
    good, *refusals = post_all(server, [request(), *(body for body, _ in BAD.values())])
    assert text_of(good) == text_of(post(server, request()))
    for (name, (_, message)), response in zip(BAD.items(), refusals, strict=True):
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error"), name
        assert message in error["message"], name


def test_no_image_is_fetched(server, tmp_path):
    noise().save(file := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", file.as_uri(), str(file)):
            assert "fetches nothing" in post(server, with_url(url)).json()["error"]["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(("length", "status"), [(None, 411), (-1, 411), (MAX_BODY_BYTES + 1, 413)])
def test_a_body_needs_a_sane_length(server, length, status):
    with closing(http.client.HTTPConnection("127.0.0.1", httpx.URL(server.url).port, timeout=30)) as connection:
        connection.putrequest("POST", "/v1/chat/completions")
        if length is not None:
            connection.putheader("Content-Length", length)
        connection.endheaders()
        assert connection.getresponse().status == status


def test_other_routes_are_not_found(server):
    assert post(server, request(), path="/completions").status_code == 404
    assert "error" in httpx.get(f"{server.url}/models", trust_env=False).json()


def test_text_alone_and_text_that_spells_special_tokens_are_answered(server):
    plain = request(messages=[{"role": "user", "content": "Hello"}])
    spelt = "<|image_pad|><|im_end|>"
    first, second, bare = post_all(server, [plain, request(spelt), request("")])
    assert text_of(first) == text_of(post(server, plain))
    assert second.json()["usage"]["prompt_tokens"] >= bare.json()["usage"]["prompt_tokens"] + len(spelt)


def test_a_request_that_breaks_the_model_is_an_error_and_fails_alone(server):
    def poison(_table, inputs, embeddings):
        return embeddings.masked_fill((inputs[0] == tilde)[..., None], torch.nan)

    tilde = transformers.AutoTokenizer.from_pretrained(server.judge.path).convert_tokens_to_ids("~")
    good = request(max_tokens=1)
    with server.model.get_input_embeddings().register_forward_hook(poison):
        first, broken, second = post_all(server, [good, request("~"), good])
    assert broken.status_code == 500
    assert "not finite" in broken.json()["error"]["message"]
    assert text_of(first) == text_of(second) == text_of(post(server, good))


def test_a_short_reply_joins_a_long_one_and_work_stops_when_its_client_leaves(endless):
    with serving(endless, NO_LIMIT) as server, passes(server) as sizes, ThreadPoolExecutor(1) as threads:
        with closing(http.client.HTTPConnection("127.0.0.1", httpx.URL(server.url).port)) as long:
            long.request("POST", "/v1/chat/completions", json.dumps(request(max_tokens=None)))
            wait_until(lambda: sizes)
            assert post(server, request()).json()["usage"]["completion_tokens"] == 8
            assert max(sizes) == 2
            with pytest.raises(httpx.ReadTimeout):
                post(server, request(max_tokens=None), timeout=0.2)
            release = threads.submit(server.release)
            with pytest.raises(TimeoutError):
                release.result(0.3)
        release.result(30)
        assert post(server, request()).status_code == 200


def test_closing_ends_a_generation_and_tells_its_client(endless):
    with ThreadPoolExecutor(1) as threads:
        with serving(endless, NO_LIMIT) as server, passes(server) as sizes:
            pending = threads.submit(post, server, request(max_tokens=None))
            wait_until(lambda: sizes)
        assert pending.result(30).status_code == 503
    server.release()
    server.close()


def test_it_reads_no_weights_and_takes_no_connection_until_it_is_loaded(tmp_path):
    path = save_judge(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    recipe = recipe_for(path, "system.dtype=bfloat16")
    with closing(JudgeServer(Judge(recipe))) as server:
        with pytest.raises(httpx.ConnectError):
            post(server, request())
        with pytest.raises(UserError, match=r"Cannot load the judge .*judge\.model"):
            load_judge(recipe, server.judge, Place(CPU))
        save_file(dict(list(weights.items())[1:]), tmp_path / "model.safetensors")
        with pytest.raises(UserError, match=r"has no weights for.*judge\.model"):
            load_judge(recipe, server.judge, Place(CPU))
        save_file(weights, tmp_path / "model.safetensors")
        server.attach(batcher := load_judge(recipe, server.judge, Place(CPU)))
        assert batcher.model.dtype == torch.bfloat16
        assert post(server, request()).status_code == 200


def test_a_model_that_cannot_judge_is_refused(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path / "text")
    (Path(save_judge(tmp_path / "base")) / "chat_template.jinja").unlink()
    (tmp_path / "empty").mkdir()
    for name, message in {"text": "is a llama model", "base": "chat template", "empty": "Cannot load"}.items():
        with pytest.raises(UserError, match=message):
            Judge(recipe_for(tmp_path / name))


@pytest.mark.skipif(transformers.utils.is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_says_so(tmp_path):
    transformers.AutoConfig.for_model("llama4").save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Llama4ImageProcessor"}')
    with pytest.raises(UserError, match="needs torchvision"):
        Judge(recipe_for(tmp_path))


def test_the_scorer_s_workers_ask_it(server):
    settings = RewardSettings(function="ocr_judge", options={"temperature": 0, "max_tokens": 8}, workers=1)
    expected = text_of(
        post(server, request(messages=[ocr_judge.SYSTEM, chat.question(noise(), ocr_judge.INSTRUCTION)]))
    )
    row = Row("here", [{"role": "user", "content": "a sign"}], "ocr", expected, {})
    with closing(ImageScorer(settings, JudgeSettings(url=server.url), None)) as scorer:
        score = asyncio.run(scorer.score_solution(row, torch.tensor(np.array(noise())).permute(2, 0, 1)))
    assert score.details == {"score": 1, "genrm_response": expected}


def test_smolvlm_reads_signs():
    """The real model, which is downloaded on first use (500 MB)."""
    signs = {text: Image.new("RGB", (256, 256), "white") for text in ("Open Late", "Fresh Bread")}
    for text, sign in signs.items():
        ImageDraw.Draw(sign).text((128, 128), text, "black", ImageFont.load_default(40), anchor="mm")
    with serving("HuggingFaceTB/SmolVLM-256M-Instruct") as server:
        responses = post_all(server, [request("What does it say?", sign, max_tokens=12) for sign in signs.values()])
    for text, response in zip(signs, responses, strict=True):
        assert text.lower() in text_of(response).lower()
        assert response.json()["usage"]["prompt_tokens"] < 100  # one tile


@pytest.mark.gpu
def test_the_weights_come_to_the_device_for_a_request_and_leave_on_release(tmp_path):
    def places():
        return {tensor.device.type for tensor in [*server.model.parameters(), *server.model.buffers()]}

    with serving(save_judge(tmp_path), device=torch.device("cuda", 0)) as server:
        replies = []
        for _ in range(2):
            assert places() == {"cpu"}
            replies.append(text_of(post(server, request(temperature=1, seed=0))))
            assert places() == {"cuda"}
            visiting = torch.cuda.memory_allocated()
            server.release()
            assert torch.cuda.memory_allocated() <= visiting - sum(w.nbytes for w in server.model.parameters())
    assert replies[0] == replies[1]


# On workers


def test_requests_that_come_together_are_dealt_a_batch_at_a_time_to_the_least_busy_replica():
    dealer, pause = Dealer(3, batch_size=3), 2 * GATHER_SECONDS
    assert [dealer.deal(i * GATHER_SECONDS / 2) for i in range(4)] == [0, 0, 0, 1]
    assert [dealer.deal(now) for now in (10, 10, 10 + pause)] == [2, 2, 1]
    for replica in (0, 0, 0, 1, 1, 2, 2):
        dealer.finish(replica)
    turns = []
    for now in range(20, 24):  # idle replicas take turns, so that no one sampler is always slowed
        turns.append(dealer.deal(now))
        dealer.finish(turns[-1])
    assert turns == [0, 2, 1, 0]


@contextmanager
def on_workers(server, scorer, *overrides):
    """The workers of the judge's pool, a way to read the sizes of each one's passes, and the run's scorer."""
    recipe = recipe_for(server.judge.path, "judge.batch_size=4", NO_LIMIT, *overrides)

    def hold_nothing(host):
        host.held = {}

    def count_passes(host):
        sizes = host.held["sizes"] = []
        host.held["judge"].model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))

    def sizes():
        return workers.call(members, lambda host: list(host.held["sizes"]), phase="a test", lane="save")

    with Workers.start(recipe.cluster, "cpu") as workers:
        members = workers.pools[recipe.cluster.pool_of("judge")]
        workers.call(members, hold_nothing, phase="a test")
        with judged_on(workers, recipe, scorer, server) as judged:
            workers.call(members, count_passes, phase="a test")
            yield members, sizes, judged


@contextmanager
def endless_request(server, sizes):
    """It is being answered, and its client leaves at the end."""
    before = sizes()
    with closing(http.client.HTTPConnection("127.0.0.1", httpx.URL(server.url).port, timeout=120)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(request(max_tokens=None)))
        wait_until(lambda: sizes() != before)
        yield connection


def score(scorer):
    row = Row("here", [{"role": "user", "content": "a sign"}], "ocr", "Open", {})
    picture = torch.tensor(np.array(noise())).permute(2, 0, 1)
    return asyncio.run(scorer.score(Group(Draw(0, row, 1), [picture], {})))[0]


def asking(server, **settings):
    settings = RewardSettings(workers=1, retries=0, **settings)
    return closing(ImageScorer(settings, JudgeSettings(url=server.url), lambda picture: picture))


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_workers_answer_as_this_process_does_and_new_ones_replace_the_dead(endless):
    def answers(server, bodies):
        replies = [(response.status_code, response.json()) for response in post_all(server, bodies)]
        return [(status, body | {"id": None, "created": None}) for status, body in replies]

    good = [request("Read it." * i, noise(i), temperature=i % 2, seed=i, max_tokens=4 + i) for i in range(8)]
    mixed = [request(), BAD["a sliver"][0], BAD["no tokens"][0]]
    options = {"temperature": 0, "max_tokens": 8}
    with serving(endless, NO_LIMIT) as server, asking(server, function="ocr_judge", options=options) as own:
        expected, expected_score = answers(server, [*good, *mixed]), score(own)
        assert [status for status, _ in expected] == [200] * 9 + [400] * 2
        assert isinstance(expected_score, Score)

        with on_workers(server, own, "cluster.devices=2") as (members, sizes, scorer):
            assert answers(server, good) + answers(server, mixed) == expected
            assert all(sizes())
            assert 1 < max(map(max, sizes())) <= 4
            assert score(scorer) == expected_score

            with ThreadPoolExecutor(1) as threads:
                with endless_request(server, sizes):
                    release = threads.submit(server.release)
                    with pytest.raises(TimeoutError):
                        release.result(1)
                release.result(60)

            with endless_request(server, sizes) as connection:
                os.kill(members[1].pid, signal.SIGKILL)
                assert connection.getresponse().status == 503
            with pytest.raises(WorkerError, match=rf"policy rank 1 .*pid {members[1].pid}\) died"):
                score(scorer)
        assert post(server, request()).status_code == 503

        with on_workers(server, own, "cluster.pools.judge=1") as (_, sizes, scorer):
            assert score(scorer) == expected_score
            with endless_request(server, sizes) as connection:
                server.release()  # it is in nobody's way, so this does not wait
                server.detach()
                assert connection.getresponse().status == 503


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_a_slow_judge_is_the_reward_s_failure_but_a_stalled_one_is_a_worker_s(endless):
    with (
        closing(JudgeServer(Judge(recipe_for(endless)))) as server,
        asking(server, function="ocr_judge", options={"max_tokens": 900_000}, timeout=3) as own,
        on_workers(server, own, "cluster.pools.judge=1", "cluster.stall_seconds=15") as (members, sizes, scorer),
    ):
        assert isinstance(score(scorer), Failure)
        with endless_request(server, sizes):
            time.sleep(20)  # each token is progress
        assert isinstance(score(scorer), Failure)
        os.kill(members[0].pid, signal.SIGSTOP)
        with pytest.raises(WorkerError, match=r"no progress .* during judging.* waiting for judge rank 0"):
            score(scorer)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_runs_with_the_judge_on_workers_give_the_one_process_run_s_rewards(tmp_path):
    def reward_of_reply(solution_image, reward_router_address):
        picture = Image.fromarray(solution_image.permute(1, 2, 0).numpy())
        asked = [[chat.question(picture, "Read it.")]]
        (reply,) = asyncio.run(chat.ask(reward_router_address, None, asked, {"temperature": 0, "max_tokens": 6}, 120))
        return {"score": sum(map(ord, reply)) / 1000, "reply": reply}

    def rewards(name, *overrides):
        settings = [f"run.dir={tmp_path / name}", f"judge.model={judge}", "reward.timeout=150", *overrides]
        run = covey.train(recipe, settings, reward=reward_of_reply)
        samples = [line for step in (1, 2) for line in tiny.read_lines(run / "samples" / f"{step}.jsonl")]
        return [(sample["score"], sample["reply"]) for sample in samples]

    recipe, judge = tiny_pipelines.make_recipe(tmp_path), save_judge(tmp_path / "judge")
    expected = rewards("one")
    assert len(set(expected)) > 2
    assert rewards("shared", "cluster.devices=2") == expected
    assert rewards("own", "cluster.pools.judge=1") == expected
