"""The model's side of generation: filling prefixes, and decoding in bursts.

A decoding step reads its inputs from fixed tensors and leaves the next step's there, so a burst of them runs with no
word from the host, and each can be the replay of a CUDA graph.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey import devices
from covey.kernels.decode_attention import PAGE_SIZE, Paging
from covey.kernels.packed_attention import Packing, Segment
from covey.kernels.sampling import Controls, sample
from covey.kernels.vocabulary import Vocabulary
from covey.text.attention import Filling, attach_caches, hidden_states
from covey.text.engine.requests import Request, Response, controls_of
from covey.text.engine.scheduler import SCRATCH_PAGE, Prefix, Running, least_pages
from covey.text.models import CausalModel


class Drawn(NamedTuple):
    """Each is [responses, steps], on the device, and may still be being computed."""

    tokens: Tensor
    logprobs: Tensor


class _Batch(NamedTuple):
    """A decoding step's inputs, with a row for each sequence."""

    tokens: Tensor
    depths: Tensor
    last_depths: Tensor  # a row stops here, and repeats itself harmlessly until the burst is over
    prefix_lengths: Tensor
    pages: Tensor
    key: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor


# Fills the rows between a batch's size and its graph's: one token, at depth 0, for ever.
_PADDING = Running(Response(Request([], [0], max_tokens=2), 0, tokens=[0]), Prefix([], [], []), [SCRATCH_PAGE])


class Runner:
    def __init__(self, model: CausalModel, vocabulary: Vocabulary, max_sequences: int, longest_sequence: int) -> None:
        self._model, self._vocabulary, self._device = model, vocabulary, model.device
        self._caches = attach_caches(model)
        self._max_pages = least_pages(longest_sequence)
        self._sizes = _graph_sizes(max_sequences)
        self._batch = _Batch(*(rows.to(self._device) for rows in self._describe([_PADDING] * self._sizes[-1])))
        self._logprobs = torch.zeros(self._sizes[-1], device=self._device)
        self._graphs: dict[int, Callable[[], None]] = {}

    @property
    def bytes_per_page(self) -> int:
        return sum(cache.bytes_per_page for cache in self._caches)

    def resize_cache(self, num_pages: int) -> None:
        for cache in self._caches:
            cache.resize(num_pages)

    def record_graphs(self) -> bool:
        """Returns whether this model and device allow it. Call it before the first request."""
        self.resize_cache(SCRATCH_PAGE + 1)
        largest = partial(self._step, self._sizes[-1])
        largest()
        if devices.can_record(largest, self._device):
            recorder = devices.Recorder()
            # Largest first, so that the others fit in the memory that it took.
            self._graphs = {size: recorder.record(partial(self._step, size)) for size in reversed(self._sizes)}
        self.resize_cache(0)
        return bool(self._graphs)

    @torch.no_grad()
    def fill(self, prefixes: Sequence[Prefix]) -> Drawn:
        """Put each prefix in the cache, and draw one token for each of its readers."""
        upload = partial(devices.upload, device=self._device)
        lengths = [len(prefix.tokens) for prefix in prefixes]
        slots = [
            (np.array(p.pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[: len(p.tokens)] for p in prefixes
        ]
        packing = Packing.of([Segment(length) for length in lengths], self._device)
        ids = upload(torch.from_numpy(np.concatenate([prefix.tokens for prefix in prefixes])))
        layout = Filling(packing, upload(torch.from_numpy(np.concatenate(slots))))
        hidden = hidden_states(self._model, ids, packing.depths, layout)

        readers = [response for prefix in prefixes for response in prefix.readers]
        lasts = [end - 1 for prefix, end in zip(prefixes, accumulate(lengths), strict=True) for _ in prefix.readers]
        positions = upload(torch.tensor([len(response) for response in readers]))
        controls = Controls(*map(upload, controls_of(readers)))
        tokens, logprobs = self._draw(hidden[upload(torch.tensor(lasts))], positions, controls)
        return Drawn(tokens[:, None], logprobs[:, None])

    def decode(self, running: Sequence[Running], num_steps: int) -> Drawn:
        count = len(running)
        size = self._sizes[bisect_left(self._sizes, count)] if self._graphs else count
        for fixed, rows in zip(self._batch, self._describe([*running, *[_PADDING] * (size - count)]), strict=True):
            fixed[:size].copy_(rows, non_blocking=True)
        step = self._graphs.get(size) or partial(self._step, size)
        tokens, logprobs = [], []
        for _ in range(num_steps):
            step()
            tokens.append(self._batch.tokens[:count].clone())
            logprobs.append(self._logprobs[:count].clone())
        return Drawn(torch.stack(tokens, dim=1), torch.stack(logprobs, dim=1))

    @torch.no_grad()
    def _step(self, size: int) -> None:
        # Detached, so that the compiler takes each for a tensor of its own and not for a view of one of fixed size.
        batch = _Batch(*(rows[:size].detach() for rows in self._batch))
        paging = Paging(batch.pages, batch.prefix_lengths, batch.depths)
        hidden = hidden_states(self._model, batch.tokens, batch.depths.clone(), paging)
        controls = Controls(batch.key, batch.temperature, batch.top_k, batch.top_p)
        positions = batch.depths + 1
        tokens, logprobs = self._draw(hidden, positions, controls)
        batch.tokens.copy_(tokens)
        self._logprobs[:size].copy_(logprobs)
        torch.minimum(positions, batch.last_depths, out=batch.depths)

    def _draw(self, hidden: Tensor, positions: Tensor, controls: Controls) -> tuple[Tensor, Tensor]:
        return sample(self._model.get_output_embeddings()(hidden), positions, controls, self._vocabulary)

    def _describe(self, running: Sequence[Running]) -> _Batch:
        pages = np.zeros((len(running), self._max_pages), dtype=np.int32)
        numbers = []
        for row, entry in zip(pages, running, strict=True):
            row[: len(entry.pages)] = entry.pages
            response = entry.response
            depth = len(response) - 1
            numbers.append((response.tokens[-1], depth, depth + response.remaining - 1, len(entry.prefix.tokens)))
        tokens, depths, last_depths, prefix_lengths = (
            torch.from_numpy(column.copy()) for column in np.array(numbers).T
        )
        controls = controls_of([entry.response for entry in running])
        return _Batch(tokens, depths, last_depths, prefix_lengths, torch.from_numpy(pages), *controls)


def _graph_sizes(max_sequences: int) -> list[int]:
    """The batch sizes that get a graph. They start at 2, since the compiler would treat 1 as a case of its own."""
    sizes = [2, 4, 8, 16, 32, 48, 64, 96, 128, 192, *range(256, 1024, 128), *range(1024, max_sequences, 256)]
    return [*(size for size in sizes if size < max_sequences), max(2, max_sequences)]
