"""Draw the workloads: `python -m benchmarks --json | python -m benchmarks.chart > docs/performance.svg`."""

import json
import sys
from html import escape
from typing import Any

from benchmarks.suites.workloads import PEERS

LEFT, FULL, ROW = 120, 440, 46
OURS, PEER = "#2563eb", "#9ca3af"


def _bar(y: float, share: float, colour: str) -> str:
    width = share * FULL
    return (
        f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="15" fill="{colour}"/>'
        f'<text x="{LEFT + width - 5:.0f}" y="{y + 12}" text-anchor="end" fill="white">{share:.0%}</text>'
    )


def draw(report: dict[str, Any]) -> str:
    shares = {figure["name"]: figure["share"] for figure in report["figures"]}
    bottom = 40 + ROW * len(PEERS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 600 {bottom + 30}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="22" font-size="14" font-weight="bold">Tokens a second, as a share of the card\'s limit</text>',
        f'<path d="M{LEFT + FULL} 34V{bottom - 8}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{LEFT + FULL}" y="28" text-anchor="middle">limit</text>',
    ]
    for index, (name, (peer, limit, _)) in enumerate(PEERS.items()):
        y = 40 + ROW * index
        parts += [
            f'<text x="10" y="{y + 20}">{name}</text>',
            _bar(y, shares[name], OURS),
            _bar(y + 17, peer / limit, PEER),
        ]
    for x, colour, label in ((LEFT, OURS, f"modeling, {report['ceilings']['card']}"), (400, PEER, "mini-SGLang, H200")):
        parts.append(f'<rect x="{x}" y="{bottom + 3}" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="{bottom + 13}">{escape(label)}</text>')
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(draw(json.load(sys.stdin)))
