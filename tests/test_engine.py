"""Generation, against the library's own `generate` and forward pass."""

import asyncio
import copy
import itertools
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from covey import pulse
from covey.errors import RunError
from covey.kernels.decode_attention import PAGE_SIZE
from covey.recipe.model import LoraSettings
from covey.text import fused
from covey.text.attention import use_our_attention
from covey.text.engine import transcripts
from covey.text.engine.engine import Engine
from covey.text.engine.paged import Capacity, PagedGenerator
from covey.text.engine.plain import Batching, PlainGenerator
from covey.text.engine.requests import Request, Response
from covey.text.engine.scheduler import SCRATCH_PAGE, Scheduler, least_pages
from covey.text.parity import vocabulary_of
from covey.text.samples import Ending
from covey.training import lora
from covey.training.weights import twin
from covey.types import Weights

SIZE = len(tiny.WORDS)
PROMPTS = [torch.randint(8, SIZE, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (1, 16, 23, 40)]
ENDS = frozenset({tiny.END, tiny.OTHER_END})


def paged(model, fused=False, **capacity):
    capacity = Capacity(**{"longest_sequence": 80, "max_sequences": 16, **capacity})
    return Engine(PagedGenerator(use_our_attention(twin(model)), vocabulary_of(model.config, SIZE), capacity, fused))


def ahead(model):
    return paged(model, burst=3, runs_ahead=True)


def plain(model, batching=Batching.PADDED):
    return Engine(PlainGenerator(twin(model), SIZE, 5, batching))


def run(engine, requests):
    async def generate():
        return await asyncio.gather(*map(engine.generate, requests))

    return [response for responses in asyncio.run(generate()) for response in responses]


def requests(max_tokens=40, **options):
    return [Request(p, range(10 * i, 10 * i + 3), max_tokens, ENDS, **options) for i, p in enumerate(PROMPTS)]


def tokens(responses):
    return [response.tokens for response in responses]


def library_greedy(model, prompt, max_tokens):
    output = model.generate(
        torch.tensor([prompt], device=model.device),
        max_new_tokens=max_tokens,
        do_sample=False,
        eos_token_id=list(ENDS),
        suppress_tokens=list(range(SIZE, model.config.vocab_size)),
    )
    return output[0, len(prompt) :].tolist()


def assert_logprobs_are_the_librarys(model, responses, temperature=1.0):
    for response in responses:
        expected = tiny.library_logprobs(model, response.request.prompt_ids, response.tokens, temperature)
        torch.testing.assert_close(torch.tensor(response.logprobs), expected.cpu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("build", [paged, plain])
@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_greedy_output_equals_generate(family, build):
    model = tiny.make_model(family)
    responses = run(build(model), requests(temperature=0))
    assert tokens(responses) == [output for p in PROMPTS for output in [library_greedy(model, p, 40)] * 3]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_triton_kernels_sample_what_torch_kernels_do(family, request):
    model, options = tiny.make_model(family), {"max_tokens": 6, "temperature": 0.8, "top_p": 0.9}
    expected = run(paged(model), requests(**options)[2:])
    model.to(request.getfixturevalue("triton_device"))
    responses = run(paged(model, burst=4), requests(**options)[2:])
    assert tokens(responses) == tokens(expected)
    assert_logprobs_are_the_librarys(model, responses, 0.8)


def with_every_weight_in_play(family, **options):
    """A new model's norms are all 1 and its biases all 0, which would hide a fault in either."""
    model = tiny.make_model(family, **options)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return model


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("family", "options"), [*((family, {}) for family in fused.FAMILIES), ("qwen3", {"rope_parameters": YARN})]
)
def test_the_fused_decoder_samples_what_the_stock_layers_do(family, options):
    model = with_every_weight_in_play(family, **options)
    responses = run(paged(model, fused=True), requests())
    assert tokens(responses) == tokens(run(paged(model), requests()))
    assert_logprobs_are_the_librarys(model, responses)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_the_fused_decoder_does_so_on_triton_too(family, triton_device):
    model = with_every_weight_in_play(family).to(triton_device)
    assert fused.fits(model)
    assert_logprobs_are_the_librarys(model, run(paged(model, fused=True), [Request(PROMPTS[1], [1, 2], 4)]))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {}),
        ("olmo", {}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True}),
    ],
)
def test_the_fused_decoder_leaves_other_layers_to_the_library(family, options, triton_device):
    assert not fused.fits(tiny.make_model(family, **options).to(triton_device))


