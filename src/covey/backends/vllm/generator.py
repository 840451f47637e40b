"""The generator that hands its work to vLLM.

vLLM decodes on its own, and a step only reads what it has drawn. `halt` aborts its requests and puts it to sleep, and
the next step wakes it with the model's weights as they then are. So no token and no cache outlives a change of weights.
An aborted response goes on from the tokens that were read, and draws the same ones as it would have.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from vllm import SamplingParams, TokensPrompt
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError

from covey import devices, pulse
from covey.backends.vllm.staging import staged_adapter, staged_model
from covey.backends.vllm.starting import Started
from covey.backends.vllm.support import adapter_rank
from covey.backends.vllm.watching import Result, while_alive
from covey.errors import RunError
from covey.text.engine.requests import Response
from covey.text.models import CausalModel


class VllmGenerator:
    def __init__(self, model: CausalModel, vllm: Started) -> None:
        """`model` never runs, and only holds the weights."""
        self.model = model
        self._engine, self._folder, self._processes = vllm
        self._waiting: list[Response] = []
        self._running: dict[str, Response] = {}  # by vLLM's name for each
        self._names = map(str, count())
        self._adapter = LoRARequest("policy", 1, str(vllm.folder / "adapter")) if adapter_rank(model) else None
        self._is_awake = True
        self.halt()

    def add(self, responses: Sequence[Response]) -> None:
        self._waiting += responses

    def forget(self, response: Response) -> None:
        """vLLM's prefix cache decides for itself what to keep between turns."""

    async def step(self, version: int, is_awaited: Callable[[], bool]) -> list[Response]:
        return await asyncio.to_thread(self._step, version)

    def halt(self) -> None:
        self._waiting += self._running.values()
        names, self._running = list(self._running), {}
        if self._is_awake:
            self._watched(partial(self._sleep, names))

    def release(self) -> None:
        self.halt()
        self._waiting = []

    def _step(self, version: int) -> list[Response]:
        if outputs := self._watched(self._exchange):
            pulse.beat()
        ended = []
        for output in outputs:
            response, [drawn] = self._running[output.request_id], output.outputs
            tokens = list(drawn.token_ids)
            response.extend(
                tokens, [of[token].logprob for token, of in zip(tokens, drawn.logprobs, strict=True)], version
            )
            if output.finished and not response.ending:
                raise RunError(f"vLLM ended a response early, for the reason {drawn.finish_reason!r}.")
            if output.finished:
                ended.append(self._running.pop(output.request_id))
        return ended

    def _exchange(self) -> list[Any]:
        if not self._is_awake:
            self._wake()
        self._send()
        return self._engine.step() if self._running else []

    def _sleep(self, aborted: list[str]) -> None:
        self._engine.abort_request(aborted)
        # Level 1 keeps the weights on the host, and 2 drops them. Both empty the prefix cache.
        self._engine.sleep(level=1 if self._adapter else 2)
        self._is_awake = False

    def _wake(self) -> None:
        devices.reclaim_memory(self.model.device)
        self._engine.wake_up(tags=["weights"])
        if self._adapter:
            with staged_adapter(self.model, Path(self._adapter.path)):
                self._engine.remove_lora(self._adapter.adapter_id)
                self._engine.add_lora(self._adapter)
        else:
            with staged_model(self.model, self._folder):
                self._engine.collective_rpc("reload_weights")
        self._engine.wake_up(tags=["kv_cache"])
        self._is_awake = True

    def _send(self) -> None:
        """The new responses, and word of the cancelled ones."""
        if cancelled := [name for name, response in self._running.items() if response.ending]:
            self._engine.abort_request(cancelled)
            self._running = {name: self._running[name] for name in self._running.keys() - set(cancelled)}
        waiting, self._waiting = self._waiting, []
        for response in waiting:
            if not response.ending:
                name, prompt = (
                    next(self._names),
                    TokensPrompt(prompt_token_ids=response.request.prompt_ids + response.tokens),
                )
                self._engine.add_request(name, prompt, _parameters(response), lora_request=self._adapter)
                self._running[name] = response

    def _watched(self, work: Callable[[], Result]) -> Result:
        try:
            return while_alive(self._processes, work)
        except (EngineDeadError, ChildProcessError):
            self._is_awake = False
            raise RunError(
                "vLLM's process has died. If it ran out of memory, lower gpu_memory_utilization in "
                "system.engine_options. Or set system.engine=covey."
            ) from None


def _parameters(response: Response) -> SamplingParams:
    request = response.request
    return SamplingParams(
        temperature=0,  # `Drawing` leaves it one choice
        logprobs=0,
        max_tokens=response.remaining,
        stop_token_ids=list(request.end_tokens),
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args={
            "key": response.key,
            "temperature": float(request.temperature),
            "top_k": request.top_k,
            "top_p": float(request.top_p),
        },
    )
