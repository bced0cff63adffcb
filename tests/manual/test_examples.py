"""The manual against the product. CONTRIBUTING.md says how to mark an example."""

import re
import shlex
import shutil
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import pytest
from click.testing import CliRunner

import fastnn
from fastnn import shipped
from fastnn.cli import cli
from fastnn.config import load
from fastnn.trainer import run
from fastnn.trainer.settings import RunConfig
from tests.manual.samples import RUNS, SAMPLES, TINY

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(r"^(?: *<!-- test: ([^\n]*?) -->\n+)? *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    mark: str  # "", "run", "save NAME" or "skip"
    language: str
    text: str

    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in ("", "sh", "bash") else []
        found = (re.match(r"(?:\$ )?fastnn (.*?)(?: [>|<] .*)?$", line) for line in lines)
        return [shlex.split(each[1], comments=True) for each in found if each]


def blocks(page):
    found = FENCE.findall(page.read_text("utf-8"))
    return [Block(mark, language, textwrap.dedent(text)) for mark, language, text in found if mark != "skip"]


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def configs(text):
    """A block may list several ways to write a key: a top-level key that comes again starts another example."""
    examples = [{}]
    for entry in re.findall(r"^\w.*\n(?:[ #-].*\n|\n)*", text, re.MULTILINE):
        if (key := entry.partition(":")[0]) in examples[-1]:
            examples.append({})
        examples[-1][key] = entry
    small = {
        "text": {"name": "gpt", **TINY},
        "image": "{layers: [adaptive_avg_pool2d: {output_size: 1}, flatten, linear]}",
    }
    model = next((model for kind, model in small.items() if f"type: {kind}" in text), "mlp")
    rest = {"model": f"model: {model}\n", "data": "data: digits\n"}
    return ["".join((each if "extends" in each else rest | each).values()) for each in examples]


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_configs_load_and_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page):
        if block.mark.startswith("save "):
            Path(block.mark.removeprefix("save ")).write_text(block.text, "utf-8")
        if block.language == "python":
            compile(block.text, page_name(page), "exec")
        for text in configs(block.text) if block.language == "yaml" else []:
            Path("example.yaml").write_text(text, "utf-8")
            load("example.yaml", RunConfig)
        for name, *arguments in block.commands():
            command = cli.get_command(click.Context(cli), name)
            assert command, f"there is no command {name}"
            given = command.make_context(name, list(arguments)).params if "--help" not in arguments else {}
            config = given.get("config") or given.get("source")
            if name in ("train", "check") and config and (config in shipped.files("configs") or Path(config).exists()):
                load(config, RunConfig, given["overrides"])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "code", FENCE.sub("", page.read_text("utf-8")))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md", "docs/compiler.md"])
def test_source_files_that_are_named_exist(page):
    files = [path.as_posix() for folder in ("fastnn", "tests") for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"[` ]([a-z_/]+\.(?:py|cuh?))`", (ROOT / page).read_text("utf-8"))
    assert named and not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


def runnable(page):
    """A page that saves a config with a published model is slow as a whole. Elsewhere, only such examples are."""
    marked = [block for block in blocks(page) if block.mark]
    downloads = any("hf:" in block.text for block in marked if block.mark != "run")
    return [pytest.param(marked, id=page_name(page), marks=[pytest.mark.slow] * downloads)] if marked else []


@pytest.fixture
def short_runs(monkeypatch):
    def shortened(*arguments):
        loaded = load(*arguments)
        short = {"steps": 2, "epochs": None, "batch_size": 4, "accumulate": 1, "eval_batch_size": 64, "report": False}
        train = loaded.settings.train.model_copy(update=short)
        return replace(loaded, settings=loaded.settings.model_copy(update={"train": train}))

    monkeypatch.setattr(run, "load", shortened)


@pytest.mark.parametrize("marked", [case for page in PAGES for case in runnable(page)])
def test_marked_examples_run_in_order(marked, tmp_path, monkeypatch, short_runs, pytestconfig):
    def wanted(example):
        return "hf:" not in str(example) or pytestconfig.getoption("--slow")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    shutil.copytree(ROOT / "examples", "examples")
    text = "".join(block.text for block in marked)
    for name, make in (SAMPLES | RUNS).items():
        if name in text and f"--out {name}" not in text:
            make(Path(name))
    names = {"__name__": "manual"}
    for block in marked:
        if block.mark.startswith("save "):
            Path(block.mark.removeprefix("save ")).write_text(block.text, "utf-8")
            continue
        assert block.mark == "run" and (block.language in ("python", "yaml") or block.commands()), block
        if block.language == "python" and wanted(block.text):
            exec(block.text, names)
        for config in filter(wanted, configs(block.text)) if block.language == "yaml" else []:
            Path("example.yaml").write_text(config, "utf-8")
            assert fastnn.train("example.yaml").status == "finished"
        for arguments in filter(wanted, block.commands()):
            result = CliRunner().invoke(cli, arguments)
            assert result.exit_code == 0, f"fastnn {shlex.join(arguments)}\n{result.output}"
