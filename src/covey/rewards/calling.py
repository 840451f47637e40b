"""How a scoring process calls a user's function that may build on a judge or on a reward model's score."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from covey.paths import location
from covey.rewards.worker import ARGUMENTS, Call, by_keyword, named_parameters

ADDRESS, TOKENIZER, MODEL_SCORE = "reward_router_address", "reward_model_tokenizer", "reward_model_score"


def bind_text(
    judge: Mapping[str, Any], has_reward_model: bool, function: Callable[..., Any], options: Mapping[str, Any]
) -> Call:
    parameters = named_parameters(function)
    if has_reward_model and parameters is not None and MODEL_SCORE not in parameters:
        raise TypeError(
            f"it does not take {MODEL_SCORE}, so reward_model.path would count for nothing; add that argument, or "
            "if the function asks the model for text, set judge.model in place of reward_model.path"
        )
    return with_judge(judge, function, options, [*ARGUMENTS, *[MODEL_SCORE] * has_reward_model])


def with_judge(
    judge: Mapping[str, Any],
    function: Callable[..., Any],
    options: Mapping[str, Any],
    offered: Sequence[str],
    if_named: Sequence[str] = (),
) -> Call:
    """As `by_keyword`. `judge` is the arguments that tell of the judge, if there is one."""
    parameters = inspect.signature(function).parameters
    address = parameters.get(ADDRESS)
    if address and address.default is address.empty and not (judge or address.name in options):
        raise TypeError(f"it takes {address.name}, but there is no judge; set judge.model or judge.url")
    if not judge:
        return by_keyword(function, options, offered, if_named)
    call = by_keyword(function, options, [*offered, *judge], [*if_named, TOKENIZER])
    fixed = {**judge, TOKENIZER: _tokenizer(judge["model_name"]) if TOKENIZER in parameters else None}
    return lambda given: call({**given, **fixed})


def _tokenizer(model: str | None) -> Any:
    if model is None:
        return None
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(location(model), trust_remote_code=False)
