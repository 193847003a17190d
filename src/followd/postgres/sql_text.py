"""What a handler's SQL does to its transaction, as far as its text alone tells."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

_LONGEST_REMEMBERED = 16_384

# Python before 3.11.5 mismatches a possessive repeat of a group, so these are atomic groups.
_OPAQUE = re.compile(
    r"""(?=[-/'"$eE])(?:
        --[^\n\r]*
      | /\*
      | (?<![\w$])[eE]'(?>(?:[^'\\]++|\\.|''|'[ \t\f]*+[\n\r]\s*+')*)'
      | '[^']*+(?>(?:''[^']*+)*)'
      | "(?P<name>[^"]*+(?>(?:""[^"]*+)*))"
      | (?<![\w$])(?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag)
    )""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
# Postgres ends such a body with END, which anywhere else means COMMIT.
_ATOMIC_BODY = re.compile(r"\bbegin\s+atomic\b(?:.*?;)??\s*end\b", re.DOTALL)
_TOKEN = re.compile(r'"[^"]*"|[\w$]+|[^\s\w]')
_CALL = re.compile(r'(?<![\w$])([^\W\d][\w$]*+)"?\s*\(')
_ENDS = re.compile(
    r"(?:commit|end|abort|prepare\s+transaction\s*'|rollback(?!(?:\s+\w+)?\s+to\b))(?![\w$])"
)
_KEEPS_DEFINITIONS = re.compile(
    r"[(\s]*(?:select|insert|update|delete|merge|with|values|table|copy|call|truncate|lock|notify"
    r"|savepoint|release|explain|show|fetch|move|close)\b"
)
_SETS = re.compile(r"(?:set|reset|discard|declare)\b")
_SETS_WITHIN = re.compile(r'\bset_config"?\s*\(|\bupdate\s+(?:pg_catalog\.)?pg_settings\b')
_TEMPORARY = re.compile(
    r"\b(?:create|replace|global|local)\s+temp(?:orary)?\b"
    r"|(?<!insert)(?<!merge)(?<!\s)\s+into\s+temp(?:orary)?\s+[\w\"]"
    r"|\bcreate\b[^;(]*\bpg_temp\s*\."
)
# In a procedure, a statement may also follow a keyword, or stand in a string for EXECUTE.
_BODY_SETS = re.compile(r"(?:^|[;'$]|\b(?:begin|then|else|loop)\s)\s*(?:re)?set\s")

_BEFORE_TABLE = {"join", "into", "update", "copy", "references", "like"}
_BEFORE_TABLES = {"truncate", "table", "view", "lock"}
_FILLERS = {"only", "if", "not", "exists"}
_AFTER_TABLES = {
    *("where", "group", "order", "having", "window", "returning", "set", "select", "values"),
    *("for", "when", "add", "drop", "alter", "rename", "limit", "conflict"),
}


class Analysis(NamedTuple):
    code: str
    """The SQL in lower case, with no comments and with every string empty."""
    calls: frozenset[str]
    """The names that may be those of functions."""
    ends_transaction: bool
    rolls_back: bool
    """It rolls back to a savepoint, which releases the locks taken since."""
    redefines: bool
    """The same SQL may mean something else after it."""
    sets: bool
    """It changes a setting, or leaves something else that the next statement would meet."""
    temporary: bool
    """It makes a temporary table, or another such object."""


def analyse(sql: str) -> Analysis:
    return _remembered(sql) if len(sql) <= _LONGEST_REMEMBERED else _analyse(sql)


def _analyse(sql: str) -> Analysis:
    code, strings = _without_strings(sql)
    if "atomic" in code:
        code = _ATOMIC_BODY.sub("", code)
    statements = [stripped for each in code.split(";") if (stripped := each.strip())]
    ends = any(map(_ENDS.match, statements))
    rolls_back = any(each.startswith("rollback") for each in statements)
    sets = any(map(_SETS.match, statements))
    if any(re.match(r"do\b", each) for each in statements):
        bodies = [each.lower() for each in strings]
        sets = sets or any(map(body_sets, bodies))
        code = ";".join([code, *(_without_strings(body)[0] for body in bodies)])
    temporary = "temp" in code and bool(_TEMPORARY.search(code))
    sets = sets or temporary or ("set" in code and bool(_SETS_WITHIN.search(code)))
    redefines = sets or not all(
        _KEEPS_DEFINITIONS.match(each) or each.startswith("rollback") for each in statements
    )
    return Analysis(
        code, frozenset(_CALL.findall(code)), ends, rolls_back, redefines, sets, temporary
    )


_remembered = lru_cache(512)(_analyse)


@lru_cache(128)
def body_sets(body: str) -> bool:
    """Whether a function's source may change a setting. A wrong yes costs only speed."""
    body = re.sub(r"--.*|(?s:/\*.*?\*/)", " ", body.lower())
    return any(each.search(body) for each in (_BODY_SETS, _SETS_WITHIN, _TEMPORARY))


def _without_strings(sql: str) -> tuple[str, list[str]]:
    parts, strings, position = [], [], 0
    while match := _OPAQUE.search(sql, position):
        parts.append(sql[position : match.start()].lower())
        text, position = match[0], match.end()
        if text == "/*":
            position = _end_of_comment(sql, position)
            parts.append(" ")
        elif text.startswith("--"):
            parts.append(" ")
        elif match["name"] is not None:
            parts.append('"' + re.sub(r"\W", "_", match["name"]) + '"')
        else:
            edge = len(match["tag"] or "'")
            strings.append(text[edge:-edge])
            parts.append("''")
    parts.append(sql[position:].lower())
    return "".join(parts), strings


def _end_of_comment(sql: str, position: int) -> int:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(sql, position):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return len(sql)


@dataclass(slots=True)
class _Level:
    """What is known within one pair of parentheses."""

    is_query: bool = False
    lists_tables: bool = False


def unqualified_tables(code: str) -> set[str]:
    """The names in a `Analysis.code` that Postgres would look for on the search path."""
    return {name for statement in code.split(";") for name in _tables(_TOKEN.findall(statement))}


def _tables(tokens: list[str]) -> Iterator[str]:
    own = _with_queries(tokens)
    levels, expected, previous = [_Level()], False, ""
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        level, was_expected, expected = levels[-1], expected, False
        if previous == ".":
            pass
        elif token == "(":
            expected = was_expected and previous != "using"
            levels.append(_Level())
        elif token == ")":
            levels = levels[:-1] or levels
        elif token == ",":
            expected = level.lists_tables
        elif token in _FILLERS:
            expected = was_expected
        elif token in ("from", "using"):
            if level.is_query and previous != "distinct":
                expected = level.lists_tables = True
        elif token == "on":
            expected = tokens[0] in ("create", "drop") and len(levels) == 1 and not level.is_query
        elif token in _BEFORE_TABLES:
            expected = level.lists_tables = True
        elif token in _BEFORE_TABLE:
            expected = token != "like" or previous == "("
        elif token in _AFTER_TABLES:
            level.lists_tables = False
        elif was_expected and following != "." and (name := token.strip('"')) not in own:
            yield name
        level.is_query |= token in ("select", "delete", "update", "merge", "perform")
        previous = token


def _with_queries(tokens: list[str]) -> set[str]:
    named = r'(?:with|recursive|,) "?([\w$]+)"? (?:\( [^()]*\) )?as (?:not )?(?:materialized )?\('
    return set(re.findall(named, " ".join(tokens)))
