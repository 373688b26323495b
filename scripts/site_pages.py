"""MkDocs hooks that bring the files outside docs/ into the site, so that one link works there and in the repository.

The README becomes the home page, and the changelog and the guide for contributors are pages too. Any other file or
folder that a page links to becomes a page that shows its text. A table's cells get their columns' headings, for phones.
"""

import itertools
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
_TOP_PAGES = {"index.md": ROOT / "README.md"} | {name: ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md")}
_LINK_TARGET = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")


def _folder_of(uri: str) -> Path:
    return _TOP_PAGES.get(uri, DOCS / uri).parent


def _uri_of(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    tops = (uri for uri, top in _TOP_PAGES.items() if top == path)
    return next(tops, "source-" + "-".join(path.relative_to(ROOT).parts) + ".md")


def _listing(path: Path) -> str:
    parts = [f"---\nsearch: {{exclude: true}}\n---\n# `{path.relative_to(ROOT)}`"]
    for file in sorted(path.rglob("*")) or [path]:
        if file.is_dir() or "__pycache__" in file.parts:
            continue
        heading = "" if file == path else f"## `{file.relative_to(path)}`\n\n"
        parts.append(f"{heading}`````{file.suffix[1:]}\n{file.read_text(errors='replace')}\n`````")
    return "\n\n".join(parts)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for uri, path in _TOP_PAGES.items():
        files.append(File.generated(config, uri, content=path.read_text()))
    linked = {
        (_folder_of(page.src_uri) / target).resolve()
        for page in files.documentation_pages()
        for target in _LINK_TARGET.findall(page.content_string)
    }
    for path in sorted(linked):
        if path.exists() and _uri_of(path) not in files.src_uris:
            files.append(
                File.generated(config, _uri_of(path), content=_listing(path), inclusion=InclusionLevel.NOT_IN_NAV)
            )
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def in_site(target: re.Match[str]) -> str:
        path = (_folder_of(page.file.src_uri) / target[0]).resolve()
        return _uri_of(path) if path.exists() else target[0]

    return _LINK_TARGET.sub(in_site, markdown) if page.file.inclusion.is_in_nav() else markdown


def _with_labelled_cells(table: re.Match[str]) -> str:
    headings = [re.sub("<.*?>", "", heading) for heading in re.findall(r"<th\b[^>]*>(.*?)</th>", table[0])]
    labels = itertools.cycle(heading.replace('"', "&quot;") for heading in headings or [""])
    return re.sub(r"<td\b", lambda _: f'<td data-column="{next(labels)}"', table[0])


def on_page_content(html: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    return re.sub(r"<table>.*?</table>", _with_labelled_cells, html, flags=re.DOTALL)
