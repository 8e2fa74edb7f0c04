"""Makes a probe of a preprocessed source: the same kernels, with next to nothing in their bodies.

A debug build of real bodies would cost more than the build itself, and a stand-in kernel would
lack the parameters' names. The text is only cut here. What it means is still the compiler's to say.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_KERNEL = b"__attribute__((global))"
# nvcc leaves a struct that is never used out of the debug information, so each body is one call.
_USE = b"template <class... T> __attribute__((device)) void cubin_loader_use(T&...) {}\n"
_TOKEN = re.compile(
    rb"""
      ^[ \t]*\#.*                              # a line marker or a pragma
    | (?:u8|[uUL])?R"([^(\s]*)\((?s:.*?)\)\1"  # a raw string
    | "(?:[^"\\\n]|\\.)*"
    | \d(?:\w|'\w)*                            # a number, in which ' separates digits
    | '(?:[^'\\\n]|\\.)*'
    | [\w$\\\x80-\xff]+ | \.\.\. | :: | -> | << | <= | == | != | \S
    """,
    re.MULTILINE | re.VERBOSE,
)
_OPENING, _CLOSING = (b"(", b"{", b"["), (b")", b"}", b"]")
_BUILT_IN = set(b"void bool char short int long float double signed unsigned __int128".split())
_QUALIFIERS = set(
    b"const volatile __restrict__ __restrict struct class union enum typename".split()
)
_ATTRIBUTES = (b"__attribute__", b"alignas")
_OPERATORS = (b"decltype", b"__typeof__", b"typeof", b"sizeof")


class Item(NamedTuple):
    """A token, or a whole group in brackets, whose `text` is its first one."""

    text: bytes
    start: int
    end: int


def of(text: bytes) -> bytes:
    kept, position = [_USE], 0
    while (start := text.find(_KERNEL, position)) >= 0:
        start += len(_KERNEL)
        kept.append(text[position:start])
        position = start
        if definition := _definition(text, start):
            parameters, body = definition
            named, uses = _named(text, parameters)
            kept += [text[start : parameters.start], named, text[parameters.end : body.start]]
            kept.append(b"{ cubin_loader_use(%b); }" % b", ".join(uses))
            position = body.end
    return b"".join([*kept, text[position:]])


def _definition(text: bytes, start: int) -> tuple[Item, Item] | None:
    """The parameter list and the body of the function that is being declared, if it has both."""
    parameters, body, before = None, None, b""
    for item in _outside_angles(_items(text, start)):
        if body and item.text not in (b"{", b"&", b"|"):  # else the braces were a constraint's
            break
        if item.text == b";":
            return None
        if item.text == b"(" and before not in _OPERATORS:
            parameters = parameters or item
        body, before = item if item.text == b"{" else None, item.text
    return (parameters, body) if parameters and body else None


def _named(text: bytes, parameters: Item) -> tuple[bytes, list[bytes]]:
    """The list with a name for each parameter that may be a struct, and those names."""
    declarations: list[list[Item]] = [[]]
    for item in _outside_angles(_items(text, parameters.start + 1)):
        if item.text == b",":
            declarations.append([])
        else:
            declarations[-1].append(item)
    parts, uses, position = [], [], parameters.start
    for index, items in enumerate(declarations):
        words = [item.text for item in items]
        if b"=" in words:
            items = items[: words.index(b"=")]
        words = [item.text for item in items if item.text not in _QUALIFIERS]
        if not words or _BUILT_IN.intersection(words) or b"*" in words or words[-1] == b"[":
            continue
        if b"(" in words and words[0] not in _OPERATORS:  # a pointer to a function or an array
            continue
        name, expansion = words[-1], b"..." * (b"..." in words)
        if len(words) == 1 or words[-2] == b"::" or name in (b"...", b">", b"("):
            name, end = b"arg%d" % index, items[-1].end
            parts.append(text[position:end] + b" " + name)
            position = end
        uses.append(name + expansion)
    return b"".join([*parts, text[position : parameters.end]]), uses


def _items(text: bytes, position: int) -> Iterator[Item]:
    """Up to the end of the enclosing brackets, without attributes and line markers."""
    depth, opened, skipping = 0, Item(b"", 0, 0), False
    for token in _TOKEN.finditer(text, position):
        item = Item(token[0], *token.span())
        if item.text in _OPENING:
            opened, depth = opened if depth else item, depth + 1
        elif item.text in _CLOSING:
            if (depth := depth - 1) < 0:
                return
            if not depth:
                if not (skipping or text.startswith(b"[[", opened.start)):
                    yield opened._replace(end=item.end)
                skipping = False
        elif not depth and not item.text.lstrip().startswith(b"#"):
            skipping = item.text in _ATTRIBUTES
            if not skipping:
                yield item


def _outside_angles(items: Iterator[Item]) -> Iterator[Item]:
    """Template arguments shrink to their closing >."""
    depth = 0
    for item in items:
        if item.text == b"requires":  # what follows may compare, with a < that nothing closes
            yield from items
        elif item.text == b"<":
            depth += 1
        else:
            depth = 0 if item.text == b";" else max(0, depth - (item.text == b">"))
            if not depth:
                yield item
