"""The strings to write, and what they should look like."""

import json
import random
import string
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

NUM_LETTERS = 5
CELL = 16  # pixels to a letter, which is also the side of one of Qwen-Image's image tokens
HEIGHT, WIDTH = CELL, NUM_LETTERS * CELL
FONT = ImageFont.load_default(17)  # it comes with Pillow
SPLITS = {"pretrain": 2048, "probe": 64, "train": 1024, "dev": 100, "test": 200}


def split_words() -> dict[str, list[str]]:
    """Random strings of capitals, none in two splits. They are the same whatever the run's seed."""
    rng = random.Random(0)
    taken: set[str] = set()
    splits: dict[str, list[str]] = {name: [] for name in SPLITS}
    for name, words in splits.items():
        while len(words) < SPLITS[name]:
            word = "".join(rng.choices(string.ascii_uppercase, k=NUM_LETTERS))
            if word not in taken:
                taken.add(word)
                words.append(word)
    return splits


def render(word: str) -> Image.Image:
    image = Image.new("RGB", (len(word) * CELL, HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    for position, letter in enumerate(word):
        draw.text(((position + 0.5) * CELL, HEIGHT - 2), letter, "black", FONT, anchor="ms", stroke_width=0.4)
    return image


def write_rows(path: Path, words: list[str], split: str) -> None:
    rows = (
        {"data_source": "words", "prompt": word, "reward_model": {"ground_truth": word}, "extra_info": {"split": split}}
        for word in words
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
