"""whole.py CSV SVG: draws the README's chart of memory and speed against context, from bench/context's rows."""

import csv
import sys

import matplotlib.pyplot as plt

# A title, and the CSV's column.
PANELS = [
    ("the GPU's memory, MiB", "gpu_mib"),
    ("prompt, tokens a second", "prompt"),
    ("generation, tokens a second", "generation"),
]
# By the side, and whether its cache is on the host.
LINES = {
    ("upstream", False): ("upstream", "#e69f00"),
    ("ours", False): ("patched", "#0072b2"),
    ("ours", True): ("patched, -nkvo", "#009e73"),
}

source, output = sys.argv[1:]
with open(source, newline="") as file:
    rows = list(csv.DictReader(file))

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ggml-topk", "font.size": 9})
figure, panels = plt.subplots(1, len(PANELS), figsize=(9, 3), layout="constrained")
for (title, column), axes in zip(PANELS, panels, strict=True):
    for key, (label, colour) in LINES.items():
        line = [row for row in rows if (row["side"], row["host_cache_mib"] != "0") == key]
        depths, values = [int(row["depth"]) / 1024 for row in line], [float(row[column]) for row in line]
        axes.plot(depths, values, marker=".", color=colour, label=label)
    axes.set(title=title, xlabel="tokens of context", xlim=0, ylim=(0, axes.get_ylim()[1] * 1.05))
    axes.xaxis.set_major_formatter("{x:.0f}K")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
panels[-1].legend(frameon=False, loc="lower right")
figure.suptitle("A whole Qwen3.8 Flash Next on an H100, with its experts on the CPU")
figure.savefig(output, metadata={"Date": None})
