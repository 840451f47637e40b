"""Whether the model would see all that its rows say. A chat template can pass over a part without a word."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from covey.errors import UserError
from covey.text.tokenizer import Tokenizer
from covey.types import Row

logger = logging.getLogger(__name__)

_PROBE = "3141592653"  # which neither quoting nor a change of case alters
_ROLES = ("user", "tool", "system")


class _Form(NamedTuple):
    role: str
    in_parts: bool  # some templates write only plain text


def check_roles(rows: Iterable[Row], tokenizer: Tokenizer) -> None:
    """By a probe in the first row that has each form of message, since a template may rightly edit a real text."""
    first: dict[_Form, Row] = {}
    for row in rows:
        for message in row.messages:
            first.setdefault(_form_of(message), row)
    for form, row in first.items():
        if form.role in _ROLES and not _writes(row, form, tokenizer):
            fix = "Give its content as text and not as a list, or set" if form.in_parts else "Set"
            notice = (
                f"{row.place}: the chat template leaves out the message whose role is {form.role!r}, so the model "
                f"never sees it. {fix} model.chat_template to one that writes it."
            )
            if form.role != "system":  # some models were trained without one
                raise UserError(notice)
            logger.warning(notice)


def ignores_tools(row: Row, tokenizer: Tokenizer) -> bool:
    text = tokenizer.render(row)
    try:
        return tokenizer.render(replace(row, template_options={**row.template_options, "tools": None})) == text
    except UserError:  # it cannot do without them
        return False


def _form_of(message: dict[str, Any]) -> _Form:
    return _Form(message["role"], isinstance(message.get("content"), list))


def _writes(row: Row, form: _Form, tokenizer: Tokenizer) -> bool:
    probe = {"content": [{"type": "text", "text": _PROBE}] if form.in_parts else _PROBE}
    messages = [message | probe if _form_of(message) == form else message for message in row.messages]
    try:
        return _PROBE in tokenizer.render(replace(row, messages=messages))
    except UserError:  # it minds only the probe, since the row itself has been encoded
        return True
