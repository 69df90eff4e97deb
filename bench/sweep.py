"""Times each number of src/tuning.rs against a smaller and a larger one, on the shapes whose plan that changes.

Build the command with `--features tuning`. A ratio below 1 means that the other number is faster on this card.
"""

import argparse
import csv
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

ROWS = [1, 4, 16, 32, 48, 64, 132, 264, 1024]
COLS = [256, 512, 4096, 8192, 12288, 20480, 65536, 200000]
KS = [8, 40, 512, 2048, 6000, 20000]
SELECTIONS = [f"{rows}x{cols}x{k}" for rows in ROWS for cols in COLS for k in KS if k < cols and rows * cols < 1 << 26]
# The op and the shapes that the numbers with each prefix steer.
GRIDS = {
    "logits": ("draft", [f"{rows}x{cols}x8" for rows in (1, 8) for cols in (6000, 9000, 12000, 16000, 32000)]),
    "sample": ("sample", [f"{rows}x151936x{k}" for rows in (1, 8) for k in (20, 40, 100)]),
    "indexer": ("indexer", [f"{rows}x{cols}x2048" for rows in (1, 8, 512) for cols in (16384, 200000)]),
    "attend": ("attend", [f"{rows}x32768x2048" for rows in (1, 2, 4, 16, 70)]),
    "": ("topk", SELECTIONS),
}
# These plans are printed whole, so a shape whose plan is unchanged can be left out of the ratios.
PRINTED = {"topk", "draft"}


def bench(command: str, op: str, shapes: list[str], setting: dict[str, str]) -> list[tuple[str, float, str]]:
    """The shape, the microseconds and the plans of each line of the benchmark."""
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "times.csv")
        arguments = [command, "bench", "--op", op, "--shape", ",".join(shapes), "--csv", str(table)]
        environment = os.environ | setting | {"GGML_TOPK_LOG": "1"}
        log = set(
            subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True).stderr.split("\n")
        )
        lines = list(csv.DictReader(table.open()))
    return [
        (
            "{rows}x{cols}x{k}".format_map(line),
            float(line["us"]),
            str(sorted(plan for plan in log if re.search(r" {rows}x{cols} \S+ k={k} ".format_map(line), plan))),
        )
        for line in lines
    ]


def main() -> None:
    source = (Path(__file__).parent.parent / "src/tuning.rs").read_text()
    # A value that is no plain number fails here, and is not skipped.
    fields = re.findall(r"(?m)^    (\w+): (\w+) = (.+),$", source)
    numbers = {name: (kind, float(value)) for name, kind, value in fields}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", help="the path of ggml-topk")
    parser.add_argument("names", nargs="*", help="the numbers to sweep; all of them by default")
    parser.add_argument("--shape", action="append", help="ROWSxCOLSxK, in place of the grid")
    arguments = parser.parse_args()

    baselines: dict[str, list[tuple[str, float, str]]] = {}
    print("number,value,shapes,mean ratio,best ratio,best shape,worst ratio,worst shape")
    for name in arguments.names or numbers:
        op, grid = next(grid for prefix, grid in GRIDS.items() if name.startswith(prefix))
        shapes, (kind, fitted) = arguments.shape or grid, numbers[name]
        if op not in baselines:
            baselines[op] = bench(arguments.command, op, shapes, {})
        for scaled in (fitted / 1.5, fitted * 1.5):
            value = str(round(scaled, 3) if kind == "f64" else max(round(scaled), 1))
            pairs = zip(
                baselines[op], bench(arguments.command, op, shapes, {f"GGML_TOPK_TUNE_{name}": value}), strict=True
            )
            ratios = sorted((new[1] / old[1], new[0]) for old, new in pairs if op not in PRINTED or old[2] != new[2])
            if not ratios:
                print(f"{name},{value},0,,,,,")
                continue
            mean, (best, worst) = statistics.geometric_mean(ratio for ratio, _ in ratios), (ratios[0], ratios[-1])
            print(
                f"{name},{value},{len(ratios)},{mean:.2f},{best[0]:.2f},{best[1]},{worst[0]:.2f},{worst[1]}", flush=True
            )


if __name__ == "__main__":
    main()
