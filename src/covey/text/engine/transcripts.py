"""The tokens that running responses have drawn, in arrays, until a response has something to say about them.

A burst draws for thousands of responses, and few of them end in it. Visiting each would take the host as long as the
burst takes the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from covey.text.engine.scheduler import Running

WIDTH = 256  # tokens that a seat holds before they are handed over


class Places(NamedTuple):
    """Where a launch's rows belong. By the time that they arrive, a seat may have another tenant."""

    seats: np.ndarray
    tenancies: np.ndarray


class Transcripts:
    def __init__(self, num_seats: int, most_steps: int) -> None:
        self._entries: dict[int, Running] = {}
        self._tokens = np.zeros((num_seats, WIDTH + most_steps), np.int64)
        self._logprobs = np.zeros_like(self._tokens, np.float32)
        self._counts, self._due, self._tenancies = np.zeros((3, num_seats), np.int64)
        self._end_tokens: set[int] = set()  # of any request: handing tokens over early does no harm
        self._version = 0

    def open(self, entries: Sequence[Running]) -> None:
        for entry in entries:
            self._entries[entry.seat] = entry
            self._end_tokens |= entry.response.request.end_tokens
            self._empty(entry)

    def close(self, entries: Sequence[Running]) -> None:
        """Whatever is still on its way to these is dropped."""
        for entry in entries:
            self._hand_over(entry.seat)
            self._tenancies[entry.seat] += 1
            del self._entries[entry.seat]

    def places(self, entries: Sequence[Running]) -> Places:
        seats = np.array([entry.seat for entry in entries])
        return Places(seats, self._tenancies[seats])

    def record(self, places: Places, tokens: np.ndarray, logprobs: np.ndarray, version: int) -> None:
        """`tokens` and `logprobs` are [responses, steps]. A response that has ended knows it when this returns."""
        if version != self._version:
            for seat in self._entries:
                self._hand_over(seat)
            self._version = version
        current = self._tenancies[places.seats] == places.tenancies
        seats, tokens, logprobs = places.seats[current], tokens[current], logprobs[current]
        cells = seats[:, None], self._counts[seats, None] + np.arange(tokens.shape[1])
        self._tokens[cells], self._logprobs[cells] = tokens, logprobs
        self._counts[seats] += tokens.shape[1]
        notable = (np.isin(tokens, list(self._end_tokens)) | ~np.isfinite(logprobs)).any(1)
        for seat in seats[notable | (self._counts[seats] >= self._due[seats])].tolist():
            self._hand_over(seat)

    def _hand_over(self, seat: int) -> None:
        if count := self._counts[seat]:
            entry = self._entries[seat]
            tokens, logprobs = self._tokens[seat, :count].tolist(), self._logprobs[seat, :count].tolist()
            entry.response.extend(tokens, logprobs, self._version)
            self._empty(entry)

    def _empty(self, entry: Running) -> None:
        self._counts[entry.seat], self._due[entry.seat] = 0, min(WIDTH, entry.response.remaining)
