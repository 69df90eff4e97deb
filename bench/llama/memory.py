"""memory.py CSV SVG: draws the README's chart of the GPU's memory against context, from topk-memory's rows."""

import csv
import sys

import matplotlib.pyplot as plt

SIDES = {"upstream": ("upstream", "#e69f00"), "ours": ("patched", "#0072b2"), "nkvo": ("patched, -nkvo", "#009e73")}

source, output = sys.argv[1:]
with open(source, newline="") as file:
    rows = list(csv.DictReader(file))

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ggml-topk", "font.size": 9})
figure, panels = plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
for cache, axes in zip(["f16", "q8_0"], panels, strict=True):
    for side, (label, colour) in SIDES.items():
        line = [row for row in rows if (row["cache"], row["side"]) == (cache, side)]
        depths, sizes = ([int(row[column]) / 1024 for row in line] for column in ["depth", "gpu_mib"])
        axes.plot(depths, sizes, marker=".", color=colour, label=label)
    axes.set(title=f"{cache} cache", xlabel="tokens of context")
    axes.xaxis.set_major_formatter("{x:.0f}K")
    axes.spines[["top", "right"]].set_visible(False)
panels[0].set(ylabel="GiB reserved on the GPU", ylim=0)
panels[0].legend(frameon=False)
figure.suptitle("Qwen3.8 Flash Next, with its experts on the CPU")
figure.savefig(output, metadata={"Date": None})
