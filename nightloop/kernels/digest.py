"""A checksum of the C sources. setup.py compiles it into each build, so this file imports nothing of ours."""

import zlib
from pathlib import Path


def sources_digest() -> int:
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    return zlib.crc32(b"".join(source.read_bytes() for source in sources))
