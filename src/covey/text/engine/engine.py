"""The engine's front: concurrent, cancellable requests.

Each caller of `generate` waits on a future. One task, which lives while there is work, steps the generator and settles
the futures. Everything happens on the caller's event loop, so nothing is locked; `load` and `release` may come from
another thread, but only while no request is in flight.
"""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from covey.text.engine.requests import Request, Response
from covey.text.models import CausalModel
from covey.text.samples import Ending
from covey.training.weights import load_into, trained_parameters
from covey.types import Weights


class Generator(Protocol):
    """The paged generator, or the plain one."""

    model: CausalModel

    def add(self, responses: Sequence[Response]) -> None:
        """Queue one request's responses."""

    async def step(self, version: int) -> list[Response]:
        """Make some progress. Returns the responses that have ended."""

    def release(self) -> None:
        """Forget all work, and free the cache."""


class Engine:
    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self._parameters = trained_parameters(generator.model)
        self._version = 0
        self._pending: dict[Request, tuple[list[Response], asyncio.Future[None]]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> list[Response]:
        assert min(len(request.prompt_ids), len(request.keys), request.max_tokens) > 0
        assert request not in self._pending
        responses = [Response(request, key) for key in request.keys]
        self.generator.add(responses)
        done = asyncio.get_running_loop().create_future()
        self._pending[request] = responses, done
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            await done
        finally:
            self._pending.pop(request, None)
            for response in responses:
                response.ending = response.ending or Ending.ABORTED
        return responses

    def load(self, weights: Weights) -> None:
        """Nothing is cached between requests, so no state from the older weights survives this."""
        load_into(self._parameters, weights.tensors)
        self._version = weights.version

    def release(self) -> None:
        assert not self._pending
        self.generator.release()

    async def _drive(self) -> None:
        try:
            while self._pending:
                # A step with nothing to do does not yield, and cancelled callers must get to leave.
                await asyncio.sleep(0)
                for request in dict.fromkeys(response.request for response in await self.generator.step(self._version)):
                    if request in self._pending and all(response.ending for response in self._pending[request][0]):
                        self._settle(request)
        except Exception as error:
            for request in list(self._pending):
                self._settle(request, error)
            self.generator.release()

    def _settle(self, request: Request, error: Exception | None = None) -> None:
        _, done = self._pending.pop(request)
        if done.cancelled():
            return
        if error:
            done.set_exception(error)
        else:
            done.set_result(None)
