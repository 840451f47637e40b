"""The host's quick ways with a step's thousands of samples, each against the obvious way."""

import datetime
import decimal
import json
import math
import random

import pytest
import torch
import transformers

import tiny
from covey.algorithms.advantages import ESTIMATORS
from covey.recipe import load_recipe
from covey.run.folder import RunFolder
from covey.text.samples import Ending, Prompt, TextSample
from covey.text.tokenizer import Tokenizer
from covey.types import Column, Draw, Group, Row, Score, stack


@pytest.mark.parametrize(
    "dtypes", [[torch.bool], [torch.int32], [torch.float64], [torch.bfloat16], [torch.float32, torch.float64]], ids=str
)
def test_stacking_pads_with_zeros(dtypes):
    shapes = [(2, 3), (0, 0), (1, 5), (0, 2), (3, 1)]
    parts = [(9 * torch.rand(size, 7)).to(dtypes[i % len(dtypes)])[:, :width] for i, (size, width) in enumerate(shapes)]
    found = stack([Group(None, [], {Column.VALUE: part}) for part in parts], Column.VALUE)
    expected = torch.cat([torch.nn.functional.pad(part, (0, 5 - part.shape[1])) for part in parts])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["grpo", "rloo", "opo", "grpo_passk"])
def test_groups_of_mixed_sizes_get_the_advantages_that_each_would_alone(name):
    groups = torch.tensor([7, 2, 7, 4, 2, 9, 7, 0, 0, 9, 9])
    rewards, mask = torch.rand(len(groups), 4, dtype=torch.float64), torch.rand(len(groups), 4) > 0.3

    def advantages(rows):
        others = {"rloo": {}, "opo": {"mask": mask[rows]}}.get(name, {"normalize_by_std": True})
        return ESTIMATORS[name](rewards=rewards[rows], groups=groups[rows], **others)

    together = advantages(slice(None))
    for label in groups.unique():
        torch.testing.assert_close(together[groups == label], advantages(groups == label), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("keep", [False, True])
def test_decoding_gives_the_text_that_transformers_does(recipe, keep):
    settings = load_recipe(recipe, [f"reward.keep_special_tokens={keep}"])
    ours = Tokenizer(settings, transformers.AutoConfig.from_pretrained(settings.model.path))
    theirs, generator = tiny.make_tokenizer(), random.Random(0)
    assert ours._backend
    for length in [0, *range(1, 40), *[1] * 200]:
        ids = generator.choices(range(len(theirs)), k=length)
        shown = [token for token in ids if token not in {*ours.end_tokens, theirs.pad_token_id}]
        assert ours.decode_response(ids) == theirs.decode(shown, skip_special_tokens=not keep)
        assert ours.decode_prompt(ids, verbatim=keep) == theirs.decode(ids, skip_special_tokens=not keep)


@pytest.mark.parametrize("note", ["é\u2028\n\x00", "half \ud800"], ids=["text", "surrogate"])
def test_a_dump_holds_what_json_would_write(tmp_path, note):
    truth = {1: (math.inf, b"x", decimal.Decimal("1.5"), datetime.datetime(2020, 1, 2), 10**30, None, True)}
    mask = torch.tensor([True, False])
    sample = TextSample(Prompt(torch.tensor([3]), "q"), torch.tensor([4, 5]), mask, torch.arange(3), "a", Ending.LENGTH)
    group = Group(Draw(6, Row("", [], "", truth, {}), 1), [sample], {}, [Score(1e-7, {"note": note})])

    RunFolder(tmp_path).dump(tmp_path, 2, [group])

    expected = {"note": note, "input": "q", "output": "a", "prompt_ids": [3], "response_ids": [4, 5]}
    expected |= {"response_mask": [1, 0], "gts": truth, "score": 1e-7, "step": 2, "uid": 6}
    line, rest = (tmp_path / "2.jsonl").read_text("utf-8").split("\n")
    assert (json.dumps(json.loads(line)), rest) == (json.dumps(expected, default=str), "")
