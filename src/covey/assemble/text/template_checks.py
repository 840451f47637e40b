"""Whether the model would see all that its rows say. A chat template can pass over a part without a word."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from covey.errors import UserError
from covey.text.tokenizer import Tokenizer
from covey.types import Row

logger = logging.getLogger(__name__)

_PROBE = "what covey asks"


def check_roles(rows: Iterable[Row], tokenizer: Tokenizer) -> None:
    """By a probe in the first row that has each role, since a template may rightly trim, quote or edit a real text."""
    first: dict[str, Row] = {}
    for row in rows:
        for message in row.messages:
            first.setdefault(message["role"], row)
    for role in ("user", "tool", "system"):
        if role in first and not _writes(first[role], role, tokenizer):
            notice = (
                f"{first[role].place}: the chat template leaves out every message whose role is {role!r}, so the model "
                "never sees it. Set model.chat_template to one that writes it."
            )
            if role != "system":  # some models were trained without one
                raise UserError(notice)
            logger.warning(notice)


def ignores_tools(row: Row, tokenizer: Tokenizer) -> bool:
    bare = replace(row, template_options={**row.template_options, "tools": None})
    return tokenizer.render(row) == tokenizer.render(bare)


def _writes(row: Row, role: str, tokenizer: Tokenizer) -> bool:
    messages = [_probing(message) if message["role"] == role else message for message in row.messages]
    try:
        return _PROBE in tokenizer.render(replace(row, messages=messages))
    except UserError:  # it may mind only the probe. If it fails on the row itself, encoding says so
        return True


def _probing(message: dict[str, Any]) -> dict[str, Any]:
    in_parts = isinstance(message.get("content"), list)
    return message | {"content": [{"type": "text", "text": _PROBE}] if in_parts else _PROBE}
