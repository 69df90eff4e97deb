"""Times ggml-topk's draft and sampler beside their peers, on the same logits, checks every result, and writes a CSV.

`us` is a call among back-to-back calls in a graph, as in measure.py. `call_us` is a lone call with no graph, the
wait for it, and the copy of its result to the host.
"""

import argparse
import csv
import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cases import Case
from entrants import NOT_APPLICABLE, Contender, Promise, Run, native
from measure import SCRATCH_BYTES, Arena, elapsed_us

VOCABULARY = 151936


@dataclass(frozen=True)
class Stages:
    top_k: int
    top_p: float = 0.95
    min_p: float = 0.05
    penalised: int = 64


SETTINGS = {
    "top-k 40": Stages(40),
    "top-k 1000": Stages(1000),
    "min-p": Stages(0, top_p=1),
    "top-p": Stages(0, min_p=0),
    "temperature": Stages(0, top_p=1, min_p=0),
    "2048 penalised": Stages(40, penalised=2048),
    "8192 penalised": Stages(40, penalised=8192),
}
CASES = [("draft", "k 8", rows, Stages(8)) for rows in (1, 15)] + [
    ("sample", name, rows, stages) for rows in (1, 64) for name, stages in SETTINGS.items()
]

# A contender's name, `us` and `call_us`.
Figure = tuple[str, float, float | None]


def on_device(arena: Arena, call: Callable[[torch.Tensor], object]) -> float:
    call(arena.inputs[0])
    graph, calls = torch.cuda.CUDAGraph(), max(32, len(arena.inputs))
    graph.capture_begin(capture_error_mode="relaxed")
    for n in range(calls):
        call(arena.inputs[n % len(arena.inputs)])
    graph.capture_end()
    return elapsed_us(graph, 15) / calls


def ours(command: Path, op: str, case: Case, stages: Stages, file: Path, backend: str) -> Figure:
    """The command checks its own results."""
    table = file.with_suffix(".csv")
    shape = f"{case.rows}x{case.cols}x{stages.top_k}"
    options = ["--backend", backend, "--op", op, "--shape", shape, "--data", str(file), "--csv", str(table)]
    options += ["--top-p", str(stages.top_p), "--min-p", str(stages.min_p), "--penalties", str(stages.penalised)]
    subprocess.run([command, "bench", *options], check=True, stdout=subprocess.DEVNULL)
    (row,) = csv.DictReader(table.read_text().splitlines())
    return "ggml-topk" if backend == "cuda" else "ggml-topk-cpu", float(row["us"]), float(row["call_us"])


def torch_draft(arena: Arena) -> Figure:
    """It is spared the division by the temperature."""

    def draft(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs, ids = torch.log_softmax(logits, dim=1).topk(arena.case.k)
        return logprobs, ids

    times = []
    for _ in range(15):
        start = time.perf_counter()
        logprobs, ids = (result.cpu() for result in draft(arena.inputs[0]))
        times.append(1e6 * (time.perf_counter() - start))
    exact = torch.log_softmax(arena.inputs[0].double(), dim=1).topk(arena.case.k)
    assert ids.equal(exact.indices.cpu()) and (logprobs - exact.values.cpu()).abs().max() < 2e-5
    return "torch", on_device(arena, draft), statistics.median(times)


def assert_may_survive(arena: Arena, tokens: torch.Tensor, stages: Stages) -> None:
    """The peers draw with generators of their own, so a token is held only to the filters, with room for penalties."""
    logits = arena.inputs[0]
    drawn = logits.gather(1, tokens.cuda().long()[:, None])
    better = logits > drawn
    assert stages.top_k == 0 or (better.sum(dim=1) < stages.top_k + stages.penalised).all(), "outside top-k"
    assert ((logits.softmax(dim=1) * better).sum(dim=1) < stages.top_p + 0.02).all(), "outside top-p"
    if stages.top_k == 0:
        assert ((drawn[:, 0] - logits.amax(dim=1)).exp() >= 0.9 * stages.min_p).all(), "outside min-p"


def flashinfer_sample(arena: Arena, stages: Stages, libraries: Path) -> Figure:
    def queue(run: Run, tokens: torch.Tensor, logits: torch.Tensor) -> None:
        assert run(logits, tokens, arena.scratch) >= 0

    library, times = libraries / "flashinfer-sampling.so", []
    ctypes.CDLL(str(library)).set_stages(stages.top_k, ctypes.c_float(stages.top_p), ctypes.c_float(stages.min_p))
    for setting in range(4):
        run = native(library, "sample", setting)
        tokens = torch.full((arena.case.rows, 1), -1, dtype=torch.int32, device="cuda")
        arena.scratch[: 1 << 18] = 0
        if run(arena.inputs[0], tokens, arena.scratch) != NOT_APPLICABLE:
            times.append(on_device(arena, partial(queue, run, tokens)))
            assert_may_survive(arena, tokens.flatten(), stages)
    return "flashinfer", min(times), None


def llama_sample(arena: Arena, stages: Stages, program: Path, file: Path, device: str) -> Figure:
    upstream = os.environ | {"GGML_TOPK_DISABLE": "1"}
    settings = map(str, (stages.top_k, stages.top_p, stages.min_p, stages.penalised))
    us, *tokens = subprocess.check_output([program, device, file, *settings], env=upstream).split()
    assert_may_survive(arena, torch.tensor([int(token) for token in tokens]), stages)
    return "llama.cpp-cpu" if device == "host" else "llama.cpp-backend", float(us), None


def figures(op: str, arena: Arena, stages: Stages, libraries: Path, file: Path, cpu: bool) -> Iterator[Figure]:
    for backend in ("cuda", "cpu") if cpu else ("cuda",):
        yield ours(libraries / "ggml-topk", op, arena.case, stages, file, backend)
    reads = {str(n): native(libraries / "floor.so", "read_floor", n) for n in range(16)}
    floor = arena.best(Contender("floor", Promise.MAXIMUM, reads))
    assert floor
    yield "floor", floor.us, None
    if op == "draft":
        yield torch_draft(arena)
    else:
        yield flashinfer_sample(arena, stages, libraries)
        for device in ("CUDA0", "host") if cpu else ("CUDA0",):
            yield llama_sample(arena, stages, libraries / "llama-sampler", file, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", type=Path, help="the folder that bench/sampling built")
    parser.add_argument("--csv", type=Path, default=Path("sampling.csv"))
    parser.add_argument("--spread", type=float, default=1, help="of the normal logits; 0.001 is flat")
    parser.add_argument("--no-cpu", dest="cpu", action="store_false", help="time only the GPU's contenders")
    options = parser.parse_args()

    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.manual_seed(0)
    scratch = torch.empty(SCRATCH_BYTES // 4, device="cuda")
    with options.csv.open("w", newline="", buffering=1) as output, tempfile.TemporaryDirectory() as folder:
        table = csv.writer(output, lineterminator="\n")
        table.writerow(["op", "contender", "rows", "cols", "setting", "us", "call_us"])
        for op, setting, rows, stages in CASES:
            logits, file = options.spread * torch.randn(rows, VOCABULARY, device="cuda"), Path(folder) / "logits.npy"
            np.save(file, logits.cpu().numpy())
            arena = Arena(Case(rows, VOCABULARY, max(stages.top_k, 1), "normal"), logits, scratch)
            for name, us, call_us in figures(op, arena, stages, options.libraries.resolve(), file, options.cpu):
                row = [op, name, rows, VOCABULARY, setting, f"{us:.2f}", f"{call_us:.1f}" if call_us else ""]
                table.writerow(row)
                print(*row, flush=True)


if __name__ == "__main__":
    main()
