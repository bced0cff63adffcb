"""HTML in which text stays text: whatever is not `Html` is escaped."""

import base64
import html
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any

# Even markup that slipped through could neither run nor fetch anything.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Html(str):
    """Markup, as opposed to text."""


def join(children: Iterable[Any]) -> Html:
    return Html("".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children))


def tag(name: str, /, *children: Any, **attributes: str) -> Html:
    """`class_` stands for `class`."""
    opening = name + "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    return Html(f"<{opening}>" if name in ("img", "meta", "link") else f"<{opening}>{join(children)}</{name}>")


def picture(svg: bytes, description: str) -> Html:
    return tag("img", src=f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", alt=description)


def table(rows: Sequence[Sequence[Any]]) -> Html:
    """The first row is the heading."""
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in rows[0])))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows[1:]))
    return tag("div", tag("table", head, body), class_="scroll")


def section(title: str, *children: Any) -> Html:
    return tag("section", tag("h2", title), *children)


def document(title: str, body: Iterable[Any], refresh_seconds: int | None = None) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", **{"http-equiv": "Content-Security-Policy"}, content=_POLICY),
        tag("meta", **{"http-equiv": "refresh"}, content=str(refresh_seconds)) if refresh_seconds else "",
        tag("title", title),
        tag("style", Html(files(__package__).joinpath("report.css").read_text("utf-8"))),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", *head), tag("body", *body), lang="en") + "\n"
