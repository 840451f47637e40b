"""A request to a service of the user's own, such as a sandbox or a retriever."""

import json
import ssl
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

import httpx

from covey import limits

RETRY_SECONDS = (0.5, 2.0)
_BUSY = (429, 502, 503, 504)


class ServiceError(Exception):
    """The service is at fault, not what it was asked about."""


def check_address(url: object, name: str) -> str:
    if not (isinstance(url, str) and url.startswith(("http://", "https://"))):
        raise ValueError(f"{name} should be the http:// or https:// address of your service, but is {url!r}")
    return url


def post_json(url: str, body: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    """It blocks. A service that is busy, or cannot be reached, is tried again."""
    delays = iter(RETRY_SECONDS)
    while True:
        try:
            with httpx.stream("POST", url, json=body, timeout=timeout, verify=_certificates()) as response:
                if response.status_code not in _BUSY:
                    return _read(url, response)
        except httpx.ReadTimeout:
            raise ServiceError(f"{url} did not answer in {timeout:g} s") from None
        except (httpx.InvalidURL, httpx.UnsupportedProtocol):
            raise ServiceError(f"{url!r} is not an http:// or https:// address") from None
        except httpx.TransportError as error:
            problem = f"{url} could not be reached: {error}"
        else:
            problem = f"{url} is busy: status {response.status_code}"
        if (delay := next(delays, None)) is None:
            raise ServiceError(problem)
        time.sleep(delay)


def is_over(response: httpx.Response, so_far: bytearray, limit: int) -> bool:
    """Whether a reply has passed the limit, or says that it will."""
    stated = response.headers.get("Content-Length", "")
    return max(len(so_far), int(stated) if stated.isdecimal() else 0) > limit


def _read(url: str, response: httpx.Response) -> dict[str, Any]:
    content = bytearray()
    for chunk in response.iter_bytes():
        content += chunk
        if is_over(response, content, limits.SERVICE_REPLY_BYTES):
            raise ServiceError(f"{url} answered with over {limits.SERVICE_REPLY_BYTES:,} bytes, which is the limit")
    try:
        answer = json.loads(content) if response.is_success else None
    except (ValueError, RecursionError):
        answer = None
    if not isinstance(answer, dict):
        raise ServiceError(
            f"{url} answered with status {response.status_code} and {content[:200].decode(errors='replace')!r}"
        )
    return answer


@cache
def _certificates() -> ssl.SSLContext:
    """Reading them takes longer than most requests."""
    return httpx.create_ssl_context()
