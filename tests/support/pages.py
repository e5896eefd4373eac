"""The manual's Markdown pages: their fenced blocks, links and commands, and how a block is run."""

import math
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch

from printed import signature

ROOT = Path(__file__).resolve().parents[2]
PAGES = [path for pattern in ("README.md", "CARD.md", "docs/**/*.md") for path in sorted(ROOT.glob(pattern))]

_FENCE = re.compile(r"^ *(?P<fence>`{3,}|~{3,}) *(?P<info>[^`\n]*)\n(?P<code>.*?)^ *(?P=fence) *$", re.M | re.S)
_SPAN = re.compile(r"`([^`]+)`")
_SIGNATURE = re.compile(r"(?:[^=]+= )?(?P<name>[\w.]+)\((?P<parameters>.*)\)", re.S)


class Block(NamedTuple):
    page: Path
    line: int  # of the opening fence
    language: str
    words: list[str]  # what follows the language on that line
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def imports(self, package):
        return re.search(rf"^ *(import|from) {package}\b", self.code, re.M) is not None


def blocks(page):
    # kernel-builder fills these in on the Hub's page.
    text = page.read_text(encoding="utf-8").replace("{{ repo_id }}", "org/mamba3").replace("{{version}}", "1")
    for match in _FENCE.finditer(text):
        language, *words = match["info"].split() or [""]
        yield Block(page, text.count("\n", 0, match.start()) + 1, language, words, textwrap.dedent(match["code"]))


def python_blocks(page):
    """Under any name for the language, so that none is passed over."""
    return [block for block in blocks(page) if block.language.lower().startswith("py")]


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The targets of the links and images that have no scheme."""
    text = _SPAN.sub("code", prose(page))
    targets = re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"^\[[^]]+\]: +(\S+)", text, re.M)
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def anchors(page):
    """As GitHub makes them from the headings."""
    titles = [re.sub(r"\]\([^)]*\)", "", title) for title in re.findall(r"^#+ +(.+?) *$", prose(page), re.M)]
    slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{slug}-{n}" if (n := slugs[:i].count(slug)) else slug for i, slug in enumerate(slugs)}


def commands(page):
    """The words of each command in a shell block, and of each code span, which may be one."""
    scripts = [block.code.replace("\\\n", " ") for block in blocks(page) if block.language in ("sh", "bash", "shell")]
    lines = [re.sub(r"(^|\s)#.*", "", line) for script in scripts for line in script.splitlines()]
    return [part.split() for line in lines + _SPAN.findall(prose(page)) for part in re.split(r"&&|[|;]", line)]


def run(block, namespace):
    """Execute a `python` block, or compare a `python signature` block with the callables that it names."""
    if block.words == ["signature"]:
        for statement in re.split(r"\n(?=\w)", re.sub(r" *#.*", "", block.code).strip()):
            _compare(block, statement.strip(), namespace)
    elif block.words != ["module"]:  # a file of the package, which `runtime/test_adding_an_operator.py` puts in place
        assert not block.words, f"{block}: only `signature` or `module` may follow the language, got {block.words}"
        # The blank lines make a traceback point into the page.
        exec(compile("\n" * block.line + block.code, str(block.page), "exec"), namespace)


def _compare(block, statement, namespace):
    match = _SIGNATURE.fullmatch(statement)
    assert match, f"{block}: expected `[results = ]name(parameters)`, got {statement!r}"
    function = eval(match["name"], namespace)
    shown = eval(f"(lambda {match['parameters']}: None)", {"inf": math.inf, "torch": torch})
    real = signature(function.forward if isinstance(function, torch.nn.Module) else function)
    assert signature(shown) == real, f"{block}: the signature is {match['name']}{real}"
