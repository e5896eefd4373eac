"""The manual is true: its Python runs, its signatures are the package's, and its links and commands lead somewhere.

A page's `python` blocks run in order in one namespace, which starts empty, and in an empty working directory.

- A `python signature` block is not run: each `[results = ]name(parameters)` in it must be all of that signature.
- A page that calls `init_process_group` runs on two gloo ranks.
- `page_stand_ins.py` stands in for Hub repositories and for `mamba_ssm`.
- A block that imports transformers or peft is left out where that is absent, so no other block may need its names.
"""

import gc
import importlib.util
import re
import sys
from contextlib import contextmanager
from types import ModuleType

import pytest
import torch

import page_stand_ins
import pages
from harness import mamba3
from pages import PAGES, ROOT

OPTIONAL = ["transformers", "peft"]
SCRIPT = re.compile(r"(\./)?(\.ci|benchmarks|examples|scripts|tests)/[\w./-]+")


def each(chosen):
    return pytest.mark.parametrize("page", chosen, ids=[page.name for page in chosen])


@contextmanager
def reader(folder):
    """A namespace, and a MonkeyPatch that lasts as long. It is a module's, since torch.compile imports that by name."""
    module = ModuleType("manual_page")
    with pytest.MonkeyPatch.context() as patch, torch.enable_grad():  # which undoes a page's set_grad_enabled
        patch.chdir(folder)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setitem(sys.modules, module.__name__, module)
        torch.manual_seed(0)
        try:
            yield vars(module), patch
        finally:
            mamba3.graphs.default_manager().clear()
            vars(module).clear()
            gc.collect()


def _as_a_rank(blocks, folder):
    """The ranks share a GPU, and so use gloo, which lacks FSDP's collectives for CUDA tensors."""
    if any("fully_shard" in block.code for block in blocks):
        blocks = [block._replace(code=block.code.replace("torch.cuda.is_available()", "False")) for block in blocks]
    with reader(folder) as (namespace, patch):
        patch.setenv("LOCAL_RANK", "0")
        patch.setattr(torch.distributed, "init_process_group", lambda *args, **kwargs: None)
        for block in blocks:
            pages.run(block, namespace)


@each([page for page in PAGES if pages.python_blocks(page)])
def test_the_python_runs(page, tmp_path, ranks):
    absent = [package for package in OPTIONAL if importlib.util.find_spec(package) is None]
    left_out = [block for block in pages.python_blocks(page) if any(map(block.imports, absent))]
    blocks = [block for block in pages.python_blocks(page) if block not in left_out]
    code = "".join(block.code for block in blocks)
    with reader(tmp_path) as (namespace, patch):
        page_stand_ins.provide(code, patch)
        if "init_process_group" in code:
            ranks(2).run(_as_a_rank, blocks, tmp_path)
        else:
            for block in blocks:
                pages.run(block, namespace)
    if left_out:
        pytest.skip(f"needs {', '.join(absent)}: {', '.join(map(str, left_out))}; the page's other blocks passed")


def broken_links(page):
    for link in pages.links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in pages.anchors(target)):
            yield link


def unknown_words(page):
    """The checkout's scripts, their options, and targets of make."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for words in pages.commands(page):
        if words[:1] == ["make"]:
            named = re.sub(r'"[^"]*"|-[oCf] \S+', "", " ".join(words[1:])).split()
            yield from (word for word in named if re.fullmatch(r"[a-z][\w-]*", word) and word not in targets)
        for i, word in enumerate(words):
            if not SCRIPT.fullmatch(word):
                continue
            if not (ROOT / word).exists():
                yield word
            elif word.endswith(".py") and not word.startswith("tests/"):
                options = [option.partition("=")[0] for option in words[i + 1 :] if option.startswith("--")]
                source = '"--help"' + (ROOT / word).read_text(encoding="utf-8")
                yield from (f"{word} {option}" for option in options if f'"{option}"' not in source)


@each(PAGES)
def test_the_links_resolve(page):
    assert list(broken_links(page)) == []


@each(PAGES)
def test_the_commands_exist(page):
    assert list(unknown_words(page)) == []


def test_wrong_links_and_commands_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `A.b`, c\n[`x`](#ab-c) [x](page.md#ab) ![x](absent.png) `make build tset`\n"
        "```sh\n# d\npython examples/demo.py --steps 1 --stpes 1  # --remark\npython examples/absent.py\n```\n[x](#d)\n"
    )
    assert list(broken_links(page)) == ["page.md#ab", "absent.png", "#d"]
    assert list(unknown_words(page)) == ["examples/demo.py --stpes", "examples/absent.py", "tset"]


@pytest.mark.parametrize(
    ("info", "code", "message"),
    [
        ("python", "assert f(1), 'it ran'", "it ran"),
        ("py", "assert f(1), 'it ran'", "it ran"),
        ("python skip", "f(1)", "only `signature`"),
        ("python signature", "y = f(x, *, n=0)\ny = f(x, *, n=1)", r"page.md:2: the signature is f\(x, \*, n=0\)"),
        ("python signature", "f(x, n=0)", "the signature is"),
        ("python signature", "f(x)", "the signature is"),
    ],
)
def test_a_wrong_block_fails(tmp_path, info, code, message):
    page = tmp_path / "page.md"
    page.write_text("\n  ".join(["- An item:", f"```{info}", *code.splitlines(), "```"]))
    (block,) = pages.python_blocks(page)
    with pytest.raises(AssertionError, match=message):
        pages.run(block, {"f": lambda x, *, n=0: n})
