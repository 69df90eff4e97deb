"""Breaks the kernels on purpose, in a copy of the checkout, and shows that the tests notice: faults.py COPY.

The copy is built once, with every fault behind a switch that the environment throws.
"""

import os
import subprocess
import sys
from pathlib import Path

# What goes wrong, a piece of a kernel, and what takes its place, in which PLANTED says whether this fault is on.
FAULTS = [
    (
        "of equal cells, the last lane's wins",
        "warp_ballot(leads) & lanes_below()",
        "(PLANTED ? warp_ballot(leads) >> lane_index() >> 1 : {})",
    ),
    ("NaN ties with -inf", "value != value ? NAN_KEY", "{} + PLANTED"),
    ("-0 ranks below +0", "bits & SIGN ? 0 - bits", "{} - (PLANTED && bits == SIGN)"),
    ("a barrier is left out", "block_sync(); // the warps' bounds", "if (!PLANTED) {}"),
    ("a bin's last cell falls into the next", "if (left > count)", "if (left + PLANTED > count)"),
    (
        "one cell too many is compared pairwise",
        "count <= FEW) return compare_pairwise",
        "count <= FEW + PLANTED) return compare_pairwise",
    ),
    ("a negative length is unsigned", ": array[row], 0))", ": array[row], PLANTED ? INT32_MIN : 0))"),
    (
        "the width is taken for the stride",
        "return i64(row) * strides[0];",
        "return i64(row) * (PLANTED ? i64(call.cols * sizeof(Cell)) : strides[0]);",
    ),
    ("the merge takes its parts on trust", "warp_ballot(highest > selection.threshold)", "{} && !PLANTED"),
    ("a threshold that was too high is kept", "count >= wanted || threshold == EVERY_CELL", "{} || PLANTED"),
    (
        "the end of a slot keeps the scratch's garbage",
        "place < slot; place += block_size()",
        "place < (PLANTED ? count : slot); place += block_size()",
    ),
    (
        "a length is read before the wait",
        "early ? load_early(array + row)",
        "early && !PLANTED ? load_early(array + row)",
    ),
    ("a long nucleus forgets min-p", "weight == DRAW_MASS && min_p_bin < block_size()", "{} && !PLANTED"),
    ("quick masses are trusted", "return u64(float(total) * QUICK_ERROR", "if (PLANTED) return 0; {}"),
    ("draft counts a repeated vector", "terms += i < count ? own : 0", "terms += i < count || PLANTED ? own : 0"),
    (
        "min-p drops the token on its bound",
        "rank >= settings.min_p_threshold(top)",
        "rank >= settings.min_p_threshold(top) + (Rank(PLANTED) << 32)",
    ),
]
SWITCH = '#include <stdlib.h>\nstatic const int planted = atoi(getenv("PLANTED") ? getenv("PLANTED") : "0");\n'
# The quickest come first.
TESTS = [
    ["--test", "crowds"],
    ["--test", "emulator", "every_arm_is_exact_at_width_32"],
    ["--test", "sampling"],
    ["--test", "conformance", "emu32"],
]
HANG_SECONDS = 900


def plant(number: int, name: str, old: str, new: str) -> None:
    texts = {path: path.read_text() for path in Path("kernels").rglob("*.h")}
    found = [path for path, text in texts.items() for _ in range(text.count(old))]
    if len(found) != 1:
        sys.exit(f"the kernels have {len(found)} places for the fault `{name}`: mend it in {__file__}")
    new = new.replace("{}", old).replace("PLANTED", f"(planted == {number})")
    found[0].write_text(texts[found[0]].replace(old, new))


def passes(test: list[str], number: int) -> bool:
    command = ["timeout", str(HANG_SECONDS), "cargo", "test", "--features", "emu", *test]
    return subprocess.run(command, env=os.environ | {"PLANTED": str(number)}, capture_output=True).returncode == 0


os.chdir(sys.argv[1])
for number, fault in enumerate(FAULTS, 1):
    plant(number, *fault)
with Path("kernels/platform/emu.h").open("a") as platform:
    platform.write(SWITCH)
for test in TESTS:
    subprocess.run(["cargo", "test", "--features", "emu", "--no-run", *test], check=True)

catchers = []
for number, (name, *_) in enumerate(FAULTS, 1):
    catchers.append(next((test for test in TESTS if not passes(test, number)), None))
    print(f"{name}: {'caught by ' + ' '.join(catchers[-1][1:]) if catchers[-1] else 'NOT CAUGHT'}", flush=True)
for test in TESTS:
    if test in catchers and not passes(test, 0):
        sys.exit(f"{' '.join(test)} fails with no fault switched on")
sys.exit(None in catchers)
