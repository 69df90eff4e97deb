"""Times generated sparse-attention models in llama.cpp at several depths, patched and not, in ABBA order."""

import argparse
import csv
import math
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise, product
from pathlib import Path

from llama import Llama, Session

# llama.cpp builds its graph anew every 256 cells. A round spans that many, unless that takes more steps than these.
ROUND_TOKENS, ROUND_STEPS = 256, 8
# The steps after a restore that pool the whole cache, and then reserve memory again.
SETTLING_STEPS = 2
# The first steps of a new shape build the graph and capture it.
WARM_STEPS = 3
# A cache is filled with few picks, which is quicker and leaves a state of the same form.
FILLING_TOP_K, FILLING_BATCH = 32, 512
# A card's clock moves by a few percent from step to step, so the median profile of these is kept.
PROFILES = 5
KERNELS_SHOWN = 14
COLUMNS = ["model", "cache", "depth", "tokens", "side", "tokens_a_second", "gpu_us_a_layer", "buffer_mib", "pinned_mib"]


@dataclass
class Figures:
    """One side's results. The dictionaries are by the tokens of a step, and `seconds` has each round's mean step."""

    buffers: tuple[float, ...]
    seconds: dict[int, list[float]] = field(default_factory=dict)
    kernels: dict[int, Counter[str]] = field(default_factory=dict)

    def speed(self, tokens: int) -> float:
        return tokens / statistics.median(self.seconds[tokens])

    def gpu_time(self, tokens: int) -> str:
        return f"{self.kernels[tokens].total() / 1000:.0f}" if tokens in self.kernels else ""


@dataclass
class Cache:
    """Keeps a session within `room` cells of the depth that `state` holds."""

    session: Session
    state: Path | None
    room: int
    left: int = 0

    def make_room(self, tokens: int) -> None:
        if tokens > self.left:
            self.session.restore(self.state)
            for _ in range(SETTLING_STEPS):
                self.session.step(1)
            self.left = self.room - SETTLING_STEPS
        self.left -= tokens

    def timed_step(self, tokens: int) -> float:
        self.make_room(tokens)
        start = time.perf_counter()
        self.session.step(tokens)
        return time.perf_counter() - start


