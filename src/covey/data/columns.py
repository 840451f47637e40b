"""Records with the columns that users give them -> records with verl's."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from covey.data.numbers import number_as_text
from covey.errors import UserError
from covey.recipe.data import DataSettings
from covey.recipe.media import MediaSettings

logger = logging.getLogger(__name__)

# Where the settings name no column, the first of each list that a row has is taken.
PROMPT_NAMES = ("prompt", "question", "problem")
TRUTH_NAMES = ("reward_model.ground_truth", "ground_truth", "answer")
RESPONSE_NAMES = ("response", "completion", "answer")

_FIXED_NAMES = (
    *("data_source", "reward_model", "extra_info", "agent_name", "negative_prompt"),
    *("chosen", "rejected", "tools", "enable_thinking"),
)
_MEDIA_ENDINGS = "s?(_(bytes|file|path|url)s?)?"  # of a column's name, after "image" or its kin


def folded(name: object) -> str:
    """`Ground Truth` is `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


class _Layout(NamedTuple):
    """Where the rows that have one set of columns keep each thing."""

    respelt: dict[str, str]  # for each of verl's names that is there in another form, that form
    answer: str | None
    extra: dict[str, str]  # the same, for `data.extra_keys`
    spare_answers: tuple[str, ...]  # for a row whose `reward_model` turns out to have no truth


class Columns:
    def __init__(
        self, settings: DataSettings, media: MediaSettings | None, conversation_key: str | None = None
    ) -> None:
        """With a `conversation_key`, a row that lacks that column gets one made of its prompt and its answer."""
        self._takes_media, media = media is not None, media or MediaSettings()
        self._media_keys = {"image": media.image_key, "video": media.video_key, "audio": media.audio_key}
        self._settings, self._conversation_key = settings, conversation_key
        self.prompt_key = conversation_key or settings.prompt_key
        self._prompt_names = PROMPT_NAMES if settings.prompt_key == PROMPT_NAMES[0] else (settings.prompt_key,)
        self._names = (*_FIXED_NAMES, *self._media_keys.values())
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._said: set[str] = set()

    @property
    def header_names(self) -> frozenset[str]:
        """A table's header has one of these."""
        return frozenset(map(folded, (self.prompt_key, *self._prompt_names)))

    @property
    def has_answers(self) -> bool:
        """Whether any row so far has had its truth in a column of its own."""
        return not self._conversation_key and any(layout.answer for layout in self._layouts.values())

    def arrange(self, place: str, record: dict[str, Any]) -> dict[str, Any]:
        if not (layout := self._layouts.get(names := tuple(record))):
            layout = self._layouts[names] = self._lay_out(place, names)
        if not any(layout):
            return record
        arranged = record | {name: record[given] for name, given in layout.respelt.items()}
        if layout.extra and isinstance(info := arranged.get("extra_info") or {}, dict):
            arranged["extra_info"] = info | {name: record[given] for name, given in layout.extra.items()}
        if layout.answer and self._conversation_key:
            arranged[self.prompt_key] = _conversation(place, arranged[self.prompt_key], record, layout.answer)
        elif column := layout.answer or self._spare_answer(place, layout, arranged.get("reward_model")):
            truth = _answer(record[column])
            arranged["reward_model"] = {"ground_truth": (truth.strip() or None) if isinstance(truth, str) else truth}
        return arranged

    def _spare_answer(self, place: str, layout: _Layout, reward_model: Any) -> str | None:
        if not (layout.spare_answers and isinstance(reward_model, dict | None)):
            return None
        if reward_model and truth_in(place, reward_model) is not None:
            return None
        column = _find(place, layout.spare_answers, TRUTH_NAMES)
        self._say(logging.INFO, f"Where 'reward_model' has no ground_truth, the answer is the column {column!r}.")
        return column

    def _lay_out(self, place: str, names: tuple[str, ...]) -> _Layout:
        settings = self._settings
        found = {name: given for name in self._names if (given := _find(place, names, [name]))}
        extra = {name: _require(place, names, [name], "Check data.extra_keys.") for name in settings.extra_keys}
        answer = settings.answer_key and self._require_answer(place, names, settings.answer_key)
        if self._conversation_key and not answer:
            prompt, answer = self._find_conversation(place, names)
        else:
            prompt = _require(place, names, self._prompt_names, "Set data.prompt_key to the one that has the prompt.")
            answer = answer or (None if "reward_model" in found else _find(place, names, TRUTH_NAMES))
        unread = [name for name in names if name not in (prompt, answer, *found.values(), *extra.values())]
        if self._takes_media:
            self._point_out_media(place, unread, [kind for kind, key in self._media_keys.items() if key not in found])
        if (answer and not settings.answer_key) or folded(prompt) in PROMPT_NAMES[1:]:
            self._say(
                logging.INFO,
                f"The prompt is the column {prompt!r}" + f", and the answer is {answer!r}" * bool(answer) + ".",
                f" Not read: {', '.join(map(repr, unread)):.300}." * bool(unread),
            )
        found[self.prompt_key] = prompt
        spare = () if answer or self._conversation_key else tuple(n for n in names if folded(n) in TRUTH_NAMES)
        return _Layout({name: given for name, given in found.items() if name != given}, answer, extra, spare)

    def _point_out_media(self, place: str, unread: Sequence[str], lacking: Sequence[str]) -> None:
        """A prompt need not have a mark, so nothing else would show that the model trains without its pictures."""
        for kind in lacking:
            if column := next((name for name in unread if re.fullmatch(kind + _MEDIA_ENDINGS, folded(name))), None):
                self._say(
                    logging.WARNING,
                    f"The column {column!r} is not read.",
                    f" {place} is the first that has it. If it holds what the model should see, set media.{kind}_key "
                    f"to that name, and put an <{kind}> mark in each prompt.",
                )

    def _require_answer(self, place: str, names: tuple[str, ...], key: str) -> str:
        """Whoever copied a recipe has both names wrong, and should hear of both at once."""
        also = "" if _find(place, names, self._prompt_names) else " Set data.prompt_key too: no column has that name."
        return _require(place, names, [key], f"Check data.answer_key.{also}")

    def _find_conversation(self, place: str, names: tuple[str, ...]) -> tuple[str, str | None]:
        """Its one column, or else the prompt's and the response's."""
        if not _find(place, names, [self.prompt_key]):
            prompt, response = _find(place, names, self._prompt_names), _find(place, names, RESPONSE_NAMES)
            if prompt and response:
                return prompt, response
        fix = "Set supervised.messages_key to the conversation's, or data.prompt_key and data.answer_key."
        whole = _require(place, names, [self.prompt_key], fix)
        if self._prompt_names != PROMPT_NAMES:
            self._say(logging.WARNING, f"data.prompt_key has no effect on rows that have {whole!r}.")
        return whole, None

    def _say(self, level: int, message: str, detail: str = "") -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, message + detail)


def truth_in(place: str, reward_model: Mapping[str, Any]) -> Any:
    name = "ground_truth" if "ground_truth" in reward_model else _find(place, tuple(reward_model), ["ground_truth"])
    return reward_model[name] if name else None


def _find(place: str, names: tuple[str, ...], wanted: Iterable[str]) -> str | None:
    """The first of those wanted that is there, as it is spelt there."""
    for name in wanted:
        alike = [name] if name in names else [given for given in names if folded(given) == folded(name)]
        if len(alike) > 1:
            raise UserError(
                f"{place} has both {alike[0]!r} and {alike[1]!r}, and either could be {name!r}. Rename one."
            )
        if alike:
            return alike[0]
    return None


def _require(place: str, names: tuple[str, ...], wanted: Sequence[str], fix: str) -> str:
    if found := _find(place, names, wanted):
        return found
    raise UserError(
        f"{place} has no {wanted[0]!r}. Its columns are {', '.join(map(repr, names)) or 'none':.600}. {fix}"
    )


def _answer(value: Any) -> Any:
    """A number becomes text, as in a CSV file, so that a reward gets the same from every format."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return value
    return number_as_text(value) if value == value else None  # a table's gap is NaN


def _conversation(place: str, prompt: Any, record: Mapping[str, Any], column: str) -> Any:
    answer = _answer(record[column])
    if not isinstance(answer, str | list) or not (answer.strip() if isinstance(answer, str) else answer):
        raise UserError(f"{place}: {column!r} should be the response to learn, but is {answer!r:.80}.")
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        return None
    before = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    after = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
    return before + after if isinstance(before, list) else prompt
