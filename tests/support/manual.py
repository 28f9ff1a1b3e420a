"""The README and the manual, as the blocks and commands that a reader would copy."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_SHELLS = ("sh", "bash", "shell", "console")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def lines(self):
        """What is typed into a shell."""
        if self.language not in _SHELLS:
            return []
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        return [line.strip() for line in lines if line.strip() and not line.startswith("#")]


def _blocks(page):
    text = page.read_text()
    for found in BLOCK.finditer(text):
        line = text.count("\n", 0, found.start()) + 1
        yield Block(str(page.relative_to(ROOT)), line, found[1], textwrap.dedent(found[2]))


BLOCKS = [block for page in PAGES for block in _blocks(page)]


def prose(page):
    return BLOCK.sub("", page.read_text())


def commands(line):
    """The words of each simple command in a shell's line, without its variables."""
    inner = re.findall(r"[$<]\((paceline [^()]*)\)", line)
    found, words = [], []
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    for word in [*lexer, ";"]:
        if word and set(word) <= set("|&;<>()"):
            found, words = [*found, words], []
        elif words or not re.fullmatch(r"do|then|sudo|time|\w+=.*", word):
            words.append(word)
    return [each for each in found if each] + [shlex.split(each) for each in inner]
