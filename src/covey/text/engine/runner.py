"""The model's side of generation: filling prefixes, and decoding in bursts.

A decoding step reads its inputs from fixed tensors and leaves the next step's there, so a burst of them runs with no
word from the host, and each can be the replay of a CUDA graph. Each response's latest token stays on the device, so the
next burst can be launched before the host has read this one.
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
from covey.text.engine.requests import controls_of
from covey.text.engine.scheduler import SCRATCH_PAGE, Burst, Running, least_pages
from covey.text.fused import FusedDecoder
from covey.text.models import CausalModel

# Waits for a launch's tokens and their log-probabilities, each [responses, steps].
Drawn = Callable[[], tuple[np.ndarray, np.ndarray]]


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


class _Seats:
    """The host's copy of what a batch needs to know about each running response.

    The extra last seat fills the rows between a batch's size and its graph's: one token, at depth 0, for ever.
    """

    def __init__(self, count: int, max_pages: int) -> None:
        self.padding = count
        self.pages = np.full((count + 1, max_pages), SCRATCH_PAGE, dtype=np.int32)
        integers = {name: np.zeros(count + 1, np.int64) for name in ("last_depths", "prefix_lengths", "key", "top_k")}
        self.constants = integers | {name: np.ones(count + 1, np.float32) for name in ("temperature", "top_p")}

    def assign(self, entries: Sequence[Running], controls: Controls) -> None:
        seats = [entry.seat for entry in entries]
        self.constants["last_depths"][seats] = [entry.limit - 2 for entry in entries]
        self.constants["prefix_lengths"][seats] = [len(entry.prefix.tokens) for entry in entries]
        for name, values in controls._asdict().items():
            self.constants[name][seats] = values.numpy()


class Runner:
    def __init__(
        self, model: CausalModel, vocabulary: Vocabulary, max_sequences: int, longest_sequence: int, fused: bool
    ) -> None:
        self._model, self._vocabulary, self._device = model, vocabulary, model.device
        self._hidden_states = FusedDecoder(model) if fused else partial(hidden_states, model)
        self._caches = attach_caches(model)
        self._sizes = _graph_sizes(max_sequences)
        self._seats = _Seats(max_sequences, least_pages(longest_sequence))
        self._latest = torch.zeros(max_sequences + 1, dtype=torch.int64, device=self._device)  # each seat's token
        padding = np.full(self._sizes[-1], self._seats.padding)
        self._batch = self._describe(padding, np.zeros_like(padding), self._seats.pages.shape[1])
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
    def fill(self, entries: Sequence[Running]) -> Drawn:
        """Put the prefixes of these new responses in the cache, and draw a token for each response."""
        prefixes = list(dict.fromkeys(entry.prefix for entry in entries))
        lengths = [len(prefix.tokens) for prefix in prefixes]
        slots = [
            (np.array(p.pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[: len(p.tokens)] for p in prefixes
        ]
        packing = Packing.of([Segment(length) for length in lengths], self._device)
        ids = self._upload(np.concatenate([prefix.tokens for prefix in prefixes]))
        hidden = self._hidden_states(ids, packing.depths, Filling(packing, self._upload(np.concatenate(slots))))

        ends = dict(zip(prefixes, accumulate(lengths), strict=True))
        numbers = [(ends[entry.prefix] - 1, len(entry.prefix.tokens), entry.seat) for entry in entries]
        lasts, positions, seats = (self._upload(np.array(column)) for column in zip(*numbers, strict=True))
        controls = controls_of([entry.response for entry in entries])
        self._seats.assign(entries, controls)
        controls = Controls(*(devices.upload(column, self._device) for column in controls))
        tokens, logprobs = self._draw(hidden[lasts], positions, controls)
        self._latest.index_copy_(0, seats, tokens)
        return _download(tokens[:, None], logprobs[:, None])

    def decode(self, burst: Burst, seats: np.ndarray) -> Drawn:
        count = len(burst.entries)
        size = self._sizes[bisect_left(self._sizes, count)] if self._graphs else count
        for entry in burst.grown:
            self._seats.pages[entry.seat, : len(entry.pages)] = entry.pages
        seats = np.concatenate([seats, np.full(size - count, self._seats.padding)])
        depths = np.array(burst.depths + [0] * (size - count))
        rows = self._describe(seats, depths, least_pages(int(depths.max()) + burst.num_steps))
        for fixed, values in zip(self._batch, rows, strict=True):
            fixed[tuple(map(slice, values.shape))].copy_(values)
        step = self._graphs.get(size) or partial(self._step, size)
        tokens, logprobs = [], []
        for _ in range(burst.num_steps):
            step()
            tokens.append(self._batch.tokens[:count].clone())
            logprobs.append(self._logprobs[:count].clone())
        self._latest.index_copy_(0, self._upload(seats[:count]), tokens[-1])
        return _download(torch.stack(tokens, dim=1), torch.stack(logprobs, dim=1))

    @torch.no_grad()
    def _step(self, size: int) -> None:
        # Detached, so that the compiler takes each for a tensor of its own and not for a view of one of fixed size.
        batch = _Batch(*(rows[:size].detach() for rows in self._batch))
        paging = Paging(batch.pages, batch.prefix_lengths, batch.depths)
        hidden = self._hidden_states(batch.tokens, batch.depths.clone(), paging)
        controls = Controls(batch.key, batch.temperature, batch.top_k, batch.top_p)
        positions = batch.depths + 1
        tokens, logprobs = self._draw(hidden, positions, controls)
        batch.tokens.copy_(tokens)
        self._logprobs[:size].copy_(logprobs)
        torch.minimum(positions, batch.last_depths, out=batch.depths)

    def _draw(self, hidden: Tensor, positions: Tensor, controls: Controls) -> tuple[Tensor, Tensor]:
        return sample(self._model.get_output_embeddings()(hidden), positions, controls, self._vocabulary)

    def _describe(self, seats: np.ndarray, depths: np.ndarray, num_pages: int) -> _Batch:
        return _Batch(
            tokens=self._latest[self._upload(seats)],
            depths=self._upload(depths),
            pages=self._upload(self._seats.pages[seats, :num_pages]),
            **{name: self._upload(values[seats]) for name, values in self._seats.constants.items()},
        )

    def _upload(self, values: np.ndarray) -> Tensor:
        return devices.upload(torch.from_numpy(values), self._device)


def _download(tokens: Tensor, logprobs: Tensor) -> Drawn:
    wait_for_tokens, wait_for_logprobs = devices.download(tokens), devices.download(logprobs)
    return lambda: (wait_for_tokens().numpy(), wait_for_logprobs().numpy())


def _graph_sizes(max_sequences: int) -> list[int]:
    """The batch sizes that get a graph. They start at 2, since the compiler would treat 1 as a case of its own."""
    sizes = [
        2,
        4,
        8,
        16,
        32,
        48,
        64,
        96,
        *range(128, 1024, 64),
        *range(1024, 2048, 128),
        *range(2048, max_sequences, 256),
    ]
    return [*(size for size in sizes if size < max_sequences), max(2, max_sequences)]