def test_the_fused_decoder_leaves_transposed_storage_to_the_library(triton_device):
    model = tiny.make_model().to(triton_device)
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T
    assert not fused.fits(model)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_in_bf16_the_fused_decoder_is_as_close_to_fp32_as_the_stock_layers_are(family):
    shape = {"hidden_size": 512, "intermediate_size": 1536, "head_dim": 64, "initializer_range": 0.05}
    rounded = with_every_weight_in_play(family, **shape).to("cuda", torch.bfloat16)
    exact, errors = copy.deepcopy(rounded).float(), []
    for is_fused in (False, True):
        responses = run(paged(rounded, is_fused, burst=8, runs_ahead=True), requests())
        expected = torch.cat([tiny.library_logprobs(exact, r.request.prompt_ids, r.tokens) for r in responses])
        errors.append((torch.tensor([p for r in responses for p in r.logprobs]) - expected.cpu()).abs().mean())
    assert errors[1] < 1.15 * errors[0]


def test_the_fused_decoder_leaves_an_adapter_to_the_library(triton_device):
    model = tiny.make_model()
    lora.add_adapter(model, LoraSettings(rank=2, targets=["down_proj"]), 0)
    assert not fused.fits(model.to(triton_device))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "top_k": 10, "top_p": 0.8}])
def test_sampled_frequencies_match_the_models_distribution(options):
    """Over pairs of tokens, so that both the prompt's pass and a decoding step are tested."""
    model, prompt, draws = tiny.make_model(initializer_range=0.5), PROMPTS[2], 20_000
    responses = run(paged(model, max_sequences=2000), [Request(prompt, range(draws), 2, **options)])

    from transformers import TopKLogitsWarper, TopPLogitsWarper

    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, first] for first in range(SIZE)])).logits[:, -2:, :SIZE]
    logits = logits.flatten(0, 1) / options.get("temperature", 1)
    if options:
        logits = TopPLogitsWarper(options["top_p"])(None, TopKLogitsWarper(options["top_k"])(None, logits))
    first, second = logits.softmax(-1).view(SIZE, 2, SIZE).unbind(1)
    expected = (first[0][:, None] * second).flatten() * draws
    counts = torch.tensor([a * SIZE + b for a, b in tokens(responses)]).bincount(minlength=SIZE**2)

    assert counts[expected == 0].sum() == 0
    common = expected >= 10
    cells = [(counts[common], expected[common]), (counts[~common].sum()[None], expected[~common].sum()[None] + 1e-9)]
    chi_squared, freedom = sum(((seen - due) ** 2 / due).sum() for seen, due in cells), common.sum()
    assert freedom >= 5
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "build",
    [
        lambda model: paged(model, burst=8),
        lambda model: paged(model, max_sequences=2, max_fill_tokens=1),
        lambda model: paged(model, cache_tokens=1),  # room for a single response
        lambda model: paged(model, cache_tokens=200, burst=5),
        lambda model: paged(model, burst=3, runs_ahead=True),
        lambda model: paged(model, burst=5, runs_ahead=True, cache_tokens=200, max_sequences=7),
        lambda model: paged(model, runs_ahead=True, cache_tokens=1),
        *(lambda model, batching=batching: plain(model, batching) for batching in Batching),
    ],
)
def test_samples_do_not_depend_on_batching_cache_size_or_path(build):
    model = tiny.make_model("mistral")
    expected = run(paged(model), requests(temperature=0.7))
    responses = run(build(model), requests(temperature=0.7))
    assert len({len(response.tokens) for response in expected}) > 3
    assert tokens(responses) == tokens(expected)
    assert_logprobs_are_the_librarys(model, responses, 0.7)


