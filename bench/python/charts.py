"""The benchmarks' charts, as SVG."""

import math
from html import escape

Points = dict[str, tuple[float, float]]


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f"<text x='{x:.1f}' y='{y:.1f}' text-anchor='{anchor}'>{escape(content)}</text>"


def picture(width: int, height: int, parts: list[str]) -> str:
    opening = (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' "
        "font-family='sans-serif' font-size='13'><rect width='100%' height='100%' fill='white'/>"
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def ratio_chart(title: str, bars: dict[str, float]) -> str:
    unit = 330 / max(bars.values())
    parts = [text(10, 22, title)]
    for row, (name, ratio) in enumerate(bars.items()):
        top, width = 40 + 28 * row, unit * ratio
        parts += [
            text(390, top + 15, name, "end"),
            f"<rect x='400' y='{top}' width='{width:.1f}' height='20' fill='#0072b2'/>",
            text(406 + width, top + 15, f"{ratio:.2f}x"),
        ]
    parts.append(f"<path d='M{400 + unit:.1f} 34 v{28 * len(bars) + 4}' stroke='#d55e00'/>")
    return picture(800, 50 + 28 * len(bars), parts)


def error_chart(panels: dict[str, Points]) -> str:
    """Error, on a log scale, against bits per value. Labels stand in a column, set apart."""
    parts, left = [], 60
    for index, (title, points) in enumerate(panels.items()):
        parts.append(f"<g transform='translate({480 * (index % 2)} {440 * (index // 2)})'>")
        logs = {name: math.log10(max(error, 1e-12)) for name, (_, error) in points.items()}
        low, high = math.floor(min(logs.values())), math.floor(max(logs.values())) + 1
        decade = 340 / (high - low)
        parts += [
            text(left, 22, f"{title}: attention error"),
            text(left + 85, 420, "bits a value"),
        ]
        for power in range(low, high + 1):
            y = 40 + decade * (high - power)
            parts.append(f"<path d='M{left} {y:.1f} h400' stroke='#e4e4e4'/>")
            parts.append(text(left - 6, y + 4, f"1e{power}", "end"))
        parts += [text(left + 80 * (bits - 2), 398, str(bits), "middle") for bits in range(2, 6)]
        label_y = 0.0
        for name in sorted(points, key=logs.__getitem__, reverse=True):
            x, y = left + 80 * (points[name][0] - 2), 40 + decade * (high - logs[name])
            label_y = max(y, label_y + 14)
            label_x = max(x + 20, left + 235)
            color = "#d55e00" if name.startswith("KvCache") else "#0072b2"
            parts += [
                f"<circle cx='{x:.1f}' cy='{y:.1f}' r='4' fill='{color}'/>",
                f"<path d='M{x:.1f} {y:.1f} L{label_x:.1f} {label_y:.1f}' stroke='#8886'/>",
                text(label_x + 3, label_y + 4, name),
            ]
        parts.append("</g>")
    return picture(20 + 480 * min(2, len(panels)), 440 * math.ceil(len(panels) / 2), parts)


def line_chart(panels: dict[str, dict[str, dict[int, float]]], axis: str, ours: str) -> str:
    """Panels side by side, each with named lines from zero up. `ours` is drawn in its own color."""
    parts, left, width, bottom = [], 50, 250, 300
    for index, (title, lines) in enumerate(panels.items()):
        xs = list(next(iter(lines.values())))
        most = max(y for line in lines.values() for y in line.values())
        across, up = width / max(xs), 260 / most
        step = min(s * 10**p for p in range(-3, 6) for s in (1, 2, 5) if s * 10**p >= most / 6)
        parts += [f"<g transform='translate({480 * index} 0)'>", text(left, 22, title)]
        parts.append(text(left + width / 2, bottom + 38, axis, "middle"))
        parts += [text(left + x * across, bottom + 18, f"{x:,}", "middle") for x in xs]
        for tick in range(int(most / step) + 1):
            y = bottom - tick * step * up
            parts.append(f"<path d='M{left} {y:.1f} h{width}' stroke='#e4e4e4'/>")
            parts.append(text(left - 6, y + 4, f"{tick * step:g}", "end"))
        label_y = bottom + 14.0
        for name, line in sorted(lines.items(), key=lambda item: item[1][xs[-1]]):
            label_y = min(bottom - line[xs[-1]] * up, label_y - 14)
            points = " ".join(f"{left + x * across:.1f},{bottom - line[x] * up:.1f}" for x in xs)
            color = "#d55e00" if name == ours else "#0072b2"
            parts += [
                f"<polyline points='{points}' fill='none' stroke='{color}' stroke-width='2'/>",
                text(left + width + 8, label_y + 4, name),
            ]
        parts.append("</g>")
    return picture(480 * len(panels), bottom + 50, parts)
