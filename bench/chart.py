"""chart.py top-k|context|whole CSV SVG: draws a chart of the docs. The first is from bench/run's CSV, and the others
are from bench/context's."""

import csv
import sys
from collections import defaultdict
from statistics import geometric_mean

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import ScalarFormatter

Rows = list[dict[str, str]]

BLUE, ORANGE, GREEN = "#0072b2", "#e69f00", "#009e73"
MODELS = {"deepseek32": "DeepSeek V3.2", "deepseek4": "DeepSeek V4", "qwen4exp": "Qwen4"}
# The titles of the CSV's columns.
SPEEDS = {"prompt": "prompt, tokens a second", "generation": "generation, tokens a second"}


def where(rows: Rows, **wanted: str) -> Rows:
    return [row for row in rows if wanted.items() <= row.items()]


def top_k(rows: Rows) -> None:
    """Each shape's time beside the fastest peer's. It also prints the geometric means."""
    times: dict[str, dict[str, float]] = defaultdict(dict)
    for row in where(rows, data="normal"):
        shape = f"{int(row['rows']):,} \N{MULTIPLICATION SIGN} {int(row['cols']):,}, k = {row['k']}"
        times[row["contender"]][shape] = float(row["us"])
    shapes, places = list(times["ggml-topk"]), range(len(times["ggml-topk"]))
    peers = [us for name, us in times.items() if not name.startswith(("ggml-topk", "floor"))]
    best_peer = [min(us[shape] for us in peers if shape in us) for shape in shapes]
    floor, ours, ggml = ([times[name][shape] for shape in shapes] for name in ("floor", "ggml-topk", "ggml-1.0.0"))
    speedups = {}
    for name in sorted(name for name in times if name.startswith("ggml-topk")):
        speedups[name] = ratios = [peer / times[name][shape] for shape, peer in zip(shapes, best_peer, strict=True)]
        print(f"{name}: {geometric_mean(ratios):.2f}x the fastest peer, and {min(ratios):.2f}x at worst")

    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    axes.hlines(places, floor, ggml, color="#dddddd", zorder=0)
    axes.scatter(floor, places, label="reading the input once", marker="|", color="#555555")
    axes.scatter(ours, places, label="ggml-topk", color=BLUE, s=50, zorder=2)
    axes.scatter(best_peer, places, label="fastest peer on that shape", marker="D", color=ORANGE, s=25)
    axes.scatter(ggml, places, label="ggml 1.0.0", marker="x", color="#777777")
    axes.set_yticks(places, shapes)
    axes.invert_yaxis()
    axes.set(xscale="log", xlabel="microseconds a call, f32, any order (lower is better)")
    axes.xaxis.set_major_formatter(ScalarFormatter())

    gains = axes.secondary_yaxis("right", ylabel="ggml-topk's speed over the fastest peer's")
    gains.set_yticks(places, [f"{gain:.1f}\N{MULTIPLICATION SIGN}" for gain in speedups["ggml-topk"]])
    for side in (axes, gains):
        side.tick_params(axis="y", length=0)
        side.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)


def against_depth(axes: Axes, column: str, lines: dict[str, tuple[Rows, str]]) -> None:
    """Each line has a label, its rows and a colour."""
    for label, (line, colour) in lines.items():
        depths, values = [int(row["depth"]) / 1024 for row in line], [float(row[column]) for row in line]
        axes.plot(depths, values, marker=".", color=colour, label=label)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.xaxis.set_major_formatter("{x:.0f}K")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)


def context(rows: Rows) -> None:
    """Speed and memory of each model with an f16 cache."""
    titles = SPEEDS | {"compute_mib": "compute buffer, MiB"}
    figure, grid = plt.subplots(len(MODELS), len(titles), figsize=(9, 6), sharex=True, layout="constrained")
    for (model, name), panels in zip(MODELS.items(), grid, strict=True):
        panels[0].set_ylabel(name, fontweight="bold")
        ours, upstream = (where(rows, model=model, cache="f16", side=side) for side in ("ours", "upstream"))
        for column, axes, top in zip(titles, panels, grid[0], strict=True):
            against_depth(axes, column, {"patched": (ours, BLUE), "not patched": (upstream, ORANGE)})
            top.set_title(titles[column])
    figure.supxlabel("tokens of context", fontsize=9)
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)


def whole(rows: Rows) -> None:
    """Memory and speed of one model, also with its cache on the host."""
    titles = {"gpu_mib": "the GPU's memory, MiB"} | SPEEDS
    upstream, ours = (where(rows, side=side, host_cache_mib="0") for side in ("upstream", "ours"))
    on_host = [row for row in where(rows, side="ours") if row not in ours]
    lines = {"upstream": (upstream, ORANGE), "patched": (ours, BLUE), "patched, -nkvo": (on_host, GREEN)}
    figure, panels = plt.subplots(1, len(titles), figsize=(9, 3), layout="constrained")
    for column, axes in zip(titles, panels, strict=True):
        against_depth(axes, column, lines)
        axes.set(title=titles[column], xlabel="tokens of context", xlim=0)
    panels[-1].legend(frameon=False, loc="lower right")
    figure.suptitle("A whole Qwen3.8 Flash Next on an H100, with its experts on the CPU")


chart, source, output = sys.argv[1:]
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ggml-topk", "font.size": 9})
with open(source, newline="") as file:
    {"top-k": top_k, "context": context, "whole": whole}[chart](list(csv.DictReader(file)))
plt.savefig(output, metadata={"Date": None})
