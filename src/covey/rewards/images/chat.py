"""Asking a judge about pictures, over the OpenAI protocol. There are no retries here: the scorer makes those."""

import asyncio
import base64
import io
import ipaddress
import json
import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import httpx
from PIL import Image

from covey import limits
from covey.rewards.address import endpoint, host_and_port
from covey.tools.service import is_over

KEY_VARIABLE = "COVEY_JUDGE_API_KEY"  # not OPENAI_API_KEY, which would go to whatever server a recipe names
DEFAULT_SECONDS = 300.0  # for calls from a user's own code

_tls = cache(httpx.create_ssl_context)  # reading the certificates takes longer than a request


class JudgeError(Exception):
    """The judge gave no usable answer."""


def question(picture: Image.Image, text: str) -> dict[str, Any]:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}],
    }


async def questions(pictures: Sequence[Image.Image], text: str) -> list[dict[str, Any]]:
    """In threads, so that a group's pictures are compressed side by side, and reach the judge together."""
    return await asyncio.gather(*(asyncio.to_thread(question, picture, text) for picture in pictures))


async def ask(
    address: str, model: str | None, chats: Sequence[list[Any]], sampling: Mapping[str, Any], seconds: float
) -> list[str]:
    """The reply to each chat. They are asked at once, and `seconds` is for them all."""
    url, options = endpoint(address), {**({"model": model} if model else {}), **sampling}
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(KEY_VARIABLE, "").strip()) else {}
    client = httpx.AsyncClient(headers=headers, verify=_tls(), timeout=None, trust_env=not _is_local(url.host))
    try:
        # One limit on the whole exchange: httpx's own would start again with each byte that trickles in.
        async with asyncio.timeout(seconds), client, asyncio.TaskGroup() as group:
            tasks = [group.create_task(_reply(client, url, {"messages": chat, **options})) for chat in chats]
    except TimeoutError:
        problem = f"did not answer in {seconds:.3g} s; if it is only slow, raise reward.timeout or lower max_tokens"
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        problem = str(first) if isinstance(first, JudgeError) else f"could not be asked: {first!r:.200}"
    else:
        return [task.result() for task in tasks]
    raise JudgeError(f"the judge at {host_and_port(url)} {problem}")


async def _reply(client: httpx.AsyncClient, url: httpx.URL, body: Mapping[str, Any]) -> str:
    content = bytearray()
    async with client.stream("POST", url, json=body) as response:
        async for chunk in response.aiter_bytes():
            content += chunk
            if is_over(response, content, limits.JUDGE_REPLY_BYTES):
                raise JudgeError(f"answered with over {limits.JUDGE_REPLY_BYTES:,} bytes, which is the limit")
    if response.status_code != httpx.codes.OK:
        raise JudgeError(f"answered with status {response.status_code}: {content[:300].decode(errors='replace')!r}")
    try:
        reply = json.loads(content)["choices"][0]["message"]["content"]
    except (ValueError, LookupError, TypeError, RecursionError):
        reply = None
    if not isinstance(reply, str):
        raise JudgeError(f"sent no chat completion with text in it, but {bytes(content[:200])!r}")
    return reply


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
