"""The manual's links resolve, and the source files that it names exist."""

import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
SOURCE_DIRECTORIES = (
    ".ci",
    "cache",
    "clients",
    "cmake",
    "deploy",
    "docs",
    "kernels",
    "protocol",
    "server",
    "settings",
    "tests",
)
SOURCE_SUFFIXES = (".c", ".h", ".cu", ".cuh", ".py", ".md")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path) -> str:
    """The page without its code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> Iterator[tuple[Path, str]]:
    """The file and the anchor of each link within the repository."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


def source_paths(page: Path) -> Iterator[str]:
    """Words in backticks that begin with a source directory, or end as a source file does."""
    for code in re.findall(r"`([^`]+)`", prose(page)):
        for word in code.split():
            in_source = "/" in word and word.split("/")[0] in SOURCE_DIRECTORIES
            if in_source or word.endswith(SOURCE_SUFFIXES):
                yield word.rstrip("/")


@pytest.fixture(scope="module")
def tree() -> list[str]:
    directories = [ROOT / name for name in SOURCE_DIRECTORIES]
    paths = [*ROOT.iterdir(), *(path for each in directories for path in each.rglob("*"))]
    return [f"/{path.relative_to(ROOT)}" for path in paths]


@each_page
def test_links_and_anchors_resolve(page: Path) -> None:
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_source_paths_in_backticks_exist(page: Path, tree: list[str]) -> None:
    # A page may leave out leading directories, as in `net/transport.c`.
    assert [path for path in source_paths(page) if not fnmatch.filter(tree, f"*/{path}")] == []


def test_the_readme_lists_every_page() -> None:
    listed = {file for file, _ in links(ROOT / "README.md")}
    assert [page for page in MANUAL if page not in listed] == []
