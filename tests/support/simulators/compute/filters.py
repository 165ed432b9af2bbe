"""The two dialects of the `filter` parameter."""

import operator
import re

from .errors import invalid_field

QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
FIELD = r"[A-Za-z][\w.-]*"
TOKEN = re.compile(
    rf"\s*(?:(?P<field>{FIELD})\s*(?P<operator>!=|<=|>=|[=<>:])\s*(?P<value>{QUOTED}|[\w.*/-]+)"
    r"|(?P<symbol>[()]|AND\b|OR\b))"
)
BARE_REGEX_TERM = re.compile(rf"({FIELD})\s+(eq|ne)\s+({QUOTED}|[^\"'=]+)")
REGEX_TERM = re.compile(rf"\s*\(\s*({FIELD})\s+(eq|ne)\s+({QUOTED}|[^()\"']+?)\s*\)")
COMPARISONS = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}


def compile_filter(text, fields):
    """Return a predicate on resources whose top-level field names are `fields`."""
    if not text.strip():
        return lambda resource: True
    try:
        return _regex_dialect(text.strip(), fields) or _ComparisonParser(text.strip(), fields).parse()
    except (ValueError, re.error):
        raise invalid_field("filter", text, "Invalid list filter expression.") from None


def _reader(field, fields):
    path = field.split(".")
    if path[0] not in fields:
        raise ValueError(field)

    def read(value):
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return str(value).lower() if isinstance(value, bool) else value

    return read


def _unquoted(literal):
    return literal[1:-1] if literal[0] in "\"'" else literal


def _regex_dialect(text, fields):
    if bare := BARE_REGEX_TERM.fullmatch(text):
        terms = [bare.groups()]
    elif not REGEX_TERM.sub("", text):
        terms = REGEX_TERM.findall(text)
    else:
        return None
    tests = [
        (_reader(field, fields), sign == "eq", re.compile(_unquoted(value))) for field, sign, value in terms
    ]
    return lambda resource: all(
        bool(pattern.fullmatch(str(read(resource) or ""))) == wanted for read, wanted, pattern in tests
    )


def _comparison(read, sign, literal):
    if sign == ":" and literal == "*":
        return lambda resource: read(resource) is not None
    wanted = _unquoted(literal)
    if sign in COMPARISONS:
        return lambda resource: read(resource) is not None and _ordered(sign, str(read(resource)), wanted)
    return lambda resource: (read(resource) is not None and str(read(resource)) == wanted) != (sign == "!=")


def _ordered(sign, actual, wanted):
    if actual.isdigit() and wanted.isdigit():
        return COMPARISONS[sign](int(actual), int(wanted))
    return COMPARISONS[sign](actual, wanted)


class _ComparisonParser:
    """AIP-160, where OR binds more tightly than AND and terms side by side mean AND."""

    def __init__(self, text, fields):
        if TOKEN.sub("", text):
            raise ValueError(text)
        self.tokens = [
            token["symbol"] or _comparison(_reader(token["field"], fields), token["operator"], token["value"])
            for token in TOKEN.finditer(text)
        ]

    def parse(self):
        self.tokens = ["(", *self.tokens, ")"]
        predicate = self._term()
        if self.tokens:
            raise ValueError("unbalanced parentheses")
        return predicate

    def _take(self, symbol):
        return self.tokens[:1] == [symbol] and self.tokens.pop(0)

    def _term(self):
        if self.tokens and callable(self.tokens[0]):
            return self.tokens.pop(0)
        if not self._take("("):
            raise ValueError("a comparison is missing")
        parts = [self._alternatives()]
        while not self._take(")"):
            self._take("AND")
            parts.append(self._alternatives())
        return lambda resource: all(part(resource) for part in parts)

    def _alternatives(self):
        parts = [self._term()]
        while self._take("OR"):
            parts.append(self._term())
        return lambda resource: any(part(resource) for part in parts)
