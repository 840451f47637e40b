"""The figures and the picture that compare validations."""

import json
import math
import string
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from words import CELL, HEIGHT, WIDTH, render

NUM_SHOWN = 16
ZOOM = 2
GAP = 16


class Attempt(NamedTuple):
    image: Image.Image
    score: float


Validation = dict[str, list[Attempt]]  # by word, in the order of the rows


def read_validations(run: Path) -> list[Validation]:
    """In the order of their steps."""
    validations = []
    for file in sorted((run / "validation").glob("*.jsonl"), key=lambda file: int(file.stem)):
        validation: Validation = {}
        for record in map(json.loads, file.read_text().splitlines()):
            with Image.open(file.with_suffix("") / Path(record["output"]).name) as image:
                validation.setdefault(record["gts"], []).append(Attempt(image.convert("RGB"), record["score"]))
        validations.append(validation)
    return validations


def figures(validation: Validation, before: Validation) -> dict[str, float]:
    scores, gains = _scores(validation), _scores(validation) - _scores(before)
    attempts = [(word, attempt) for word, attempts in validation.items() for attempt in attempts]
    return {
        "score": scores.mean(),
        "gain": gains.mean(),
        "gain_error": stdev(gains) / math.sqrt(len(gains)),
        "words_right": fmean(attempt.score == 1 for _, attempt in attempts),
        "letters_right": fmean(letters_right(attempt.image, word) for word, attempt in attempts),
    }


def letters_right(image: Image.Image, word: str) -> float:
    """The share of cells whose nearest glyph, by pixels, is the wanted one. Fooling the OCR earns nothing here."""
    distances = np.square(_cells(image)[:, None] - _GLYPHS).sum((2, 3))
    return float(np.mean(distances.argmin(1) == [string.ascii_uppercase.index(letter) for letter in word]))


def draw_sheet(validations: dict[str, Validation]) -> Image.Image:
    """A row for each of the first words, and a column of first attempts for each validation."""
    words = list(next(iter(validations.values())))[:NUM_SHOWN]
    columns = {"asked for": [render(word) for word in words]}
    columns |= {title: [validation[word][0].image for word in words] for title, validation in validations.items()}
    width, height = ZOOM * WIDTH, ZOOM * HEIGHT
    sheet = Image.new("L", (len(columns) * (width + GAP) + GAP, (len(words) + 1) * height + GAP), "lightgray")
    for column, (title, images) in enumerate(columns.items()):
        left = GAP + column * (width + GAP)
        ImageDraw.Draw(sheet).text((left + width / 2, height / 2), title, "black", ImageFont.load_default(16), "mm")
        for row, image in enumerate(images, 1):
            sheet.paste(image.resize((width, height), Image.Resampling.NEAREST), (left, row * height))
    return sheet


def _scores(validation: Validation) -> np.ndarray:
    return np.array([fmean(attempt.score for attempt in attempts) for attempts in validation.values()])


def _cells(image: Image.Image) -> np.ndarray:
    return np.stack(np.hsplit(np.asarray(image.convert("L"), float), image.width // CELL))


_GLYPHS = _cells(render(string.ascii_uppercase))
