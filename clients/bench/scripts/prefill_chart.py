#!/usr/bin/env python3
"""Draws the table `prefill` of `compare_peers.py --json` as an SVG, for light and dark pages."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

# There is no background, so each colour has a contrast of 4:1 or more on white and on near-black.
INK, FASTER, SLOWER = "#747d88", "#2f7fd9", "#cc5a1f"

LABEL_WIDTH, BAR_WIDTH, NOTE_WIDTH = 146, 176, 118
COLUMN_WIDTH = LABEL_WIDTH + BAR_WIDTH + NOTE_WIDTH
TOP, ROW_HEIGHT, BAR_HEIGHT, MARGIN = 58, 18, 11, 8


@dataclass(frozen=True)
class Bar:
    heads: str
    lengths: str
    time_us: float
    speedup: float


def read_bar(row: dict[str, Any]) -> Bar:
    """A case that either side failed keeps its row, with a speedup of NaN."""
    time_us = row["recurd"].get("time_us", math.nan)
    return Bar(
        f"{row['heads']} heads", row["lengths"], time_us, row.get("best_us", math.nan) / time_us
    )


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def draw_bar(bar: Bar, left: float, y: float, scale: float) -> list[str]:
    start = left + LABEL_WIDTH
    parts = [text(start - 8, y, bar.lengths, 'text-anchor="end"')]
    if math.isnan(bar.speedup):
        return [*parts, text(start + scale + 6, y, "failed")]
    colour = FASTER if bar.speedup >= 1 else SLOWER
    return [
        *parts,
        f'<rect x="{start}" y="{y - BAR_HEIGHT + 1}" width="{bar.speedup * scale:.1f}"'
        f' height="{BAR_HEIGHT}" rx="2" fill="{colour}"/>',
        text(
            start + max(bar.speedup, 1) * scale + 6, y, f"{bar.speedup:.2f}x", 'font-weight="600"'
        ),
        text(left + COLUMN_WIDTH - 16, y, f"{bar.time_us:,.0f} µs", 'text-anchor="end"'),
    ]


def draw_group(bars: list[Bar], left: float, top: float, scale: float) -> list[str]:
    parts = [text(left, top + ROW_HEIGHT - 4, bars[0].heads, 'font-weight="600"')]
    for row, bar in enumerate(bars, start=2):
        parts += draw_bar(bar, left, top + row * ROW_HEIGHT - 4, scale)
    parity = f"M{left + LABEL_WIDTH + scale:.1f} {top + ROW_HEIGHT}v{len(bars) * ROW_HEIGHT + 2}"
    return [*parts, f'<path d="{parity}" stroke="currentColor" stroke-dasharray="3 2"/>']


def draw(figures: dict[str, Any]) -> str:
    bars = [read_bar(row) for row in figures["tables"]["prefill"]]
    speedups = [bar.speedup for bar in bars if not math.isnan(bar.speedup)]
    if not speedups:
        raise ValueError("no prefill has both a time of recurd's and one of a peer's")
    scale = BAR_WIDTH / max(1, *speedups)
    groups: dict[str, list[Bar]] = {}
    for bar in bars:
        groups.setdefault(bar.heads, []).append(bar)

    parts: list[str] = []
    bottoms = [TOP, TOP]
    half = (len(bars) + 1.5 * len(groups)) * ROW_HEIGHT / 2
    for group in groups.values():
        height = (len(group) + 1) * ROW_HEIGHT + ROW_HEIGHT // 2
        column = int(bottoms[0] - TOP + height / 2 > half or bottoms[1] > TOP)
        parts += draw_group(group, MARGIN + column * COLUMN_WIDTH, bottoms[column], scale)
        bottoms[column] += height

    title = (
        f"The gated delta rule's prefill: speedup over each row's best peer, {figures['device']}"
    )
    summary = (
        f"Geometric mean {statistics.geometric_mean(speedups):.2f}x, least {min(speedups):.2f}x."
        " A row is a batch's sequence lengths; the dashed line is 1x, and the time is recurd's."
    )
    size = f"{2 * (COLUMN_WIDTH + MARGIN)} {max(bottoms)}"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" role="img" color="{INK}"'
        f' fill="{INK}" font-family="Helvetica, Arial, sans-serif" font-size="12">',
        f"<title>{escape(title)}</title>",
        text(MARGIN, 22, title, 'font-size="16" font-weight="600"'),
        text(MARGIN, 42, summary),
        *parts,
        "</svg>\n",
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the JSON file to read")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    try:
        chart = draw(json.loads(arguments.figures.read_bytes()))
        arguments.chart.write_text(chart, encoding="utf-8")
    except (KeyError, TypeError):
        sys.exit(f"prefill_chart.py: {arguments.figures} has no prefills of compare_peers.py")
    except ValueError as error:
        sys.exit(f"prefill_chart.py: {arguments.figures}: {error}")
    except OSError as error:
        sys.exit(f"prefill_chart.py: {error}")


if __name__ == "__main__":
    main()