def test_the_plain_generator_halves_a_batch_that_outgrows_the_memory():
    model = tiny.make_model("mistral")
    expected, engine, calls = run(paged(model), requests()), plain(model), itertools.count()

    def run_out(_module, inputs):
        if next(calls) > 5 and len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    engine.generator.model.lm_head.register_forward_pre_hook(run_out)
    assert tokens(run(engine, requests())) == tokens(expected)


@pytest.mark.parametrize("build", [paged, ahead])
def test_a_response_longer_than_its_seat_holds_comes_whole(build, monkeypatch):
    model = tiny.make_model()
    expected = tokens(run(plain(model), requests()))
    monkeypatch.setattr(transcripts, "WIDTH", 7)
    responses = run(build(model), requests())
    assert tokens(responses) == expected
    assert_logprobs_are_the_librarys(model, responses)


def test_a_crowd_takes_shorter_bursts_and_draws_the_same(monkeypatch):
    model = tiny.make_model()
    expected = tokens(run(paged(model), requests()))
    monkeypatch.setattr("covey.text.engine.paged.CROWD", 8)
    assert tokens(run(paged(model, burst=6, runs_ahead=True), requests())) == expected


def test_requests_with_different_end_tokens_run_together():
    model = tiny.make_model()
    mixed = [Request(PROMPTS[1], [1, 2, 3], 30, frozenset(ends)) for ends in (range(8, 20), (), range(50, 60))]
    assert tokens(run(ahead(model), mixed)) == tokens(run(plain(model), mixed))


def watch_fills(engine):
    filled, fill = [], engine.generator.seats.fill

    def watched(entries):
        filled.extend(prefix.tokens for prefix in dict.fromkeys(entry.prefix for entry in entries))
        return fill(entries)

    engine.generator.seats.fill = watched
    return filled


def test_a_groups_prompt_is_filled_once():
    engine = paged(tiny.make_model())
    filled = watch_fills(engine)
    assert len(run(engine, requests())) == 12
    assert filled == PROMPTS


def test_a_full_cache_recomputes_responses_and_frees_every_page():
    engine = paged(tiny.make_model("mistral"), cache_tokens=200)
    filled = watch_fills(engine)
    responses = run(engine, requests(temperature=0.7))
    assert any(prefix not in PROMPTS for prefix in filled)
    assert all(response.ending in (Ending.END_TOKEN, Ending.LENGTH) for response in responses)
    assert sorted(engine.generator.scheduler.free_pages) == list(range(1, 13))


@given(
    groups=st.lists(st.tuples(st.integers(1, 50), st.lists(st.integers(1, 60), min_size=1, max_size=5)), max_size=6),
    spare_pages=st.integers(0, 12),
    max_sequences=st.integers(1, 8),
    burst=st.integers(1, 20),
    runs_ahead=st.booleans(),
)
def test_the_scheduler_finishes_everything_and_never_lends_a_page_twice(
    groups, spare_pages, max_sequences, burst, runs_ahead
):
    num_pages = least_pages(110) + spare_pages
    scheduler, everyone = Scheduler(num_pages, max_sequences, max_fill_tokens=64), []
    for prompt_length, lengths in groups:
        request = Request([1] * prompt_length, lengths, 60, frozenset({0}))
        everyone.append([Response(request, key=length) for length in lengths])  # its key says when it will end
        scheduler.add(everyone[-1])

    unread, dropped = [], set()
    while not all(response.ending for response in itertools.chain(*everyone)):
        launched = []
        while entries := scheduler.admit():
            launched += [(entry, len(entry.prefix.tokens), 1) for entry in entries]
        entries, depths, steps, _, interrupted = scheduler.advance(burst)
        dropped.update(interrupted)
        for entry, depth in zip(entries, depths, strict=True):
            launched.append((entry, depth + 1, steps))
            written = min(depth + steps, entry.limit - 1) - len(entry.prefix.tokens)
            assert (len(entry.pages) - len(entry.prefix.pages)) * PAGE_SIZE >= written
        seats = [entry.seat for entry in scheduler.running]
        assert 0 < len(seats) == len(set(seats) & set(range(max_sequences)))
        shared = [page for prefix in {entry.prefix for entry in scheduler.running} for page in prefix.pages]
        own = [page for entry in scheduler.running for page in entry.pages[len(entry.prefix.pages) :]]
        assert sorted([SCRATCH_PAGE, *shared, *own, *scheduler.free_pages]) == list(range(num_pages))
        if runs_ahead:
            launched, unread = unread, launched
        for entry, first, steps in launched:
            response = entry.response
            if not (entry in dropped or response.ending):
                assert first == len(response)
                drawn = [int(len(response.tokens) + step + 1 != response.key) for step in range(steps)]
                response.extend(drawn, [0.0] * steps, version=0)
        scheduler.retire()

    assert [[len(response.tokens) for response in group] for group in everyone] == [lengths for _, lengths in groups]
    assert len(scheduler.free_pages) == num_pages - 1


