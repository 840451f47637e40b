"""Distillation's teachers: whether they suit the policy and the data, and putting them to work."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from covey.assemble.text import passes
from covey.assemble.text.checking import choose_path_for_pool
from covey.assemble.text.spec import Blueprint, Spec
from covey.data.order import media_kinds
from covey.errors import UserError
from covey.ranks import Place
from covey.text import models
from covey.text.models import Config
from covey.text.packed import Packed
from covey.text.padded import Padded
from covey.text.policy import Reference
from covey.text.teachers import Teachers
from covey.text.tokenizer import Tokenizer, vocabulary_in
from covey.training.offload import park, visiting
from covey.training.team import Team
from covey.types import Column, Row

logger = logging.getLogger(__name__)

TEMPERATURE = 1.0  # a teacher's, whatever the policy samples at

_MOST_DIFFERENT_TOKENS = 0.01  # of the vocabulary. A family's models differ in a few added ones
# What decides the inputs that a model wants for a medium, and the tokens that stand for it.
_MEDIA_FIELDS = {
    "": ("image_token_id", "video_token_id", "audio_token_id", "scale_factor"),
    "vision_config": ("patch_size", "temporal_patch_size", "spatial_merge_size", "image_size"),
    "audio_config": ("num_mel_bins",),
}


def check_teachers(spec: Spec, rows: Sequence[Row]) -> None:
    """`rows` are the training rows."""
    settings, taught = spec.recipe.distillation, {name: list[Row]() for name in spec.teachers}
    # Not among the recipe's own checks, since a run that was trained so must still open.
    if taught and settings.as_advantage and settings.estimator != "k1":
        raise UserError(
            f"As an advantage, {settings.estimator} also lowers the tokens that the teacher finds likelier. "
            "Set distillation.estimator=k1, or distillation.as_advantage=false."
        )
    for row in rows if taught else ():
        if (name := settings.teacher_of(row.data_source)) is None:
            raise UserError(
                f"{row.place} has the data_source {row.data_source!r}, which no teacher takes. Add it to the "
                "data_sources of one of distillation.teachers, or give one of them none, so that it takes the rest."
            )
        taught[name].append(row)
    for name, teacher in spec.teachers.items():
        if not taught[name]:
            sources = ", ".join(sorted({row.data_source for row in rows}))
            raise UserError(
                f"distillation.teachers.{name} would teach no row. The training rows' data sources are {sources}. "
                "Correct its data_sources, or remove it."
            )
        _check_vocabulary(teacher, spec.tokenizer)
        _check_media(teacher, spec.policy.config, taught[name])


def load_teachers(spec: Spec, place: Place, dtype: torch.dtype, parks: bool) -> dict[str, Packed | Padded]:
    """On one device."""
    paths = {name: choose_path_for_pool(spec, teacher, place) for name, teacher in spec.teachers.items()}
    runners = {}
    for name, teacher in spec.teachers.items():
        model = models.load_model(teacher.source, teacher.config, dtype).requires_grad_(False)
        runners[name] = passes.scoring(spec, model, paths[name], temperature=TEMPERATURE)
        if parks:
            park(runners[name], place.device)
        else:
            runners[name].to(place.device)
    return runners


def teachers_of(
    spec: Spec, runners: Mapping[str, Packed | Padded], place: Place, team: Team, parks: bool = False
) -> Teachers | None:
    """With `parks`, they are whole on the host, and visit the device."""
    frozen = {}
    for name, runner in runners.items():
        with visiting(runner, place.device) if parks else nullcontext():
            plan = replace(passes.plan_passes(spec, runner, place, team, None, ""), num_recomputed=0)
        model = passes.micro_batched(spec.recipe, runner, place, team, replace(plan, keeps_logits=False))
        frozen[name] = Reference(model, place.device if parks else None, Column.TEACHER_LOGPROB)
    return Teachers(spec.recipe.distillation, frozen) if frozen else None


def _check_vocabulary(teacher: Blueprint, tokenizer: Tokenizer) -> None:
    source, size = teacher.source, tokenizer.size
    theirs = vocabulary_in(source)
    ours = {token: index for token, index in tokenizer.vocabulary().items() if index < size}
    different = sorted(token for token, index in ours.items() if theirs and theirs.get(token) != index)
    if teacher.config.get_text_config().vocab_size < size or len(different) > _MOST_DIFFERENT_TOKENS * size:
        raise UserError(
            f"The teacher {source.path} has another vocabulary than the policy, whose token ids it must score. "
            f"Set {source.path_setting} to a model with the same tokenizer."
        )
    if not theirs:
        logger.warning(f"The teacher {source.path} has no tokenizer files, so it is taken to share the policy's.")
    elif different:
        logger.warning(
            f"{len(different)} of the policy's tokens, such as {different[0]!r}, mean something else to the teacher "
            f"{source.path}. It will misread prompts and responses that have them."
        )


def _check_media(teacher: Blueprint, policy: Config, rows: Sequence[Row]) -> None:
    """It is shown what the policy's processor made."""
    source = teacher.source
    if unseen := media_kinds(rows) - source.media_kinds:
        row = next(row for row in rows if media_kinds([row]) & unseen)
        raise UserError(
            f"{row.place} has {' and '.join(sorted(media_kinds([row]) & unseen))} input, which its teacher, "
            f"{source.path}, cannot read. Set {source.path_setting} to a model of the policy's family."
        )
    for part, names in _MEDIA_FIELDS.items() if media_kinds(rows) else ():
        configs = [getattr(config, part, None) if part else config for config in (policy, teacher.config)]
        for name in names if all(configs) else ():
            ours, theirs = (getattr(config, name, None) for config in configs)
            if ours != theirs and None not in (ours, theirs):
                raise UserError(
                    f"The teacher {source.path} cannot read media as the policy's processor prepares them: its "
                    f"{name} is {theirs}, not {ours}. Set {source.path_setting} to a model of the policy's family."
                )
