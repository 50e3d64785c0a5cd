"""Draws docs/performance.svg from the first table in docs/performance.md."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, DECADE, ROW, TOP = 290, 215, 24, 34  # Pixels.
STYLE = """text{font:13px system-ui,sans-serif;fill:#57606a}line{stroke:#8c959f55}rect{fill:#2f81f7}
@media(prefers-color-scheme:dark){text{fill:#adbac7}}"""


def x_of(ratio):
    return LEFT + DECADE * math.log10(ratio)


def main():
    table = re.search(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    rows = [line.strip("|").split("|") for line in table.splitlines()[2:]]
    bars = [(row[0].rpartition(",")[0].replace("`", "").strip(), float(row[-1])) for row in rows]
    bottom = TOP + ROW * len(bars)
    shapes = [f'<text x="{LEFT}" y="16">Times better than Ray, on a logarithmic scale</text>']
    for tick in (1, 3, 10, 30, 100):
        x = round(x_of(tick))
        shapes.append(f'<line x1="{x}" x2="{x}" y1="{TOP - 6}" y2="{bottom}"/>')
        shapes.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{tick}</text>')
    for at, (name, ratio) in enumerate(sorted(bars, key=lambda bar: -bar[1])):
        y, end = TOP + ROW * at, round(x_of(ratio))
        shapes.append(f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>')
        shapes.append(f'<rect x="{LEFT}" y="{y}" width="{end - LEFT}" height="17" rx="2"/>')
        shapes.append(f'<text x="{end + 6}" y="{y + 13}">{ratio:g}</text>')
    size = f'viewBox="0 0 780 {bottom + 26}" width="780"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', f"<style>{STYLE}</style>"]
    (DOCS / "performance.svg").write_text("\n".join([*lines, *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
