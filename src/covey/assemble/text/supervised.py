"""A supervised run's data: every row encoded with its responses, and held to the length limit."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from covey.assemble.text.datasets import read_rows
from covey.assemble.text.template_checks import check_roles, ignores_tools
from covey.data.order import Plan
from covey.data.rows import Dataset
from covey.data.supervised import Answered, as_conversation, as_pair
from covey.errors import UserError
from covey.recipe import Recipe
from covey.run.console import excerpt
from covey.text.conversations import Conversations, Stream
from covey.text.examples import Example
from covey.text.tokenizer import Tokenizer
from covey.types import Row

logger = logging.getLogger(__name__)


class SupervisedPlan(Plan):
    @property
    def longest_stream(self) -> int:
        return max(len(stream) for row in (*self.train_rows, *self.validation_rows) for stream in _streams(row))

    @property
    def longest_sequence(self) -> int:
        """The most that must run at once. A pair is never parted."""
        return self.longest_stream * self.recipe.sampling.n


def read_examples(recipe: Recipe) -> Dataset:
    settings = recipe.supervised
    return read_rows(recipe, settings.messages_key if settings.method == "sft" else None, keep_other_columns=True)


def plan_examples(recipe: Recipe, dataset: Dataset, tokenizer: Tokenizer, context_length: int | None) -> SupervisedPlan:
    train = _within_limit(recipe, _encode(recipe, dataset.train, tokenizer), "training")
    validation = _within_limit(recipe, _encode(recipe, dataset.validation, tokenizer), "validation")
    count = {"n": 2 if recipe.supervised.method == "dpo" else 1}
    sections = {name: getattr(recipe, name).model_copy(update=count) for name in ("sampling", "validation")}
    plan = SupervisedPlan(recipe.model_copy(update=sections), train, validation)
    if context_length and plan.longest_stream > context_length:
        raise UserError(
            f"The longest row has {plan.longest_stream:,} tokens, and the model trains on up to {context_length:,}. "
            "Lower supervised.max_length, and set data.overlong."
        )
    return plan


def report_example(row: Row, tokenizer: Tokenizer) -> None:
    """What `covey check` shows."""
    for stream in _streams(row):
        learnt = tokenizer.decode_prompt(stream.ids[stream.mask].tolist(), verbatim=True)
        logger.info(f"The loss is on {stream.mask.sum():,} of {len(stream):,} tokens: {excerpt(learnt, 1000)}")


def _streams(row: Row) -> Sequence[Stream]:
    assert isinstance(row, Example)
    return row.streams


def _encode(recipe: Recipe, rows: Sequence[Row], tokenizer: Tokenizer) -> list[Example]:
    in_pairs = recipe.supervised.method == "dpo"
    answered = [as_pair(row, recipe.data.prompt_key) if in_pairs else as_conversation(row) for row in rows]
    conversations, prompts = Conversations(tokenizer), tokenizer.encode_prompts([each.row for each in answered])
    examples = [_example(each, ids, conversations) for each, ids in zip(answered, prompts, strict=True)]
    _check_what_is_read(answered, tokenizer)
    if alike := [each.row for each in answered if in_pairs and each.answers[0] == each.answers[1]]:
        logger.warning(
            f"In {len(alike)} of {len(rows)} rows, such as {alike[0].place}, the chosen and the rejected response are "
            "the same, so they teach nothing. Check those columns."
        )
    if endless := [row for row in examples if any(s.ids[-1] not in tokenizer.end_tokens for s in row.streams)]:
        logger.warning(
            f"In {len(endless)} rows, such as {endless[0].place}, the chat template does not close the assistant's "
            "turn with one of the model's end tokens, so it will not learn to stop. Set model.chat_template."
        )
    return examples


def _check_what_is_read(answered: Sequence[Answered], tokenizer: Tokenizer) -> None:
    check_roles(map(_before_last_turn, answered), tokenizer)
    equipped = next((each.row for each in answered if "tools" in each.row.template_options), None)
    if equipped and ignores_tools(equipped, tokenizer):  # its messages may describe them too
        logger.warning(
            f"{equipped.place} has `tools`, which the chat template ignores, so the model is not told of them. "
            "Set model.chat_template to one that writes them."
        )


def _before_last_turn(answered: Answered) -> Row:
    rest = answered.answers[0]
    last = max(index for index, message in enumerate(rest) if message["role"] == "assistant")
    return replace(answered.row, messages=[*answered.row.messages, *rest[:last]])


def _example(answered: Answered, prompt_ids: list[int], conversations: Conversations) -> Example:
    row, answers = replace(answered.row, prompt_ids=torch.tensor(prompt_ids)), answered.answers
    if not prompt_ids:
        raise UserError(f"{row.place}: the chat template made an empty prompt of it. Check model.chat_template.")
    streams = tuple(stream for answer in answers for stream in conversations.streams(row, answer))
    if len(streams) > len(answers) > 1:
        raise UserError(
            f"{row.place}: the chat template rewrites a response's earlier turns, so it has no one probability for "
            "DPO to compare. Move all but the last turn into the prompt."
        )
    return Example(**vars(row), streams=streams, num_turns=2 * sum(m["role"] == "assistant" for m in answers[0]))


def _within_limit(recipe: Recipe, rows: Sequence[Example], split: str) -> list[Example]:
    limit, kept, num_cut = recipe.supervised.max_length, [], 0
    for row in rows:
        if max(map(len, row.streams)) <= limit:
            kept.append(row)
        elif recipe.data.overlong != "drop" and (cut := _cut(recipe, row)):
            kept.append(cut)
            num_cut += 1
    if rows and not kept:
        raise UserError(f"No {split} row has a response within {limit} tokens. Raise supervised.max_length.")
    for verb, count in (("Cut", num_cut), ("Dropped", len(rows) - len(kept))):
        if count:
            logger.warning(f"{verb} {count} of {len(rows)} {split} rows for being over {limit} tokens.")
    return kept


def _cut(recipe: Recipe, row: Example) -> Example | None:
    """None if a response is left with no tokens."""
    limit, how = recipe.supervised.max_length, recipe.data.overlong
    problem = f"{row.place} has {max(map(len, row.streams))} tokens, and supervised.max_length is {limit}."
    if how == "error":
        raise UserError(f"{problem} Raise that, or set data.overlong to drop, left, right or middle.")
    head = {"left": 0, "middle": limit // 2, "right": limit}[how]
    if row.media and head < len(row.prompt_ids) and how != "right":
        raise UserError(f"{problem} A prompt with media cannot be cut. Raise it, or set data.overlong to drop.")
    if recipe.supervised.method == "dpo" and how != "right":  # both must still answer one prompt
        excess = max(map(len, row.streams)) - limit
        if head + excess >= len(row.prompt_ids):
            return None
        cut = [_without(stream, head, excess) for stream in row.streams]
    else:
        cut = [stream.cut(head, limit - head) if len(stream) > limit else stream for stream in row.streams]
    streams = tuple(stream for stream in cut if stream is not None)
    if len(streams) < (2 if recipe.supervised.method == "dpo" else 1):
        return None
    return replace(row, streams=streams)


def _without(stream: Stream, start: int, count: int) -> Stream | None:
    return stream.cut(start, len(stream) - start - count)