def kernel_times(cache: Cache, tokens: int, layers: int) -> Counter[str]:
    """Nanoseconds a layer of each kernel and copy, from CUPTI. Time in which kernels overlap counts for the earlier."""
    from torch.profiler import ProfilerActivity, profile

    steps = max(1, 8 // tokens)
    cache.make_room(steps * tokens)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            cache.session.step(tokens)
    events = [event for event in profiler.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    times: Counter[str] = Counter()
    busy_until = 0
    for start, end, name in sorted((event.start_ns(), event.end_ns(), event.name()) for event in events):
        times[name] += max(0, end - max(start, busy_until)) // (steps * layers)
        busy_until = max(busy_until, end)
    return times


def choose(side: str) -> None:
    os.environ["GGML_TOPK_DISABLE"] = str(int(side == "upstream"))


def measure(caches: dict[str, Cache], tokens: int, options: argparse.Namespace, sides: dict[str, Figures]) -> None:
    """The sides take turns at every step, since a host's speed drifts by more than they differ in a short context."""
    warm_steps = WARM_STEPS if options.device != "CPU" or tokens == 1 else 0
    steps = min(math.ceil(ROUND_TOKENS / tokens), ROUND_STEPS)
    for side in caches:
        sides[side].seconds[tokens] = [0.0] * options.rounds
    for step in range(-warm_steps, options.rounds * steps):
        # ABBA BAAB and so on, so that neither side is always first to build a graph.
        for side in sorted(caches, reverse=step.bit_count() % 2 == 1):
            choose(side)
            seconds = caches[side].timed_step(tokens)
            if step >= 0:
                sides[side].seconds[tokens][step // steps] += seconds / steps
    for side in caches if options.kernels else ():
        choose(side)
        profiles = [kernel_times(caches[side], tokens, options.layers) for _ in range(PROFILES)]
        sides[side].kernels[tokens] = sorted(profiles, key=Counter.total)[PROFILES // 2]


def filled_states(llama: Llama, model: Path, kind: str, depths: list[int]) -> dict[int, Path]:
    """A saved cache for each depth but 0."""
    states = {depth: model.with_suffix(f".{kind}.{depth}.state") for depth in sorted(depths) if depth}
    if not all(state.exists() for state in states.values()):
        choose("ours")
        with llama.model(model, FILLING_TOP_K) as loaded, loaded.session(kind, max(depths), FILLING_BATCH) as session:
            for done, depth in pairwise([0, *states]):
                for start in range(done, depth, FILLING_BATCH):
                    session.step(min(FILLING_BATCH, depth - start))
                session.save(states[depth])
    return states


def show(title: str, sides: dict[str, Figures], steps: list[int]) -> None:
    print(f"{title}: tokens a second in steps of {', '.join(map(str, steps))}; MiB of compute buffer, and pinned")
    for side, figures in sides.items():
        numbers = [*map(figures.speed, steps), *figures.buffers]
        print(f"  {side:9}" + "".join(f"{number:10.1f}" for number in numbers))
    print(f"  {'ratio':9}" + "".join(f"{sides['ours'].speed(n) / sides['upstream'].speed(n):10.2f}" for n in steps))
    for side, figures in sides.items():
        for tokens, kernels in figures.kernels.items():
            print(f"  {side}, steps of {tokens}: {figures.gpu_time(tokens)} us of GPU time a layer")
            for name, nanoseconds in kernels.most_common(KERNELS_SHOWN):
                print(f"    {nanoseconds / 1000:10.1f}  {name[:110]}")
    sys.stdout.flush()


def compare(
    llama: Llama, path: Path, kind: str, options: argparse.Namespace
) -> Iterator[tuple[int, dict[str, Figures]]]:
    """Each depth, with each side's figures."""
    states = filled_states(llama, path, kind, options.depths)
    batch = max(512, *options.tokens)
    with llama.model(path, cpu_experts=options.cpu_moe) as model:
        for depth in options.depths:
            room, caches, sides = max(batch + SETTLING_STEPS, depth // 100), {}, {}
            with ExitStack() as sessions:
                for side in ("ours", "upstream"):
                    choose(side)
                    session = sessions.enter_context(model.session(kind, depth + room, batch))
                    caches[side], sides[side] = Cache(session, states.get(depth), room), Figures(session.buffers())
                for tokens in options.tokens:
                    measure(caches, tokens, options, sides)
            show(f"{path.stem}, {kind}, {depth} cells", sides, options.tokens)
            yield depth, sides


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/context LLAMA_LIBRARIES", description=__doc__)
    parser.add_argument("backends", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("folder", type=Path, help=argparse.SUPPRESS)
    models = ["deepseek32", "deepseek4", "qwen4exp"]
    parser.add_argument("--models", nargs="+", choices=[*models, "qwen3.8"], default=models)
    parser.add_argument("--layers", type=int, default=4, help="the whole qwen3.8 has 48, and takes 36 GB")
    parser.add_argument("--cpu-moe", action="store_true", help="keeps the experts on the CPU")
    parser.add_argument("--caches", nargs="+", choices=["f16", "q8_0"], default=["f16", "q8_0"])
    parser.add_argument("--depths", nargs="+", type=int, default=[4096, 204800], help="cells in the cache")
    parser.add_argument("--tokens", nargs="+", type=int, default=[512, 1], help="in one step")
    parser.add_argument("--rounds", type=int, default=8, help="a figure is their median")
    parser.add_argument("--device", default="CUDA0")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--narrowing", type=int, choices=[1, 2, 4, 8], default=1, help="divides widths and heads")
    parser.add_argument("--kernels", action="store_true", help="also GPU time by kernel, which needs torch")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    llama = Llama(options.folder / "llama-bench.so", options.backends, options.device, options.threads)
    with open(options.folder / "context.csv", "w", newline="", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(COLUMNS)
        for name, kind in product(options.models, options.caches):
            path = options.folder / f"{name}-{options.narrowing}-{options.layers}.gguf"
            if not path.exists():
                llama.write_model(name, options.narrowing, options.layers, path)
            for depth, sides in compare(llama, path, kind, options):
                for tokens, (side, figures) in product(options.tokens, sides.items()):
                    numbers = [f"{figures.speed(tokens):.1f}", figures.gpu_time(tokens), *map(round, figures.buffers)]
                    table.writerow([name, kind, depth, tokens, side, *numbers])


if __name__ == "__main__":
    main()
