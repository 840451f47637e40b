"""The layout of a packed stream, for groups of any shape."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from covey.text.packed import _pack
from covey.text.samples import Ending, Prompt, TextSample


@given(
    st.lists(st.tuples(st.integers(1, 5), st.lists(st.integers(1, 5), min_size=1, max_size=4)), min_size=1, max_size=4)
)
def test_each_token_is_predicted_from_its_own_history_and_nothing_runs_twice(shapes):
    fresh, samples = itertools.count(), []

    def tokens(count):
        return torch.tensor(list(itertools.islice(fresh, count)))

    for prompt_length, lengths in shapes:
        prompt = Prompt(tokens(prompt_length), "")
        for length in lengths:
            mask, positions = torch.ones(length, dtype=torch.bool), torch.arange(prompt_length + length)
            samples.append(TextSample(prompt, tokens(length), mask, positions, "", Ending.END_TOKEN))

    pack = _pack(samples)

    ids, wholes, seen = iter(pack.ids.tolist()), [], []  # what each segment sees at its end, and each token
    for length, prompt in pack.segments:
        history = [] if prompt is None else wholes[prompt]
        for token in itertools.islice(ids, length):
            seen.append(history := [*history, token])
        wholes.append(history)
    assert len(set(pack.ids.tolist())) == len(seen) == sum(p + sum(lengths) - len(lengths) for p, lengths in shapes)
    assert pack.positions.tolist() == [len(history) - 1 for history in seen]
    assert [
        [*seen[at], target] for at, target in zip(pack.predictors.tolist(), pack.targets.tolist(), strict=True)
    ] == [
        [*sample.prompt.ids.tolist(), *sample.response_ids[: count + 1].tolist()]
        for sample in samples
        for count in range(len(sample.response_ids))
    ]
