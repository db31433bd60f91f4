"""What the manual names exists: pages, headings, commands, flags, calls and settings.

This is the only check on examples that need what a test machine lacks.
"""

import ast
import inspect
import json
import re
import shlex
import tomllib

import pytest
import typer

import repairgym
from repairgym.agents.config import RolloutConfig
from repairgym.agents.harness import Harness
from repairgym.cli.main import app
from repairgym.datasets.exports.selection import Filters
from repairgym.rl.config import TrainConfig

from docs.manual import PAGES, ROOT, blocks, prose, text_of

SETTINGS = {*RolloutConfig.model_fields, *TrainConfig.model_fields, *inspect.signature(Filters).parameters}
each_page = pytest.mark.parametrize("page", PAGES)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [(((ROOT / page).parent / path).resolve() if path else ROOT / page, at) for path, at in found]


def find_command(words):
    command = typer.main.get_command(app)
    while words and not words[0].startswith("-") and hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def command_lines(text):
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True) if re.search(r"(^|[ /])repairgym ", line) else []
        starts = [at for at, word in enumerate(words) if word.rpartition("/")[2] == "repairgym"]
        if starts and words[0] not in ("git", "cd", "pip"):
            rest = words[starts[0] + 1 :]
            yield rest[: next((at for at, word in enumerate(rest) if word in ("|", ">", "&", "&&")), None)]


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert {ROOT / page for page in PAGES[1:]} <= {target for target, _ in links("README.md")}


@each_page
def test_commands_have_the_flags_shown(page):
    shown = [block.text for block in blocks(page) if block.language == "bash"]
    for words in command_lines("\n".join([*shown, *re.findall(r"`(repairgym [^`]+)`", prose(page))])):
        command, arguments = find_command(words)
        known = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
        assert {x.partition("=")[0] for x in arguments if re.match(r"--?[a-z]", x)} <= known, words


@each_page
def test_calls_take_the_arguments_shown(page):
    for block in (x for x in blocks(page) if x.language == "python"):
        for node in ast.walk(ast.parse(block.text, block.place)):
            match node:
                case ast.Call(ast.Attribute(ast.Name("repairgym"), name), arguments, keywords) if (
                    "Error" not in name
                ):
                    signature = inspect.signature(getattr(repairgym, name))
                    bound = signature.bind(*arguments, **{x.arg: x for x in keywords if x.arg}).arguments
                    assert {*bound.get("settings", ()), *bound.get("filters", ())} <= SETTINGS, block.place


@each_page
def test_only_public_names_are_shown(page):
    names = set(re.findall(r"(?<![\w/.-])repairgym\.(\w+)", text_of(page)))
    assert names <= {*repairgym.__all__, "__all__", "__version__", "integrations"}


def test_every_setting_is_described():
    assert {
        x.replace("-", "_") for page in PAGES for x in re.findall(r"`-*([\w-]+)", prose(page))
    } >= SETTINGS


@each_page
def test_settings_and_data_can_be_read(page):
    for block in blocks(page):
        assert block.language in ("bash", "python", "toml", "json", "yaml", "text"), block.place
        if block.language == "json":
            json.JSONDecoder().raw_decode(block.text)
        elif block.language == "toml":
            keys = tomllib.loads(block.text).keys()
            kinds = (SETTINGS, repairgym.Recipe.model_fields.keys(), Harness.model_fields.keys())
            assert any(keys <= known for known in kinds), block.place


@pytest.mark.parametrize("page", [x for x in PAGES if not x.endswith("languages.md")])  # Others' makefiles.
def test_make_has_the_targets_shown(page):
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make (\w[\w-]*)", text_of(page), re.M)) <= set(targets)
