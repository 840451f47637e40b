"""The README and the docs, as their fenced blocks, links and anchors."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).resolve().parents[1]
README = CHECKOUT / "README.md"
PAGES = [README, *sorted(CHECKOUT.glob("docs/**/*.md")), *sorted(CHECKOUT.glob("examples/**/*.md"))]

_FILE_NAME = re.compile(r"`([\w./-]+\.\w+)`:$")


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    file: str | None  # a block is a file if the paragraph before it ends with "`its.name`:"


@dataclass(frozen=True)
class Page:
    blocks: list[Block]
    links: list[str]
    anchors: set[str]
    spans: list[str]  # of code, in the prose


def name_of(path):
    return str(path.relative_to(CHECKOUT))


@cache
def read_page(path):
    tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text())
    page = Page([], [], set(), [])
    for index, token in enumerate(tokens):
        if token.type in ("fence", "code_block"):
            named = index >= 2 and _FILE_NAME.search(tokens[index - 2].content)
            place = f"{name_of(path)}, line {token.map[0] + 1}"
            page.blocks.append(Block(place, token.info.strip(), token.content, named[1] if named else None))
        elif token.type == "heading_open":
            _add_anchor(page.anchors, "".join(child.content for child in tokens[index + 1].children))
        for child in token.children or ():
            if child.type in ("link_open", "image"):
                page.links.append(child.attrs.get("href") or child.attrs["src"])
            elif child.type == "code_inline":
                page.spans.append(child.content)
    return page


def _add_anchor(anchors, heading):
    """As GitHub makes them."""
    anchor = plain = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    count = 0
    while anchor in anchors:
        count += 1
        anchor = f"{plain}-{count}"
    anchors.add(anchor)


def leads_somewhere(folder, link):
    name, _, anchor = link.partition("#")
    target = (folder / name).resolve()
    return target.exists() and (not anchor or anchor in read_page(target).anchors)
