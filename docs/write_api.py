"""Writes api.md from the docstrings: `python docs/write_api.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import unpadded as up

PAGE = Path(__file__).with_name("api.md")
FIRST = ("scan", "compile", "CompiledStep", "explain", "check", "generate", "beam_search", "Ragged")
INTRODUCTION = """\
# API reference

This page is made from the docstrings, by `python docs/write_api.py`. A shape such as
`[batch, steps*, features]` has a `*` on each ragged axis. Paddle's names are in [fluid](fluid.md).
"""


def page() -> str:
    parts = [INTRODUCTION]
    for module in (up, up.nn, up.data):
        parts.append(f"## {module.__name__}\n")
        others = sorted({*module.__all__} - {*FIRST}, key=lambda name: (name[0].isupper(), name))
        for name in (name for name in (*FIRST, *others) if name in module.__all__):
            if _is_ours(value := getattr(module, name)):
                parts += _entries(name, value)
    return "\n".join(parts)


def _is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith("unpadded")


def _is_private(function: Any) -> bool:
    return ":meta private:" in (function.__doc__ or "")


def _entries(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}\n"
    if not inspect.isclass(value) or (_is_ours(value.__init__) and not _is_private(value.__init__)):
        yield f"```text\n{_signature(name, value)}\n```\n"
    yield _markdown(value)
    for key, member in vars(value).items() if inspect.isclass(value) else ():
        member = getattr(member, "fget", getattr(member, "__func__", member))
        is_public = key == "__call__" or not key.startswith(("_", "extra_repr"))
        if is_public and inspect.isfunction(member) and not _is_private(member):
            is_property = isinstance(vars(value)[key], property)
            title = f"{name}.{key}" if is_property else _signature(f"{name}.{key}", member)
            yield f"**`{' '.join(title.split())}`**\n"
            if member.__doc__:
                yield _markdown(member)


def _signature(name: str, value: Any) -> str:
    given = inspect.signature(value).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in given if p.name not in ("self", "cls")]
    text = name + re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(plain)))
    return textwrap.fill(text, 100, subsequent_indent=" " * (len(name) + 1))


def _markdown(value: Any) -> str:
    """Examples are fenced, and Google's `Args:` and `Raises:` become lists."""
    paragraphs = []
    for paragraph in inspect.cleandoc(value.__doc__).split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if paragraph.startswith(">>>"):
            paragraph = f"```text\n{paragraph}\n```"
        elif heading in ("Args:", "Raises:", "Attributes:"):
            items = re.sub(r"(?m)^    (\S[^:]*):", r"- `\1`:", body).replace("\n      ", "\n")
            paragraph = f"{heading}\n\n{items}"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
