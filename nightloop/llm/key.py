"""An endpoint's key, which is read from the environment and kept out of all text."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from nightloop.errors import InputError

SHORTEST_KEY = 8
"""A shorter key is a placeholder, and hiding it would garble the answers."""


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")


def read_key(environment: Mapping[str, str], variable: str, url: str, required: bool) -> str:
    """Return the key that is to be sent to `url`. It may be empty, unless it is required."""
    key = environment.get(variable, "").strip()
    if required and not key:
        raise InputError(f"Put the API key in the environment variable {variable}.")
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(f"{variable} holds a space or a sign that no key has. Copy it again.")
    address = urlsplit(url)
    if key and address.scheme == "http" and not is_loopback(url):
        raise InputError(f"The key in {variable} would go to {address.hostname} unencrypted. Use https, or no key.")
    return key


def without_key(text: str, key: str, stand_in: str = "[key]") -> str:
    if len(key) < SHORTEST_KEY:
        return text
    return text.replace(key, stand_in)
