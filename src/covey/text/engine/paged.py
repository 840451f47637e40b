"""The fast generator: continuous batching over a paged cache. A step is schedule, run, record."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from covey import devices
from covey.errors import UserError
from covey.kernels.vocabulary import Vocabulary
from covey.text.engine.requests import Response
from covey.text.engine.runner import Runner
from covey.text.engine.scheduler import Scheduler, least_pages, pages_for
from covey.text.models import CausalModel, layer_bytes_per_token


@dataclass(frozen=True)
class Capacity:
    longest_sequence: int
    max_sequences: int
    cache_tokens: int | None = None  # by default, what the sequences can use or the memory holds
    max_fill_tokens: int = 2048  # in one forward pass
    # Decoding steps between looks at the result. A longer burst stops the device less often, but carries responses
    # that have ended for longer.
    burst: int = 1
    memory_share: float = 0.5  # for the cache, of what is free beside the forward passes


class PagedGenerator:
    def __init__(self, model: CausalModel, vocabulary: Vocabulary, capacity: Capacity) -> None:
        """`model` must use our attention, and be this generator's alone."""
        self.model, self.capacity = model, capacity
        self.runner = Runner(model, vocabulary, capacity.max_sequences, capacity.longest_sequence)
        self.scheduler: Scheduler | None = None  # it exists exactly while the cache does
        # One layer's activations for a fill; and logits twice over, since the graphs keep a table of their own.
        fill_bytes = max(capacity.max_fill_tokens, capacity.longest_sequence) * layer_bytes_per_token(
            model, model.dtype
        )
        self._working_bytes = fill_bytes + 2 * capacity.max_sequences * vocabulary.size * model.dtype.itemsize

    def add(self, responses: Sequence[Response]) -> None:
        capacity = self.capacity
        assert len(responses[0]) + responses[0].remaining <= capacity.longest_sequence
        if self.scheduler is None:
            num_pages = self._choose_num_pages()
            self.runner.resize_cache(num_pages)
            self.scheduler = Scheduler(num_pages, capacity.max_sequences, capacity.max_fill_tokens)
        self.scheduler.add(responses)

    async def step(self, version: int) -> list[Response]:
        scheduler = self.scheduler
        assert scheduler is not None
        if cancelled := scheduler.retire():
            return cancelled
        with devices.current(self.model.device):
            if prefixes := scheduler.admit():
                responses = [response for prefix in prefixes for response in prefix.readers]
                drawn = self.runner.fill(prefixes)
            elif running := scheduler.reserve(self.capacity.burst):
                responses = [entry.response for entry in running]
                drawn = self.runner.decode(running, min(self.capacity.burst, max(r.remaining for r in responses)))
            else:
                return []
        # Waiting in another thread leaves the loop free to decode text and send it for scoring while the device works.
        tokens, logprobs = await asyncio.to_thread(lambda: [part.cpu().tolist() for part in drawn])
        for response, new_tokens, new_logprobs in zip(responses, tokens, logprobs, strict=True):
            response.extend(new_tokens, new_logprobs, version)
        return scheduler.retire()

    def release(self) -> None:
        self.scheduler = None
        self.runner.resize_cache(0)

    def _choose_num_pages(self) -> int:
        capacity, least = self.capacity, least_pages(self.capacity.longest_sequence)
        if capacity.cache_tokens:
            return max(least, pages_for(capacity.cache_tokens))
        free, page_bytes = devices.free_memory(self.model.device), self.runner.bytes_per_page
        if free < least * page_bytes:
            raise UserError(
                f"The free memory cannot cache even one sequence of {capacity.longest_sequence:,} tokens. "
                "Lower sampling.max_response_length, or use a smaller model."
            )
        fitting = int((free - self._working_bytes) * capacity.memory_share) // page_bytes
        return max(least, min(fitting, capacity.max_sequences * least))
