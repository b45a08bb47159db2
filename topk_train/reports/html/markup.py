"""The page's building blocks. It is a tree of elements, so every string in it is text and can never become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

Content = Element | str | None


def tag(name: str, /, *children: Content, **attributes: object) -> Element:
    """Build an HTML element. Children that are None are left out.

    In an attribute's name `_` stands for `-`, and a final one is dropped, as in `class_`.
    """
    element = Element(name, {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def user_text(text: str, most: int) -> Element:
    """Cut to `most` characters, and isolated so that right-to-left text does not reorder its neighbours."""
    return tag("bdi", text if len(text) <= most else text[: most - 1] + "…")


def percent(share: float) -> str:
    return f"{share:.1%}"


def meter(share: float) -> Element:
    """Show a share from 0 to 1 as a bar with its percentage."""
    bar = tag("span", tag("span", style=f"width:{share:.1%}"), class_="bar")
    return tag("span", bar, tag("span", percent(share)), class_="meter")


def table(header: Sequence[str], rows: Iterable[Sequence[Content]], kind: str = "numbers") -> Element:
    head = tag("thead", tag("tr", *(tag("th", name) for name in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=kind), class_="scroll")


def side_by_side(*parts: Element | None) -> Element:
    return tag("div", *parts, class_="columns")


def section(key: str, title: str, note: str, *content: Content) -> Element:
    return tag("section", tag("h2", title), tag("p", note, class_="note"), *content, id=key)
