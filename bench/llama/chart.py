"""chart.py CSV SVG: draws the benchmarks' chart of speed and memory against context, from bench/context's f16 rows."""

import csv
import sys

import matplotlib.pyplot as plt

MODELS = {"deepseek32": "DeepSeek V3.2", "deepseek4": "DeepSeek V4", "qwen4exp": "Qwen4"}
# A title, and the CSV's column.
PANELS = [
    ("prompt, tokens a second", "prompt"),
    ("generation, tokens a second", "generation"),
    ("compute buffer, MiB", "compute_mib"),
]
SIDES = {"ours": ("patched", "#0072b2"), "upstream": ("not patched", "#e69f00")}

source, output = sys.argv[1:]
with open(source, newline="") as file:
    rows = list(csv.DictReader(file))

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ggml-topk", "font.size": 9})
figure, grid = plt.subplots(len(MODELS), len(PANELS), figsize=(9, 6), sharex=True, layout="constrained")
for (model, name), panels in zip(MODELS.items(), grid, strict=True):
    panels[0].set_ylabel(name, fontweight="bold")
    for (title, column), axes in zip(PANELS, panels, strict=True):
        for side, (label, colour) in SIDES.items():
            wanted = {"model": model, "side": side, "cache": "f16"}
            line = [row for row in rows if wanted.items() <= row.items()]
            depths, values = [int(row["depth"]) / 1024 for row in line], [float(row[column]) for row in line]
            axes.plot(depths, values, marker=".", color=colour, label=label)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.xaxis.set_major_formatter("{x:.0f}K")
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
        if axes in grid[0]:
            axes.set_title(title)
figure.supxlabel("tokens of context", fontsize=9)
figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
figure.savefig(output, metadata={"Date": None})
