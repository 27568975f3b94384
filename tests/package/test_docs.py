"""The manual's programs run as they stand, and its links lead somewhere.

The first line of a Python block says how to run it:

    # python NAME.py
    # torchrun --standalone --nproc-per-node N NAME.py
    # Continues NAME.py        it is appended to that program, which is on its own page or in the tutorial

A block that starts with an import is run with `python`. Any other is an excerpt, which only reference and internals
pages may have.
"""

import multiprocessing
import os
import re
import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch.distributed.run
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.small_models import make_model

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
HUB_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"# (?:python|torchrun --standalone --nproc-per-node (\d+)) (\w+\.py)\n")
CONTINUES = re.compile(r"# Continues (\w+\.py)\n")


@dataclass(frozen=True)
class Program:
    source: str
    ranks: int | None = None  # Under torchrun.


def label(page):
    return str(page.relative_to(ROOT))


def python_blocks(page):
    return [source for language, source in FENCED.findall(page.read_text()) if language == "python"]


def whole_programs(page):
    programs = {}
    for index, block in enumerate(python_blocks(page)):
        if command := COMMAND.match(block):
            programs[command[2]] = Program(block, command[1] and int(command[1]))
        elif block.startswith(("import ", "from ")):
            programs[f"block_{index}.py"] = Program(block)
    return programs


def programs_of(page):
    """By file name, with the page's continuations appended."""
    programs = whole_programs(page)
    for block in python_blocks(page):
        if continues := CONTINUES.match(block):
            name = continues[1]
            earlier = programs.get(name) or whole_programs(TUTORIAL)[name]
            programs[name] = replace(earlier, source=f"{earlier.source}\n{block}")
    return programs


def save_tiny_model(folder):
    """With a tokenizer that has a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    make_model("granitemoe", vocab_size=len(alphabet)).bfloat16().save_pretrained(folder)


def _launch(path, ranks, device):
    os.chdir(path.parent)
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    if ranks is None:
        runpy.run_path(path.name, run_name="__main__")
        return
    launch = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    torch.distributed.run.main([*launch, "--start-method", "fork", "--run-path", path.name])


def exit_code(path, ranks, device):
    """Processes are forked from one that has imported PyTorch, which would otherwise take most of the time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch", "pytest", "hypothesis.strategies", "tokenyard.integrations.transformers"]
    )
    process = context.Process(target=_launch, args=(path, ranks, device))
    process.start()
    try:
        process.join(200)
        return process.exitcode
    finally:
        process.terminate()  # torchrun then ends its ranks.
        process.join()


@pytest.mark.parametrize(
    ("page", "name"),
    [pytest.param(page, name, id=f"{label(page)}:{name}") for page in PAGES for name in programs_of(page)],
)
def test_program_runs_as_it_stands(page, name, device, tmp_path):
    program = programs_of(page)[name]
    (tmp_path / name).write_text(program.source)
    if HUB_MODEL in program.source:
        # transformers takes a folder of that name before it asks the Hub.
        save_tiny_model(tmp_path / HUB_MODEL)
    assert exit_code(tmp_path / name, program.ranks, device) == 0


def test_readme_tutorial_and_guides_have_no_snippet_that_is_not_run():
    assert programs_of(ROOT / "README.md")
    assert programs_of(TUTORIAL)
    for page in (ROOT / "README.md", TUTORIAL, *(ROOT / "docs/guides").glob("*.md")):
        sources = "".join(program.source for program in programs_of(page).values())
        assert [block for block in python_blocks(page) if block not in sources] == [], label(page)


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub names them: a repeated heading gets -1, -2 and so on."""
    names = []
    for heading in re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE):
        text = re.sub(r"\]\([^)]*\)", "", heading)
        names.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if (n := names[:i].count(name)) else name for i, name in enumerate(names)}


def relative_links(page):
    """Each link as it is written, the file that it leads to, and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def test_every_relative_link_and_anchor_resolves():
    broken = [
        f"{label(page)}: {link}"
        for page in PAGES
        for link, target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_readme_links_to_every_page():
    linked = {target for _, target, _ in relative_links(PAGES[0])}
    assert [label(page) for page in PAGES[1:] if page.resolve() not in linked] == []
