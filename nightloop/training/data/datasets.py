"""The public data sets that `task.data` can name."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class DataSet:
    credit: str
    folder: str
    """A URL, or a path on the Hugging Face hub."""
    files: dict[str, str | None]
    """File names, with their SHA-256 where one is published."""
    heading: str | None = None
    """Where rows are lines: the pattern of a line that opens a document."""

    def url(self, file: str) -> str:
        hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        return f"{self.folder}/{file}" if "://" in self.folder else f"{hub}/{self.folder}/{file}"


_TINY_STORIES = ("Eldan and Li 2023, CDLA-Sharing-1.0", "datasets/roneneldan/TinyStories/resolve/main")

DATA_SETS = {
    "tinystories": DataSet(*_TINY_STORIES, {"TinyStories-train.txt": None}),
    "tinystories-small": DataSet(
        *_TINY_STORIES, {"TinyStories-valid.txt": "94e431816c4cce81ff71e4408ff8d3bda9a42e8d2663986697c3954288cb38b4"}
    ),
    "wikitext-103": DataSet(
        "Wikipedia's authors and Merity et al. 2016, CC BY-SA 3.0",
        "datasets/Salesforce/wikitext/resolve/main/wikitext-103-raw-v1",
        {"train-00000-of-00002.parquet": None, "train-00001-of-00002.parquet": None},
        heading=r" = [^=].* = \s*",
    ),
    "tiny-shakespeare": DataSet(
        "public domain, from karpathy/char-rnn",
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare",
        {"input.txt": None},
    ),
    "wikipedia-zh": DataSet(
        "Wikipedia's authors, CC BY-SA",
        "datasets/wikimedia/wikipedia/resolve/main/20231101.zh",
        {"train-00002-of-00006.parquet": None, "train-00005-of-00006.parquet": None},
    ),
}
