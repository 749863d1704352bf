"""Whatever the docs name exists: commands, options, Python names, files and headings."""

import ast
import re
from functools import cache
from pkgutil import resolve_name

import pytest
import typer

from tests.docs.manual import PAGES, ROOT, blocks, commands, prose, text, wearout_arguments
from wearout.cli import build_app

NOT_PYTHON = {"wearout.db", "wearout.simulated"}
each_page = pytest.mark.parametrize("page", PAGES)


@cache
def app():
    return typer.main.get_command(build_app())


@cache
def flags(command):
    return {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)} | {"--help"}


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


@each_page
def test_every_command_in_a_block_parses(page):
    for block in blocks(page):
        for words in commands(block.code) if block.language == "sh" else ():
            match wearout_arguments(words):
                case [flag] if flag.startswith("-"):
                    assert flag in flags(app()), block.place
                case [name, *arguments] if "--help" not in arguments:
                    assert name in app().commands, block.place
                    app().commands[name].make_context(name, arguments)


@each_page
def test_every_option_in_the_prose_belongs_to_its_command(page):
    scripts = [*ROOT.glob("benchmarks/**/*.py"), ROOT / "tests/install/matrix.py"]
    anyones = set(re.findall(r'"(--[\w-]+)"', "".join(script.read_text("utf-8") for script in scripts)))
    anyones = anyones.union(flags(app()), *map(flags, app().commands.values()))
    for span in spans(page):
        name = span.removeprefix("wearout ").partition(" ")[0]
        named = set(re.findall(r"(?<!\S)--[a-z][\w-]*", span))
        if name in app().commands:
            assert named <= flags(app().commands[name]), span
        elif name.startswith("--") or span.startswith("python -m benchmarks"):
            assert named <= anyones, span
        else:
            assert not span.startswith("wearout "), span


@each_page
def test_every_python_name_can_be_imported(page):
    code = [block.code for block in blocks(page) if block.language == "python"]
    names = set(re.findall(r"(?<![\w./-])wearout(?:\.\w+)+", " ".join([*code, *spans(page)]))) - NOT_PYTHON
    for node in (node for block in code for node in ast.walk(ast.parse(block))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("wearout"):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    for name in names:
        resolve_name(name)


@each_page
def test_every_link_leads_to_a_file_and_heading(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        file = (ROOT / page).parent / path if path else ROOT / page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", prose(file), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], target


@each_page
def test_every_source_path_and_benchmark_exists(page):
    homes = ROOT, ROOT / "src/wearout", (ROOT / page).parent
    folders = {folder.name for home in homes for folder in home.iterdir() if folder.is_dir()}
    paths = [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text(page))]
    for span in spans(page):
        if re.fullmatch(r"[\w./-]+/[\w.-]*", span) and (
            span.endswith(".py") or span.split("/")[0] in folders
        ):
            paths.append(span)
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES if page.startswith("docs/") and f"({page}" not in text("README.md")] == []
