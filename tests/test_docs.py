import re
import shlex
from pathlib import Path

import pytest

from lcerank.cli.parser import build_parser

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def get_anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", PAGES[page])
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def get_code_blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"(?s)```{language}\n(.*?)```", text)]


def test_links_resolve_to_existing_files_and_headings():
    broken_links = []
    for page, text in PAGES.items():
        for file_name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
            target = (page.parent / file_name).resolve() if file_name else page
            if not target.exists() or (anchor and anchor not in get_anchors(target)):
                broken_links.append(f"{page.name}: {file_name}#{anchor}")
    assert not broken_links


def test_manual_names_every_flag():
    commands = build_parser()._subparsers._group_actions[0].choices.values()
    documented_flags = set(re.findall(r"-[-\w]+", " ".join(PAGES.values())))
    flags = [action.option_strings for command in commands for action in command._actions if action.option_strings]

    assert len(flags) > 100
    assert not {spellings[-1] for spellings in flags if documented_flags.isdisjoint(spellings)}


def test_shell_examples_parse_as_lcerank_commands():
    script = "".join(get_code_blocks("sh")).replace("\\\n", " ")
    command_lines = re.findall(r"(?m)(?:^|&& |-m )lcerank (?:-- )?([^|\n]+)", script)
    parser = build_parser()

    assert len(command_lines) > 20
    for command_line in command_lines:
        try:
            parser.parse_args(shlex.split(command_line, comments=True))
        except SystemExit:
            pytest.fail(f"invalid example: lcerank {command_line}")
