"""The manual's links lead somewhere, and its commands are ones that the product takes."""

import argparse
import re
import shlex
from functools import cache
from itertools import dropwhile
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from torch.distributed import run as torchrun

from binac_fast import UserError
from binac_fast.cli.commands import COMMANDS
from binac_fast.cli.parser import parse
from binac_fast.config import read_settings
from binac_fast.methods import METHODS, method_class
from binac_fast.runs.settings import make_config
from tests.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMAND = re.compile(r"\s*(?:\w+=\S+ +)*(?:\S*/)?(?:binac |python3? train\.py|torchrun .*train\.py)")


@cache
def blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = blocks(page)
    titles = [tokens[n + 1].children for n, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(part.content for part in title) for title in titles]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def links(page):
    parts = [part for block in blocks(page) for part in block.children or ()]
    urls = [urlsplit(url) for part in parts if (url := part.attrGet("href") or part.attrGet("src"))]
    return [(unquote(url.path), unquote(url.fragment)) for url in urls if not url.scheme]


def commands(page):
    code = "".join(block.content for block in blocks(page) if block.type in ("fence", "code_block"))
    return list(filter(COMMAND.match, code.replace("\\\n", " ").splitlines()))


def arguments(line):
    """What `binac` is given."""
    program, *words = dropwhile(lambda word: "=" in word, shlex.split(line, comments=True))
    if program.endswith("torchrun"):
        return ["train", *torchrun.parse_args(words).training_script_args]
    return words if program.endswith("binac") else ["train", *words[1:]]


def cases(find):
    return [pytest.param(page, found, id=page.name) for page in PAGES if (found := find(page))]


@pytest.mark.parametrize(("page", "found"), cases(links))
def test_every_link_resolves(page, found):
    for path, anchor in found:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize(("page", "found"), cases(commands))
def test_every_command_is_accepted(page, found):
    for line in found:
        print(line)  # the last one shown is the one that failed
        require_accepted(arguments(line))


def require_accepted(words):
    """The parser alone passes any flag on, as it may be one of an own method's."""
    options, own = parse(words), argparse.ArgumentParser()
    COMMANDS[words[0]].add_arguments(own)
    file = options.pop("config", None)
    settings = {name: options[name] for name in options.keys() - {"command", *(action.dest for action in own._actions)}}
    if words[0] == "train":
        make_config((read_settings(ROOT / file) if file else {}) | settings | {"device": "cpu"})
    else:
        assert settings.keys() <= {name for method in METHODS for name in method_class(method).Config.model_fields}


def test_a_wrong_flag_is_noticed():
    with pytest.raises(AssertionError):
        require_accepted(["eval", "--eval-smaples", "2"])
    with pytest.raises(UserError):
        require_accepted(["train", "--method", "grpo", "--critic", "frozen"])


def test_each_kind_of_link_and_command_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## TRL's `a_b`\n\n| [a](a.md#b) | ![c](c.svg) [d](https://example.org) |\n|---|---|\n\n"
        "```sh\n# no heading\nA=1 binac solve 'a b' \\\n --run r  # why\npython train.py\n"
        "torchrun --nproc-per-node 2 train.py --seed 1\nbinac_fast.train()\n```\n"
    )
    assert (anchors(page), links(page)) == ({"trls-a_b"}, [("a.md", "b"), ("c.svg", "")])
    expected = [["solve", "a b", "--run", "r"], ["train"], ["train", "--seed", "1"]]
    assert list(map(arguments, commands(page))) == expected
