"""Run the examples of the README and of every page in docs/, with tiny random backbones in place of the real ones."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer
from helpers import COLORS, TINY, TINY_PAPER, write_image

import partnet
from partnet.cli.app import app
from partnet.config.loading import load_recipe
from partnet.training import pipeline

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These serve until they are stopped, or need real data sets or weights. Only their arguments are checked.
PARSED_ONLY = {"serve", "review", "reproduce", "demo"}


def load_tiny_recipe(name, settings, **options):
    """Validate what the example asks for, then shrink the network."""
    requested = load_recipe(name, settings, **options)
    tiny_settings = TINY | {"finetune.epochs": 1} if requested.method == "solve" else TINY_PAPER
    return load_recipe(name, tiny_settings, allow_unused=True)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """The files that the examples assume."""
    directory = tmp_path_factory.mktemp("examples")
    for class_index, (name, color) in enumerate(zip(["wren", "robin", "jay"], COLORS.values(), strict=True)):
        for index in range(8):
            write_image(directory / "birds" / name / f"{index:03d}.jpg", color, [class_index, index])
        write_image(directory / "inbox" / f"IMG_{class_index}.jpg", color, 100)
    write_image(directory / "IMG_0042.jpg", seed=101)
    shutil.copytree(directory / "birds", directory / "CUB_200_2011")
    (directory / "corrections.csv").write_text("path,label\nbirds/wren/000.jpg,robin\n")
    rows = [f"birds/{path.parent.name}/{path.name},{path.parent.name},reviewed" for path in directory.glob("birds/*/*")]
    (directory / "labels.csv").write_text("\n".join(["path,label,review_status", *rows, "IMG_0042.jpg,,unreviewed"]))
    return directory


@pytest.fixture
def page_directory(example_files, tmp_path, monkeypatch):
    directory = shutil.copytree(example_files, tmp_path / "work")
    monkeypatch.chdir(directory)
    monkeypatch.setattr(pipeline, "load_recipe", load_tiny_recipe)
    return directory


def get_partnet_commands(script):
    """Yield the arguments of each `partnet` command, also after `torchrun ... -m` and `&&`."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in line.split("&&"):
            words = shlex.split(command, comments=True)
            if words[:1] == ["partnet"] or (words[:1] == ["torchrun"] and "partnet" in words):
                yield words[words.index("partnet") + 1 :]


def train_missing_models(code):
    for name in set(re.findall(r"\b(?:birds|other)\.partnet\b", code)):
        if not Path(name).exists() and f"-o {name}" not in code:
            partnet.train("birds", name)


def run_shell_example(script, cli):
    for arguments in get_partnet_commands(script):
        if arguments[0] in PARSED_ONLY:
            typer.main.get_command(app).commands[arguments[0]].make_context(arguments[0], arguments[1:])
            continue
        if arguments[0] == "train":  # Examples on one page are independent, and may reuse a name.
            shutil.rmtree(arguments[arguments.index("-o") + 1], ignore_errors=True)
        result = cli(*arguments)
        assert result.code == 0, f"partnet {shlex.join(arguments)}\n{result.err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, page_directory, cli, monkeypatch):
    blocks = CODE_BLOCK.findall(page.read_text("utf-8"))
    for language, code in blocks:
        if language == "toml":
            Path("mine.toml").write_text(code, "utf-8")
            load_recipe("mine.toml")
    namespace = {"partnet": partnet}
    for language, code in blocks:
        if language in ("sh", "python"):
            train_missing_models(code)
        if language == "sh":
            run_shell_example(code, cli)
        elif language == "python":
            if "model" not in namespace and re.search(r"^(?!model =).*\bmodel\b", code, re.MULTILINE):
                namespace["model"] = partnet.train("birds")
            monkeypatch.setattr(sys, "argv", ["script.py", "birds.onnx", "IMG_0042.jpg"])
            exec(compile(code, page.name, "exec"), namespace)


def get_anchors(page):
    headings = re.findall(r"^#+ (.+)$", CODE_BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", CODE_BLOCK.sub("", page.read_text("utf-8"))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_api_reference_lists_every_public_name():
    words = set(re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text("utf-8")))
    assert set(partnet.__all__) <= words