@pytest.mark.parametrize("build", [paged, ahead, plain])
def test_requests_come_and_go_while_others_run(build):
    model = tiny.make_model()
    staying, leaving, late = (Request(prompt, [1, 2], 40) for prompt in PROMPTS[1:])
    expected, engine = run(paged(model), [staying, late]), build(model)

    async def overlap():
        tasks = [asyncio.create_task(engine.generate(request)) for request in (staying, leaving)]
        for _ in range(5):
            await asyncio.sleep(0)
        tasks[1].cancel()
        return await asyncio.gather(*tasks, engine.generate(late), return_exceptions=True)

    first, cancelled, last = asyncio.run(overlap())
    assert isinstance(cancelled, asyncio.CancelledError)
    assert tokens(first + last) == tokens(expected)
    engine.release()


def test_d5_no_id_beyond_the_tokenizer_is_sampled():
    model = tiny.make_model()
    responses = run(paged(model), [Request(PROMPTS[1], range(25), 40, temperature=2.0)])
    drawn = list(itertools.chain(*tokens(responses)))
    assert len(drawn) == 1000
    assert 90 < max(drawn) < 100
    assert tiny.make_tokenizer().decode(drawn)
    assert_logprobs_are_the_librarys(model, responses, 2.0)


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("build", [paged, ahead, plain])
def test_n4_loaded_weights_are_used_at_once(build, release):
    engine, other = build(tiny.make_model()), tiny.make_model(seed=1)
    (before,) = run(engine, [Request(PROMPTS[2], [0], 12, ENDS, temperature=0)])
    if release:
        engine.release()
    engine.load(Weights(3, other.named_parameters()))
    (after,) = run(engine, [Request(PROMPTS[2], [0], 12, ENDS, temperature=0)])
    assert before.tokens != after.tokens == library_greedy(other, PROMPTS[2], 12)
    assert (set(before.versions), set(after.versions)) == ({0}, {3})


@contextmanager
def in_background(engine):
    """Gives a function that starts a request on an event loop in another thread, as the buffer does."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def cancel_all():
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    try:
        yield lambda request: asyncio.run_coroutine_threadsafe(engine.generate(request), loop)
    finally:
        asyncio.run_coroutine_threadsafe(cancel_all(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def in_mid_flight(engine, requests, passes=12):
    """Starts the requests, and holds the engine in one of its forward passes until this thread waits for it."""
    reached, count = threading.Event(), itertools.count(1)

    def hold(*_):
        if next(count) == passes:
            reached.set()
            while not engine._gate.is_shut():
                time.sleep(0.001)

    with engine.generator.model.lm_head.register_forward_hook(hold), in_background(engine) as start:
        futures = [start(request) for request in requests]
        assert reached.wait(60)
        yield start, futures


def results(futures):
    return [response for future in futures for response in future.result(60)]


def logprobs_across_a_load(old, new, response, keeps_cache):
    """By the library, with the new weights from the response's first token of a new version."""
    prompt, count = response.request.prompt_ids, response.versions.count(0)
    before, after = (tiny.library_logprobs(model, prompt, response.tokens).detach() for model in (old, new))
    if keeps_cache and 0 < count < len(response.tokens):
        ids, cut = torch.tensor([prompt + response.tokens]), len(prompt) + count - 1
        logits = new(ids[:, cut:-1], past_key_values=old(ids[:, :cut]).past_key_values).logits[0, :, :SIZE]
        after[count:] = logits.detach().log_softmax(-1).gather(1, ids[0, cut + 1 :, None])[:, 0]
    return torch.cat([before[:count], after[count:]])


