"""Hides secrets in text."""

from __future__ import annotations

import json
from urllib.parse import quote, quote_plus


class Masker:
    def __init__(self) -> None:
        self._texts: list[str] = []

    def add(self, secret: str) -> None:
        """Each line is masked apart, because output is masked line by line."""
        lines = [line.strip() for line in secret.splitlines()]
        forms = {form for line in lines for form in _spellings(line) if len(form) > 2}
        self._texts = sorted({*self._texts, *forms}, key=len, reverse=True)

    @property
    def longest(self) -> int:
        return len(self._texts[0]) if self._texts else 0

    def __call__(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, "***")
        return text


def _spellings(text: str) -> tuple[str, ...]:
    raw = text.encode("utf-8", "surrogatepass")
    return (
        text,
        repr(text)[1:-1],
        repr(raw)[2:-1],
        json.dumps(text)[1:-1],
        quote(raw, safe=""),
        quote_plus(raw),
    )
