"""The judge, served on loopback from threads of the trainer's process.

Each connection has a thread, which queues its job and waits for it while watching for the client to leave. One more
thread owns the model: it answers batches and moves the weights, in the order asked. So `release` waits for the jobs
that came before it, and every job ends, at its token limit or when its client leaves or the server closes.
"""

import itertools
import json
import selectors
import socket
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch

from covey import devices
from covey.judge.model import Job, Judge
from covey.judge.protocol import Chat, Completion, RequestError, parse
from covey.recipe.diffusion import JudgeSettings
from covey.training.offload import visiting

ROUTE = "/v1/chat/completions"
MAX_BODY_BYTES = 64 * 2**20
SILENCE_SECONDS = 30  # that a client may keep in the middle of a request
WATCH_SECONDS = 0.1
GATHER_SECONDS = 0.1  # of quiet that end a batch. A group's requests come one by one, and belong together


class JudgeServer:
    def __init__(self, settings: JudgeSettings, trust_remote_code: bool) -> None:
        """This reads no weights, and refuses connections until `load`."""
        assert settings.model
        self.judge = Judge(settings.model, trust_remote_code)
        self.nbytes = 0
        self._batch_size = settings.batch_size
        self._device = torch.device("cpu")
        self._waiting: deque[Job] = deque()
        self._last_arrival = 0.0
        self._owner = ThreadPoolExecutor(1, "covey-judge")
        self._visit: ExitStack | None = None
        self._closed = threading.Event()
        self._http = _Http(self)
        self._listener = threading.Thread(
            target=self._http.serve_forever, args=(WATCH_SECONDS,), name="covey-judge-http", daemon=True
        )
        self.url = f"http://127.0.0.1:{self._http.server_address[1]}/v1"

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        """The weights stay on the host until the first request."""
        self.judge.load(dtype)
        model, self._device = self.judge.model, device
        self.nbytes = sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
        self._http.server_activate()
        self._listener.start()

    def release(self) -> None:
        """Take the weights off the device, once the requests that have come are answered."""
        if not self._closed.is_set():
            self._owner.submit(self._leave).result()

    def close(self) -> None:
        self._closed.set()
        if self._listener.is_alive():
            self._http.shutdown()
        self._http.server_close()
        self._owner.shutdown(cancel_futures=True)
        self._leave()

    def complete(self, chat: Chat, client: socket.socket) -> Completion:
        job = Job(chat)
        self._last_arrival = time.monotonic()
        self._waiting.append(job)
        with suppress(RuntimeError):  # the server has closed, as the wait below will find
            self._owner.submit(self._answer_waiting)
        try:
            while not job.over.wait(WATCH_SECONDS):
                if self._closed.is_set() or _has_left(client):
                    break
        finally:
            job.settle(RequestError("The request was abandoned, or the judge is shutting down.", 503))
        if isinstance(job.outcome, Completion):
            return job.outcome
        assert job.outcome
        raise job.outcome

    def _answer_waiting(self) -> None:
        """It is run once for each job, so it often finds that an earlier batch took them all."""
        while 0 < len(self._waiting) < self._batch_size and time.monotonic() < self._last_arrival + GATHER_SECONDS:
            time.sleep(GATHER_SECONDS / 10)
        batch: list[Job] = []
        while self._waiting and len(batch) < self._batch_size:
            if not (job := self._waiting.popleft()).over.is_set():
                batch.append(job)
        self._answer(batch)

    def _answer(self, batch: list[Job]) -> None:
        """A batch that fails is tried in halves, so a bad request fails alone, and one too big for memory shrinks."""
        if not (jobs := [job for job in batch if not job.over.is_set()]):
            return
        try:
            with devices.own_queue(self._device):  # or each token would wait behind the sampler's queued work
                self._arrive()
                self.judge.answer(jobs)
        except RequestError as error:
            problem = RequestError(str(error), error.status)  # without the traceback, which holds device memory
        except Exception as error:  # whatever it is, the client is told
            problem = RequestError(f"The judge failed: {error!r:.300}", 500)
        else:
            problem = RequestError("The judge's own generation settings ended its reply early.", 500)
        if len(jobs) == 1:
            jobs[0].settle(problem)
        else:
            self._answer(jobs[: len(jobs) // 2])
            self._answer(jobs[len(jobs) // 2 :])

    def _arrive(self) -> None:
        if self._visit is None:
            visit = ExitStack()
            visit.enter_context(visiting(self.judge.model, self._device))
            self._visit = visit

    def _leave(self) -> None:
        if self._visit is not None:
            self._visit.close()
            self._visit = None


def _has_left(client: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(client, selectors.EVENT_READ)
        return bool(selector.select(0)) and not client.recv(4096)  # a connection carries one request, now read


class _Http(ThreadingHTTPServer):
    request_queue_size = 1024  # every scoring worker opens its connections at once

    def __init__(self, owner: JudgeServer) -> None:
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.socket.bind(self.server_address)  # `server_bind` would also wait for a name server
        self.server_address = self.socket.getsockname()
        self.owner = owner


class _Handler(BaseHTTPRequestHandler):
    server: _Http
    timeout = SILENCE_SECONDS

    def handle(self) -> None:
        with suppress(OSError):  # the client has left
            super().handle()

    def do_POST(self) -> None:
        try:
            body = self._read_body()
            if self.path != ROUTE:
                raise RequestError(f"This server answers only POST {ROUTE}.", 404)
            owner = self.server.owner
            self._send(200, owner.complete(parse(body), self.connection).body(owner.judge.path))
        except RequestError as error:
            self._send(error.status, error.body())

    def do_GET(self) -> None:
        self._send(404, RequestError(f"This server answers only POST {ROUTE}.", 404).body())

    def log_message(self, *_: Any) -> None:
        """A line for each request would drown the run's own output."""

    def _read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 20):
            raise RequestError("A request needs a Content-Length.", 411)
        if int(length) > MAX_BODY_BYTES:
            raise RequestError(f"A request may have up to {MAX_BODY_BYTES:,} bytes.", 413)
        return self.rfile.read(int(length))

    def _send(self, status: int, body: dict[str, Any]) -> None:
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
