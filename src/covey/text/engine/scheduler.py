"""Who runs next, and in which pages of the cache. Plain Python, with no tensors.

Responses are served in order of arrival. When the pages run out, the youngest gives its own back and goes to the front
of the queue, to have its tokens so far filled in again as a prompt. The oldest is never interrupted while another is
running, and the cache holds any one response, so all of them finish.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from covey.kernels.decode_attention import PAGE_SIZE
from covey.text.engine.requests import Response

SCRATCH_PAGE = 0  # takes the writes of the rows that pad a batch


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def least_pages(longest_sequence: int) -> int:
    """A cache that holds one response: its pages, one more where its prompt's last is part empty, and the scratch."""
    return pages_for(longest_sequence) + 2


@dataclass(eq=False)
class Prefix:
    """Tokens that are filled in once, and then read by every response in `readers`."""

    tokens: list[int]
    pages: list[int]
    readers: list[Response]


@dataclass(eq=False)
class Running:
    response: Response
    prefix: Prefix
    pages: list[int]  # the prefix's, then its own


class Scheduler:
    def __init__(self, num_pages: int, max_sequences: int, max_fill_tokens: int) -> None:
        self.free_pages = list(range(num_pages - 1, SCRATCH_PAGE, -1))
        self.waiting: deque[list[Response]] = deque()  # the responses in an entry have the same tokens
        self.running: list[Running] = []  # oldest first
        self._max_sequences, self._max_fill_tokens = max_sequences, max_fill_tokens

    def add(self, responses: Sequence[Response]) -> None:
        self.waiting.append(list(responses))

    def admit(self) -> list[Prefix]:
        """Start what there is room for. Returns the prefixes to fill."""
        admitted: list[Prefix] = []
        num_tokens = 0
        while self.waiting:
            members = [response for response in self.waiting[0] if not response.ending]
            if not members:
                self.waiting.popleft()
                continue
            length = len(members[0])
            # A page is held back for each running response. Otherwise a newcomer would be filled, then evicted at once.
            spare_pages = len(self.free_pages) - pages_for(length) - len(self.running)
            room = min(spare_pages, self._max_sequences - len(self.running))
            if (self.running and room < len(members)) or (admitted and num_tokens + length > self._max_fill_tokens):
                break
            assert room > 0
            self.waiting[0] = members[room:]  # a group is split only if the whole engine is too small for it
            tokens = members[0].request.prompt_ids + members[0].tokens
            prefix = Prefix(tokens, self._take(pages_for(length)), members[:room])
            self.running += [Running(response, prefix, list(prefix.pages)) for response in prefix.readers]
            admitted.append(prefix)
            num_tokens += length
        return admitted

    def reserve(self, num_steps: int) -> list[Running]:
        """Give each running response the pages for so many more steps. Returns those that still run."""
        for index, entry in enumerate(self.running):
            response = entry.response
            # Its latest token is not in the cache yet, and its last never will be.
            own_tokens = len(response) - 1 + min(num_steps, response.remaining) - len(entry.prefix.tokens)
            needed = len(entry.prefix.pages) + pages_for(own_tokens) - len(entry.pages)
            while needed > len(self.free_pages) and index < len(self.running):
                youngest = self.running.pop()
                self._free(youngest)
                self.waiting.appendleft([youngest.response])
            if needed > 0 and index < len(self.running):
                entry.pages += self._take(needed)
        return self.running

    def retire(self) -> list[Response]:
        """Free the pages of the responses that have ended, and return them."""
        ended = [entry for entry in self.running if entry.response.ending]
        if ended:
            self.running = [entry for entry in self.running if not entry.response.ending]
        for entry in ended:
            self._free(entry)
        return [entry.response for entry in ended]

    def _take(self, count: int) -> list[int]:
        return [self.free_pages.pop() for _ in range(count)]

    def _free(self, entry: Running) -> None:
        prefix = entry.prefix
        prefix.readers.remove(entry.response)
        self.free_pages += entry.pages[len(prefix.pages) if prefix.readers else 0 :]
