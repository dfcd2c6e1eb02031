"""An identification formula as MathML, which browsers draw without a script."""

import json
import re
from xml.etree.ElementTree import Element, tostring

from markupsafe import Markup

VERDICT = " is identifiable: "
MOST_NAMES = 8  # in one list; the page's tooltip has them all

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_NAMES = rf'(?:{_QUOTED}|do\((?:{_QUOTED}|[^()"])*\)|[^()"{{}}])*'
_TOKEN = re.compile(rf"(?:P|Q\d+)\({_NAMES}\)|sum_\{{{_NAMES}\}}|, for any value of .*|where|[][()/=1]")
_IN_LIST = re.compile(rf"""do\(|[),|]|(?:{_QUOTED}|[^\s",|()'][^",|()']*)'*""")
_VERDICT = re.compile(rf"(P\({_NAMES}\)){VERDICT}(.*)", re.DOTALL)


def is_formula(identification: str) -> bool:
    return bool(_VERDICT.fullmatch(identification))


def typeset(identification: str) -> Markup:
    """One equation for each line. The names are text nodes, which the serialiser escapes."""
    found = _VERDICT.fullmatch(identification)
    assert found is not None
    lines = (_term(_TOKEN.findall(line)[::-1]) for line in f"{found[1]} = {found[2]}".split("\n"))
    return Markup("".join(tostring(_node("math", each, display="block"), encoding="unicode") for each in lines))


def _term(tokens: list[str]) -> Element:
    """Up to its closing bracket. `tokens` is a stack."""
    before: list[Element] = []
    factors: list[Element] = []
    while tokens and (token := tokens.pop()) not in "])":
        if token == "/":
            factors = [_node("mfrac", _node("mrow", *factors), _factor(tokens.pop(), tokens))]
        elif token in ("=", "where"):
            before, factors = [*before, *factors, _text("mo", "=") if token == "=" else _words("where")], []
        else:
            factors += [_node("mspace", width="0.2em")] * bool(factors) + [_factor(token, tokens)]
    return _node("mrow", *before, *factors)


def _factor(token: str, tokens: list[str]) -> Element:
    if token == "(":
        return _term(tokens)
    if token == "[":
        return _node("mrow", _text("mo", "["), _term(tokens), _text("mo", "]"))
    if token == "1":
        return _text("mn", token)
    if token.startswith(","):
        return _node("mrow", _words(", for any value of"), _names(token.removeprefix(", for any value of ")))
    if token.startswith("sum_"):
        return _node("munder", _text("mo", "∑"), _names(token[5:-1]))
    head, _, names = token.partition("(")
    symbol = _node("msub", _text("mi", "Q"), _text("mn", head[1:])) if head[1:] else _text("mi", head)
    return _node("mrow", symbol, _mark("("), _names(names[:-1]), _mark(")"))


def _names(text: str) -> Element:
    parts, listed = list[Element](), 0
    for token in (each.strip() for each in _IN_LIST.findall(text)):
        if token in ("do(", ")", "|"):
            parts, listed = [*parts, *[_text("mi", "do")] * (token == "do("), _mark(token[-1])], 0
        elif token == ",":
            parts += [_mark(",")] * (listed <= MOST_NAMES)
        elif (listed := listed + 1) <= MOST_NAMES:
            name = token.rstrip("'")
            spelt = json.loads(name) if name.startswith('"') else name
            parts.append(_text("mi", spelt + "\N{PRIME}" * (len(token) - len(name))))
        elif listed == MOST_NAMES + 1:
            parts.append(_text("mi", "…"))
    return _node("mrow", *parts)


def _words(text: str) -> Element:
    return _text("mtext", f"{text}\N{NO-BREAK SPACE}")


def _mark(text: str) -> Element:
    gaps = {"lspace": "0.25em", "rspace": "0.25em"} if text == "|" else {}
    return _text("mo", text, stretchy="false", **gaps)


def _text(tag: str, text: str, **attributes: str) -> Element:
    (element := Element(tag, attributes)).text = text
    return element


def _node(tag: str, *children: Element, **attributes: str) -> Element:
    (element := Element(tag, attributes)).extend(children)
    return element
