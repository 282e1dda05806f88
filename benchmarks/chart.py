"""Drawing the time that each framework adds, as an SVG."""

from collections.abc import Iterable
from html import escape

from benchmarks.measure import Row

WIDTH, LEFT, LINE = 720, 100, 22


def bar_chart(rows: Iterable[Row]) -> str:
    parts, top = [], 8
    for row in (row for row in rows if row.bars):
        title = escape(row.name.partition(":")[0])
        parts.append(f'<text x="10" y="{top + 16}" font-weight="bold">{title}: time added</text>')
        top += LINE + 4
        for name, seconds in sorted(row.bars.items(), key=lambda item: item[1]):
            length = max(1.0, (WIDTH - LEFT - 90) * seconds / max(row.bars.values()))
            colour = "#c2571a" if name == "torchere" else "#9aa3ad"
            parts += [
                f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LEFT}" y="{top}" width="{length:.0f}" height="{LINE - 5}" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6:.0f}" y="{top + 13}">{seconds * 1e6:,.0f} µs</text>',
            ]
            top += LINE
        top += 10
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top}" font-family="sans-serif" font-size="13"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
