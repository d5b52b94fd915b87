"""Turns round times into Markdown tables and a plot."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

# In microseconds, by contender and then by shape.
Times = dict[str, dict[str, list[float]]]
FLOOR = "floor"


def markdown(rows: list[list[str]]) -> str:
    head, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---", *["---:"] * (len(head) - 1)], *body])


def figure(value_us: float) -> str:
    return f"{value_us:.1f}" if value_us < 100 else f"{value_us:.0f}"


def table(times: Times, percentile: int, shapes: list[str] | None = None) -> str:
    """Each cell is a percentile of the round times, and its ratio to the first contender's."""
    first, *others = times
    shapes = shapes or list(times[first])
    value = {name: np.array([np.percentile(times[name][shape], percentile) for shape in shapes]) for name in times}
    rows = [[f"p{percentile}, µs", *shapes], [first, *map(figure, value[first])]]
    for name in others:
        rows.append([name, *(f"{figure(a)} ({a / b:.2f})" for a, b in zip(value[name], value[first], strict=True))])
    return markdown(rows)


def plot(panels: dict[str, Times], path: Path) -> None:
    plt.switch_backend("svg")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dsparkd"})
    canvas, axes = plt.subplots(len(panels), figsize=(9, 5.5), layout="constrained")
    everyone = dict.fromkeys(name for times in panels.values() for name in times)
    colors = {name: f"C{index}" for index, name in enumerate(everyone)}
    for panel, (title, times) in zip(axes, panels.items(), strict=True):
        floor = {shape: np.median(rounds) for shape, rounds in times[FLOOR].items()}
        names = [name for name in times if name != FLOOR]
        for index, name in enumerate(names):
            places = np.arange(len(floor)) + (index + 1) / (len(names) + 1) - 0.5
            ratios = [np.median(times[name][shape]) / floor[shape] for shape in floor]
            panel.bar(places, ratios, 0.9 / (len(names) + 1), label=name, color=colors[name])
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(range(len(floor)), list(floor))
        panel.set(title=title, ylabel="p50 / the floor's p50")
    canvas.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    canvas.savefig(path, metadata={"Date": None})
