"""Times generated sparse-attention models in llama.cpp at several depths, patched and not, in ABBA order."""

import argparse
import ctypes
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

LAYERS = 4
SINGLE_TOKENS = 32
# The first steps of a new shape build the graph and capture it.
WARM_TOKENS = 4
PREFILLS = 2
# A cache is filled with few picks, which is quicker and leaves a state of the same form.
FILLING_TOP_K = 32
KERNELS_SHOWN = 12


class Llama:
    """The functions of bench.h."""

    def __init__(self, library: Path, backends: Path) -> None:
        self.library = ctypes.CDLL(str(library))
        self.library.bench_open.restype = ctypes.c_void_p
        self.library.bench_buffer.restype = ctypes.c_double
        self.library.bench_start(bytes(backends))

    def run(self, name: str, *arguments: object) -> None:
        function = getattr(self.library, f"bench_{name}")
        function.restype = ctypes.c_bool
        if not function(*arguments):
            sys.exit(f"bench_{name} failed")

    @contextmanager
    def session(self, model: Path, device: str, cache: str, *numbers: int) -> Iterator[ctypes.c_void_p]:
        session = ctypes.c_void_p(self.library.bench_open(bytes(model), device.encode(), cache.encode(), *numbers))
        if not session:
            sys.exit(f"{model} did not start on {device}")
        yield session
        self.library.bench_close(session)


@dataclass
class Figures:
    """One side's results. The dictionaries are by the tokens of a step."""

    seconds: dict[int, list[float]] = field(default_factory=dict)
    kernels: dict[int, dict[str, float]] = field(default_factory=dict)
    buffers: tuple[float, ...] = ()

    def speed(self, tokens: int) -> float:
        return tokens / statistics.median(self.seconds[tokens])


def kernel_times(llama: Llama, session: ctypes.c_void_p, tokens: int, steps: int) -> dict[str, float]:
    """Microseconds a layer of each kernel and copy, from CUPTI."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            llama.run("step", session, tokens)
    return {event.key: event.device_time_total / steps / LAYERS for event in profiler.key_averages()}


def measure(llama: Llama, session: ctypes.c_void_p, state: Path, options: argparse.Namespace, figures: Figures) -> None:
    def timed(tokens: int) -> None:
        start = time.perf_counter()
        llama.run("step", session, tokens)
        figures.seconds.setdefault(tokens, []).append(time.perf_counter() - start)

    figures.buffers = tuple(llama.library.bench_buffer(session, on_host) for on_host in (False, True))
    # A GPU's first batch loads its kernels.
    if options.device != "CPU":
        llama.run("step", session, options.batch)
    for _ in range(PREFILLS):
        llama.run("restore", session, bytes(state))
        timed(options.batch)
    if options.kernels:
        llama.run("restore", session, bytes(state))
        figures.kernels[options.batch] = kernel_times(llama, session, options.batch, 1)

    llama.run("restore", session, bytes(state))
    for _ in range(WARM_TOKENS):
        llama.run("step", session, 1)
    for _ in range(SINGLE_TOKENS):
        timed(1)
    if options.kernels:
        figures.kernels[1] = kernel_times(llama, session, 1, SINGLE_TOKENS)


def compare(llama: Llama, model: Path, cache: str, depth: int, options: argparse.Namespace) -> dict[str, Figures]:
    cells = depth + max(options.batch, WARM_TOKENS + 2 * SINGLE_TOKENS)
    state = model.with_suffix(f".{cache}.{depth}.state")
    os.environ["GGML_TOPK_DISABLE"] = "0"
    if not state.exists():
        with llama.session(model, options.device, cache, cells, 512, FILLING_TOP_K, options.threads) as session:
            for done in range(0, depth, 512):
                llama.run("step", session, min(512, depth - done))
            llama.run("save", session, bytes(state))

    sides = {"ours": Figures(), "upstream": Figures()}
    for side in ("ours", "upstream", "upstream", "ours"):
        os.environ["GGML_TOPK_DISABLE"] = str(int(side == "upstream"))
        with llama.session(model, options.device, cache, cells, options.batch, 0, options.threads) as session:
            measure(llama, session, state, options, sides[side])
    return sides


def show(title: str, sides: dict[str, Figures], batch: int) -> None:
    print(f"{title}: tokens a second at batch {batch} and 1; MiB of compute buffer, and pinned")
    for side, figures in sides.items():
        buffers = "".join(f"{size:8.0f}" for size in figures.buffers)
        print(f"  {side:9}{figures.speed(batch):10.1f}{figures.speed(1):10.1f}{buffers}")
    print(
        f"  {'ratio':9}" + "".join(f"{sides['ours'].speed(n) / sides['upstream'].speed(n):10.2f}" for n in (batch, 1))
    )
    for side, figures in sides.items():
        for tokens, kernels in figures.kernels.items():
            print(f"  {side}, batch {tokens}: {sum(kernels.values()):.0f} us of GPU time a layer")
            for name, microseconds in Counter(kernels).most_common(KERNELS_SHOWN):
                print(f"    {microseconds:10.1f}  {name[:90]}")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/context LLAMA_LIBRARIES", description=__doc__)
    parser.add_argument("backends", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("folder", type=Path, help=argparse.SUPPRESS)
    architectures = ["deepseek32", "deepseek4", "qwen4exp"]
    parser.add_argument("--models", nargs="+", choices=architectures, default=architectures)
    parser.add_argument("--caches", nargs="+", choices=["f16", "q8_0"], default=["f16", "q8_0"])
    parser.add_argument("--depths", nargs="+", type=int, default=[4096, 204800], help="cells in the cache, from 1")
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--device", default="CUDA0")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--narrowing", type=int, choices=[1, 2, 4, 8], default=1, help="divides widths and heads")
    parser.add_argument("--kernels", action="store_true", help="also GPU time by kernel, which needs torch")
    options = parser.parse_args()

    llama = Llama(options.folder / "llama-bench.so", options.backends)
    for architecture, cache in product(options.models, options.caches):
        model = options.folder / f"{architecture}-{options.narrowing}.gguf"
        if not model.exists():
            llama.run("write_model", architecture.encode(), options.narrowing, bytes(model))
        speeds: dict[str, list[float]] = {}
        for depth in options.depths:
            sides = compare(llama, model, cache, depth, options)
            show(f"{architecture}, {cache}, {depth} cells", sides, options.batch)
            for side, figures in sides.items():
                speeds.setdefault(side, []).append(figures.speed(1))
        if len(options.depths) > 1:
            kept = ", ".join(f"{side} {decode[-1] / decode[0]:.0%}" for side, decode in speeds.items())
            print(f"{architecture}, {cache}: of its decode at the first depth, the last keeps: {kept}")


if __name__ == "__main__":
    main()
