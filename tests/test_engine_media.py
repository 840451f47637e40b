"""Generation from prompts with media, against the library's own forward pass, which works out its own positions."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.nn.functional import pad

import tiny_vision
from covey.assemble.text.datasets import read_rows
from covey.assemble.text.replica import build_sampler, tensor_parallel_size
from covey.assemble.text.spec import Spec
from covey.data.order import MediaKinds, Sizes
from covey.recipe import load_recipe
from covey.text import fused, models
from covey.text.attention import use_our_attention
from covey.text.engine.engine import Engine
from covey.text.engine.paged import Capacity, PagedGenerator
from covey.text.engine.plain import Batching, PlainGenerator
from covey.text.engine.requests import Request
from covey.text.media import Media
from covey.text.parity import vocabulary_of
from covey.training.weights import twin
from covey.types import Weights
from gloo import on_ranks
from test_engine import in_mid_flight, results, run, tokens
from test_engine_turns import assert_no_page_is_kept, converse, num_computed, watch_orders

LONGEST = 260
FUSED = ["qwen2_5_vl", "qwen3_vl", "idefics3"]
OMNI = "qwen3_omni_moe"


class Case:
    """A model, and prompts with two images, with one and with none. The omni model's have a video and a sound."""

    def __init__(self, settings, *overrides):
        recipe = load_recipe(settings, overrides)
        rows = read_rows(recipe).train[:3]
        self.spec = spec = Spec.read(recipe, Sizes(2, LONGEST, 16, 0, None, MediaKinds.of(rows, [])))
        self.model = models.load_model(spec.policy.source, spec.policy.config, torch.float32)
        torch.manual_seed(0)
        for weight in self.model.get_decoder().parameters():  # norms of 1 and biases of 0 would hide a fault
            weight.data = weight.data + 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
        self.prompts, self.processed = [], {None: {}}
        for row in rows:
            processed = spec.tokenizer.process(row)
            media = Media.of(self.model, processed) if row.media else None
            self.prompts.append((processed["input_ids"][0].tolist(), media))
            self.processed |= {media: processed} if media else {}

    def engine(self, fused=False, **capacity):
        vocabulary = vocabulary_of(self.model.config, self.spec.tokenizer.size)
        capacity = Capacity(**{"longest_sequence": LONGEST, "max_sequences": 8, **capacity})
        return Engine(PagedGenerator(use_our_attention(twin(self.model)), vocabulary, capacity, fused))

    def requests(self, max_tokens=20, n=2, **options):
        """One for each member of each group."""
        return [
            Request(ids, [len(ids) + member], max_tokens, self.spec.tokenizer.placeholders, media=media, **options)
            for ids, media in self.prompts
            for member in range(n)
        ]

    @torch.no_grad()
    def assert_logprobs_are_the_librarys(self, responses):
        for response in responses:
            prompt, inputs = response.request.prompt_ids, dict(self.processed[response.request.media])
            ids = torch.tensor([prompt + response.tokens[:-1]])
            for name in [name for name in inputs if name.endswith("token_type_ids")]:
                inputs[name] = pad(inputs[name], (0, ids.shape[1] - inputs[name].shape[1]))
            if "omni" in self.model.config.model_type and inputs:  # it would take a sampled opening token for media
                inputs["inputs_embeds"] = self.model.get_input_embeddings()(ids)
                ids[0, inputs["input_ids"].shape[1] :] = 0
            inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            self.model.base_model.rope_deltas = self.model.rope_deltas = None  # it remembers the last prompt's
            logits = self.model(**{name: values.to(self.model.device) for name, values in inputs.items()}).logits
            logprobs = logits[0, len(prompt) - 1 :, : self.spec.tokenizer.size].log_softmax(-1).cpu()
            expected = logprobs.gather(1, torch.tensor(response.tokens)[:, None])[:, 0]
            torch.testing.assert_close(torch.tensor(response.logprobs), expected, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def settings_of(tmp_path_factory):
    @cache
    def settings_of(family):
        folder = tmp_path_factory.mktemp(family)
        settings = tiny_vision.make_recipe(folder, family)
        if family == OMNI:
            settings["data"]["train_files"] = tiny_vision.write_rows(
                folder / "train.jsonl",
                ["<video>what moves?", "<audio>like <image>?", "what is 2?"],
                images=[[], [tiny_vision.picture(64, 32)], []],
                videos=[[tiny_vision.video(32, 32, 4, fps=3.0)], [], []],
                audios=[[], [tiny_vision.sound(0.5)], []],
            )
        return settings

    return settings_of


@pytest.mark.parametrize("family", [*FUSED, "qwen3_vl_moe", OMNI])
def test_turns_after_media_have_the_librarys_logprobs_and_a_group_encodes_them_once(settings_of, family):
    case = Case(settings_of(family))
    engine = case.engine(burst=3, runs_ahead=True)
    orders = watch_orders(engine)
    turns = converse(engine, case.requests(6, holds=True), [[40, 41, 42]])
    case.assert_logprobs_are_the_librarys(turns)

    shown = [media for _, media in case.prompts if media]
    assert [media for order in orders for media in getattr(order, "media", ())] == shown
    assert num_computed(orders) == sum(len(ids) for ids, _ in case.prompts) + 6 * (3 + 2)
    assert all(media.shift for media in shown) or family == "idefics3"
    assert any(media.shift % 1 for media in shown) == (family == OMNI)
    assert_no_page_is_kept(engine)


@pytest.mark.parametrize("batching", [Batching.PADDED, Batching.UNCACHED])
def test_on_the_plain_path_a_token_that_opens_media_is_text_in_a_later_turn(settings_of, batching):
    case = Case(settings_of(OMNI))
    config, size = case.model.config, case.spec.tokenizer.size
    engine = Engine(PlainGenerator(twin(case.model), size, 8, batching))
    openers = [config.audio_start_token_id, config.vision_start_token_id]
    case.assert_logprobs_are_the_librarys(converse(engine, case.requests(3, n=1), [openers]))


def test_media_are_encoded_again_after_an_interruption_or_a_release(settings_of):
    case = Case(settings_of("qwen3_vl"))
    asked = case.requests(70)
    expected = run(case.engine(), asked)
    case.assert_logprobs_are_the_librarys(expected)

    tight = case.engine(cache_tokens=1, burst=4, runs_ahead=True)
    orders = watch_orders(tight)
    assert tokens(run(tight, asked)) == tokens(expected)
    assert sum(len(order.media) for order in orders) > 2

    engine = case.engine()
    with in_mid_flight(engine, asked) as (_, futures):
        engine.release()
        assert tokens(results(futures)) == tokens(expected)


def test_the_same_tokens_with_other_media_share_nothing(settings_of):
    case = Case(settings_of("qwen2_5_vl"))
    ids, media = case.prompts[1]
    other = replace(media, inputs={**media.inputs, "pixel_values": -media.inputs["pixel_values"]})
    case.processed[other] = {**case.processed[media], **other.inputs}
    engine = case.engine()
    first, second = run(engine, [Request(ids, [0], 3, media=each, holds=True) for each in (media, other)])
    later = run(engine, [Request([*ids, *first.tokens], [0], 3, media=other, after=first)])
    case.assert_logprobs_are_the_librarys([first, second, *later])


@pytest.mark.parametrize("family", FUSED)
def test_the_fused_decoder_goes_on_from_a_fill_with_media(settings_of, family, triton_device):
    case = Case(settings_of(family))
    case.model.to(triton_device)
    assert fused.fits(case.model)
    engine, stock_calls = case.engine(fused=True), []
    engine.generator.model.get_decoder().register_forward_hook(lambda *_: stock_calls.append(1))
    case.assert_logprobs_are_the_librarys(converse(engine, case.requests(2, n=1, holds=True)[1:2], [[40]]))
    assert len(stock_calls) == 1


def test_the_fused_decoder_leaves_experts_to_the_library(settings_of, triton_device):
    assert not fused.fits(Case(settings_of("qwen3_vl_moe")).model.to(triton_device))


def converse_in_a_pair(place, all_settings):
    sizes = []
    for settings in all_settings:
        case = Case(settings, "cluster.devices=2", "cluster.tensor_parallel=2")
        sizes.append(tensor_parallel_size(case.spec, None))
        sampler = build_sampler(case.spec, place, torch.float32, None)
        trained = ((name, weight) for name, weight in case.model.named_parameters() if weight.requires_grad)
        sampler.load(Weights(1, trained))
        if place.ranks.index == 0:
            case.assert_logprobs_are_the_librarys(converse(sampler.engine, case.requests(4, holds=True), [[40, 41]]))
        sampler.pause()
    return sizes


@pytest.mark.slow
def test_two_ranks_share_a_decoder_and_each_has_the_whole_tower(settings_of):
    """Transformers has no plan for cutting Qwen3-VL, so each rank has all of it."""
    assert on_ranks(2, converse_in_a_pair, [settings_of(family) for family in FUSED]) == [[2, 1, 2]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", FUSED)
@pytest.mark.parametrize("is_fused", [False, True])
def test_graphs_decode_at_shifted_positions(settings_of, family, is_fused, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # a tower starts with a convolution
    case = Case(settings_of(family))
    case.model.cuda()
    engine = case.engine(is_fused, burst=8, runs_ahead=True)
    assert engine.generator.runner.try_graphs() is None
    case.assert_logprobs_are_the_librarys(converse(engine, case.requests(12, holds=True)))