def assert_each_token_is_its_versions(old, new, responses, keeps_cache):
    assert any(len(set(response.versions)) == 2 for response in responses)
    for response in responses:
        assert response.versions == sorted(response.versions)
        expected = logprobs_across_a_load(old, new, response, keeps_cache)
        torch.testing.assert_close(torch.tensor(response.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("build", [paged, ahead, plain])
def test_responses_in_flight_go_on_with_loaded_weights(build, release):
    old, new = tiny.make_model(), tiny.make_model(seed=1)
    engine = build(copy.deepcopy(old))
    with in_mid_flight(engine, requests()) as (_, futures):
        if release:
            engine.pause()
            engine.release()
        engine.load(Weights(1, new.named_parameters()))
        responses = results(futures)
    assert_each_token_is_its_versions(old, new, responses, keeps_cache=not release and build is not plain)


def test_a_pause_holds_no_cache_lets_callers_leave_and_resumes_the_oldest_first():
    model, (*early, late) = tiny.make_model(), [Request(prompt, [1], 40) for prompt in PROMPTS]
    expected, engine = run(paged(model), [*early[1:], late]), ahead(model)
    with in_mid_flight(engine, early) as (start, futures):
        engine.pause()
        engine.release()
        beats, filled = pulse.count(), watch_fills(engine)
        futures.append(start(late))
        futures.pop(0).cancel()
        time.sleep(0.1)
        assert (engine.generator.scheduler, pulse.count()) == (None, beats)
        engine.load(Weights(1, model.named_parameters()))
        responses = results(futures)
        assert pulse.count() > beats
        engine.pause()
        abandoned = start(late)
    assert abandoned.cancelled()
    assert tokens(responses) == tokens(expected)
    assert filled == [r.request.prompt_ids + r.tokens[: r.versions.count(0)] for r in responses]
    engine.load(Weights(2, model.named_parameters()))  # though the loop that waited for it has closed


def test_n4_a_transfer_that_leaves_a_tensor_unmatched_names_it():
    model = tiny.make_model()
    engine, tensors = paged(model), dict(model.named_parameters())
    with pytest.raises(RunError, match=r"no place for the trained tensor model\.extra"):
        engine.load(Weights(1, {**tensors, "model.extra": torch.zeros(1)}.items()))
    del tensors["model.norm.weight"]
    with pytest.raises(RunError, match=r"no new value for model\.norm\.weight"):
        engine.load(Weights(1, tensors.items()))


@pytest.mark.parametrize("build", [paged, plain])
def test_nan_logits_fail_every_request_instead_of_hanging(build):
    model = tiny.make_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        run(build(model), requests())


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_graphs_follow_the_cache_when_it_moves(family):
    model = tiny.make_model(family)
    expected = tokens(run(paged(model), requests()))
    engine = paged(model.cuda(), fused.fits(model), burst=8, runs_ahead=True, cache_tokens=400)
    assert engine.generator.runner.try_graphs() is None
    squatters = []
    for _ in range(3):
        assert tokens(run(engine, requests())) == expected
        sizes = [cache.slots.shape for cache in engine.generator.runner._caches]
        engine.release()
        squatters += [torch.full(size, 7.0, device="cuda") for size in sizes]  # the allocator hands out the same blocks
    assert all((squatter == 7).all() for squatter in squatters)
