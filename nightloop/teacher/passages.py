"""Passages for grounded lessons, from the user's files and from web pages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

import httpx

from nightloop.errors import InputError, NightloopError
from nightloop.training.data.documents import Source, whole_documents
from nightloop.training.data.spool import digest_of_text

SHORTEST, LONGEST = 300, 900
ONE_SOURCE_CHARACTERS = 20_000
"""The passages of a longer document are sources of their own, or none of a book could ever be held out."""
MOST_PAGE_CHARACTERS = 2**23


@dataclass(frozen=True)
class Passage:
    text: str
    source: str
    source_id: str


def passages_of(document: str, source: str, source_id: str | None = None) -> Iterator[Passage]:
    """They end with a sentence where they can. A document that is short is one passage."""
    whole = source_id or digest_of_text(document) if len(document) <= ONE_SOURCE_CHARACTERS else None
    text, start = document.strip(), 0
    while len(text) - start >= (SHORTEST if start else 1):
        window = text[start : start + LONGEST]
        for pattern in (r"\n\s*\n", r"[.!?]\s|[。！？]", r"\s") if start + LONGEST < len(text) else ():
            if ends := [match.end() for match in re.compile(pattern).finditer(window, SHORTEST)]:
                window = window[: ends[-1]]
                break
        if window.strip():
            yield Passage(window.strip(), source, whole or digest_of_text(window))
        start += len(window)


def from_file(source: Source) -> Iterator[Passage]:
    for text, origin in whole_documents(source):
        yield from passages_of(text, source.path.name, origin.key if origin else None)


def from_url(url: str) -> Iterator[Passage]:
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response:
            kind, text = response.raise_for_status().headers.get("Content-Type", "text/plain").lower(), ""
            if not kind.startswith(("text/", "application/xhtml")):
                raise NightloopError(f"{url} is {kind[:60]}, not text")
            for block in response.iter_text():
                if len(text := text + block) > MOST_PAGE_CHARACTERS:
                    raise NightloopError(f"{url} has over {MOST_PAGE_CHARACTERS:,} characters")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise NightloopError(f"{url} could not be fetched: {str(error).splitlines()[:1]}") from None
    if "html" in kind:
        (page := _Page()).feed(text)
        text = re.sub(r" *\n\s*", "\n\n", re.sub(" +", " ", "".join(page.words)))
    return passages_of(text, str(httpx.URL(url).copy_with(userinfo=b"")))


class _Page(HTMLParser):
    UNREAD = ("script", "style", "title", "nav", "footer", "noscript", "template", "svg")
    BREAKS = ("p", "div", "br", "li", "tr", "td", "section", "h1", "h2", "h3", "h4", "h5", "h6")

    def __init__(self) -> None:
        super().__init__()
        self.words, self._hidden = list[str](), 0

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._hidden += tag in self.UNREAD
        self.words += ["\n"] * (tag in self.BREAKS)

    def handle_endtag(self, tag: str) -> None:
        self._hidden = max(0, self._hidden - (tag in self.UNREAD))
        self.words += ["\n"] * (tag in self.BREAKS)

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            self.words.append(re.sub(r"\s", " ", data))


def read_list(path: Path) -> list[str]:
    """One entry a line, without empty lines and # comments."""
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not (entries := [line for line in lines if line and not line.startswith("#")]):
        raise InputError(f"{path} is empty. Write one entry on each line.")
    return entries
