"""Putting one section's results on the page, and leaving the others' as they are."""

import re
from pathlib import Path

from benchmarks.report import chart
from benchmarks.report.regions import read_region, with_region
from benchmarks.report.table import Table

DOCS = Path(__file__).resolve().parents[2] / "docs"
_NO_LOSSES = "None among the cases measured."


def publish(section: str, table: Table, caption: str, docs: Path = DOCS) -> None:
    path = docs / "performance.md"
    text = path.read_text(encoding="utf-8")
    figures = table.markdown(with_targets=False)
    text = with_region(text, section, f"{figures}\n\n<sub>{caption}</sub>\n")
    text = with_region(text, "losses", _merged_losses(text, section, table))
    path.write_text(text, encoding="utf-8")
    if table.bars:
        chart.draw(docs / "performance.svg", section, table.bars)


def _merged_losses(text: str, section: str, table: Table) -> str:
    """Each line opens with a link to its section, which tells whose it is."""
    links = _links(text)
    old = read_region(text, "losses").splitlines()
    lines = []
    for name, link in links.items():
        if name == section:
            lines += [f"- {link}: {loss}" for loss in table.losses()]
        else:
            lines += [line for line in old if line.startswith(f"- {link}:")]
    return ("\n".join(lines) or _NO_LOSSES) + "\n"


def _links(text: str) -> dict[str, str]:
    """For each region, a link to the heading above it."""
    links, heading = {}, ""
    for found_heading, region in re.findall(r"^(?:#+ (.+)|<!-- begin (.+) -->)$", text, re.M):
        heading = found_heading or heading
        if region:
            anchor = re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
            if (link := f"[{heading}](#{anchor})") in links.values():
                raise ValueError(f"The region {region} needs a heading of its own, for its losses.")
            links[region] = link
    return links
