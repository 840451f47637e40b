"""How a scoring process calls an image reward. Pixels reach it as an array, so that it need not import torch."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from covey.paths import location
from covey.rewards.worker import Call, by_keyword

ARGUMENTS = ("data_source", "solution_image", "ground_truth", "extra_info")
TOKENIZER = "reward_model_tokenizer"


def bind_own(judge: Mapping[str, Any], function: Callable[..., Any], options: Mapping[str, Any]) -> Call:
    """`judge` is the arguments that tell of the judge, if there is one."""
    import torch

    parameters = inspect.signature(function).parameters
    address = parameters.get("reward_router_address")
    if address and address.default is address.empty and not (judge or address.name in options):
        raise TypeError(f"it takes {address.name}, but there is no judge; set judge.model or judge.url")
    call = by_keyword(function, options, [*ARGUMENTS, *judge], ["prompt", TOKENIZER] if judge else ["prompt"])
    fixed = dict(judge)
    if judge and TOKENIZER in parameters:
        fixed[TOKENIZER] = _tokenizer(judge["model_name"])
    return lambda given: call({**given, **fixed, "solution_image": torch.from_numpy(given["solution_image"])})


def bind_judged(judge: Mapping[str, Any], function: Callable[..., Any], options: Mapping[str, Any]) -> Call:
    call = by_keyword(function, options, ARGUMENTS, ["prompt", *judge])
    return lambda given: call({**given, **judge})


def bind_local(function: Callable[..., Any], options: Mapping[str, Any]) -> Call:
    """A trial on a blank picture loads the reward's model before any clock runs, and finds a bad option at once."""
    call = by_keyword(function, options, ARGUMENTS, ["prompt"])
    blank = np.zeros((3, 64, 64), np.uint8)
    result = call({"data_source": "", "solution_image": blank, "ground_truth": "a", "extra_info": {}, "prompt": "a"})
    if inspect.iscoroutine(result):
        asyncio.run(result)
    return call


def _tokenizer(model: str | None) -> Any:
    if model is None:
        return None
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(location(model), trust_remote_code=False)
