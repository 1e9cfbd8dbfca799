#!/usr/bin/env python3
"""Draws the prefills in a file from `compare_fla.py --json` as an SVG, for light and dark pages."""

from __future__ import annotations

import argparse
import itertools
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

LABEL_WIDTH, BAR_WIDTH, NOTE_WIDTH = 132, 190, 118
COLUMN_WIDTH = LABEL_WIDTH + BAR_WIDTH + NOTE_WIDTH
TOP, ROW_HEIGHT, BAR_HEIGHT, MARGIN = 58, 18, 11, 8
LABEL_LETTERS = 18


@dataclass(frozen=True)
class Bar:
    heads: str
    lengths: str
    time_us: float
    speedup: float


def lengths_label(lengths: list[int]) -> str:
    """Equal neighbours are joined, as in 8x1024+7."""
    runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
    return "+".join(f"{count}x{length}" if count > 1 else str(length) for count, length in runs)


def read_bar(case: dict[str, Any], kernel: str) -> Bar:
    """A case that either side failed keeps its row, with a speedup of NaN."""
    heads = f"{case['key_heads']}/{case['value_heads']} heads"
    if (case["key_dim"], case["value_dim"]) != (128, 128):
        heads += f" of {case['key_dim']} x {case['value_dim']}"
    lengths = lengths_label(case["lengths"])
    if len(lengths) > LABEL_LETTERS:
        lengths = f"{sum(case['lengths'])} in {len(case['lengths'])}"
    time_us = case["recurd"].get(kernel, {}).get("time_us") or math.nan
    return Bar(heads, lengths, time_us, (case.get("fla_us") or math.nan) / time_us)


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


def draw(cases: list[dict[str, Any]], kernel: str) -> str:
    prefills = [case for case in cases if case["mode"] != "decode"]
    bars = [read_bar(case, kernel) for case in prefills]
    speedups = [bar.speedup for bar in bars if not math.isnan(bar.speedup)]
    if not speedups:
        raise ValueError(f'no prefill has both a time of FLA\'s and one of the kernel "{kernel}"')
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

    devices = (case["recurd"].get(kernel, {}).get("device_name") for case in prefills)
    title = f"Prefill speedup over flash-linear-attention, {next(filter(None, devices), 'one GPU')}"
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
    parser.add_argument("--kernel", default="auto", help="which of our timed kernels to draw")
    arguments = parser.parse_args()
    try:
        cases = json.loads(arguments.figures.read_bytes())["cases"]
        arguments.chart.write_text(draw(cases, arguments.kernel), encoding="utf-8")
    except (KeyError, TypeError):
        sys.exit(f"prefill_chart.py: {arguments.figures} is not from compare_fla.py --json")
    except ValueError as error:
        sys.exit(f"prefill_chart.py: {arguments.figures}: {error}")
    except OSError as error:
        sys.exit(f"prefill_chart.py: {error}")


if __name__ == "__main__":
    main()
