"""Times attention beside FlashMLA, and the indexer beside DeepGEMM, on the same data. Checks each, and writes a CSV.

As in a model, other work comes between two calls: a read of 100 MB, whose own time is taken off. Attention's `error`
is the norm of its difference from double precision, over the result's. The indexer's is the share of the exact picks
that it misses. Both count the rounding of the cache, and are from the last few queries.
"""

import argparse
import csv
import ctypes
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import deep_gemm
import flash_mla
import torch
from entrants import native
from measure import elapsed_us
from torch import Tensor

CELLS, PICKS, CHECKED = 204800, 2048, 4
KEY_TYPES = {"f16": 1, "q8_0": 8}
# No clusters, dependent launch or warpgroups, and 99 KB of shared memory.
FLAGS = {"ggml-topk": 0, "ggml-topk-portable": 27}

# A contender's name, its cache, its call, and the most error that it may have.
Entry = tuple[str, str, Callable[[], Tensor], float]


class SparseCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "keys", "values", "weights", "picks", "result")),
        *((name, ctypes.c_void_p) for name in ("scratch", "stream")),
        *((name, ctypes.c_int32) for name in ("queries", "heads", "kv_heads", "cells", "k", "key_size", "value_size")),
        *((name, ctypes.c_int32) for name in ("block_size", "key_type", "q_type", "flags")),
        ("scale", ctypes.c_float),
    )


def ours(library: Path, op: str, output: Tensor, **fields: Tensor | float | None) -> Tensor:
    function = ctypes.CDLL(str(library))[op]
    function.restype = ctypes.c_int64
    fields |= {"scratch": torch.empty(32_000_000, dtype=torch.uint8), "stream": torch.cuda.current_stream().cuda_stream}
    numbers = {name: value.data_ptr() if isinstance(value, Tensor) else value for name, value in fields.items()}
    assert function(ctypes.byref(SparseCall(**numbers))) >= 0
    return output


def stored(rows: Tensor, cache: str) -> Tensor:
    if cache == "f16":
        return rows.half()
    blocks = rows.view(-1, 32)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).half()
    return torch.cat([scales.view(torch.int8), (blocks / scales).round().clamp(-127, 127).to(torch.int8)], 1)


def in_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(-1) / 448
    return (rows / scales[..., None]).to(torch.float8_e4m3fn), scales


def drifting_picks(queries: int, blocks: int, k: int, correlation: float) -> Tensor:
    """The best of scores that drift from query to query. At 0.96, neighbours share 70% of their picks."""
    scores = torch.randn(queries, blocks)
    for query in range(1, queries):
        scores[query] = correlation * scores[query - 1] + (1 - correlation**2) ** 0.5 * scores[query]
    return scores.topk(k).indices.sort().values.int()


@dataclass
class Attention:
    queries: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    block_size: int
    correlation: float

    def prepare(self) -> None:
        self.q = torch.randn(self.queries, self.heads, self.key_size).bfloat16().float()
        self.keys = torch.randn(CELLS, self.kv_heads, self.key_size)
        self.values = torch.randn_like(self.keys) if self.kv_heads > 1 else None
        self.picks = drifting_picks(self.queries, CELLS // self.block_size, PICKS // self.block_size, self.correlation)
        self.scale = self.key_size**-0.5

    def entries(self, library: Path) -> Iterator[Entry]:
        for cache, dtype in (("f16", torch.bfloat16), ("f16", torch.float32), ("q8_0", torch.float32)):
            result = torch.empty(self.queries, self.heads, self.value_size, dtype=dtype)
            sizes = ("queries", "heads", "kv_heads", "key_size", "value_size", "block_size", "picks", "scale")
            fields = {name: getattr(self, name) for name in sizes} | {"cells": CELLS, "k": self.picks.shape[1]}
            fields |= {"q": self.q.to(dtype), "q_type": 2 * (dtype == torch.bfloat16), "result": result}
            fields |= {"keys": stored(self.keys, cache), "key_type": KEY_TYPES[cache]}
            fields["values"] = None if self.values is None else stored(self.values, cache)
            for name, flags in FLAGS.items():
                call = partial(ours, library, "attend", result, flags=flags, **fields)
                yield name, f"{cache}, {str(dtype)[6:]} q", call, 0.01
        if self.kv_heads == 1:
            operands = self.q.bfloat16(), self.keys.bfloat16(), self.picks[:, None], self.scale
            peer = partial(flash_mla.flash_mla_sparse_fwd, *operands, use_legacy=True, return_log2_lse=False)
            yield "flash-mla", "bf16, bfloat16 q", lambda: peer()[0], 0.01

    def error(self, result: Tensor) -> float:
        cells = (self.picks[-CHECKED:, :, None] * self.block_size + torch.arange(self.block_size)).flatten(1)
        keys = self.keys[cells].double()
        values = keys[..., : self.value_size] if self.values is None else self.values[cells].double()
        q = self.q[-CHECKED:].double().unflatten(1, (self.kv_heads, -1))
        weights = (self.scale * torch.einsum("qghd,qcgd->qghc", q, keys)).softmax(-1)
        exact = torch.einsum("qghc,qcgd->qghd", weights, values).flatten(1, 2)
        return float((result[-CHECKED:] - exact).norm() / exact.norm())


@dataclass
class Indexer:
    queries: int
    heads: int
    skewed: bool

    def prepare(self) -> None:
        self.q, self.weights = torch.randn(self.queries, self.heads, 128), torch.randn(self.queries, self.heads)
        self.keys = torch.randn(CELLS, 128)
        if self.skewed:
            self.keys = (self.keys + 2 * torch.randn(128)) * torch.randn(128).exp()

    def entries(self, library: Path) -> Iterator[Entry]:
        picks = torch.empty(self.queries, PICKS, dtype=torch.int32)
        fields = {name: getattr(self, name) for name in ("q", "weights", "queries", "heads")}
        fields |= {"cells": CELLS, "k": PICKS, "picks": picks}
        for cache, key_type in KEY_TYPES.items():
            fields |= {"keys": stored(self.keys, cache), "key_type": key_type}
            for name, flags in FLAGS.items():
                yield name, cache, partial(ours, library, "indexer", picks, flags=flags, **fields), 0.1

        # No peer's top-k is as quick as ours, so DeepGEMM's scores get that.
        def select(score: Callable[[], Tensor]) -> Tensor:
            assert native(library, "any_order", 0)(score()[:, :CELLS], picks, torch.empty(32_000_000 // 4)) >= 0
            return picks

        (q, q_scales), (keys, key_scales) = in_fp8(self.q), in_fp8(self.keys)
        weights, ends = self.weights * q_scales, torch.full((self.queries, 1), CELLS, dtype=torch.int32)
        whole = partial(deep_gemm.fp8_mqa_logits, q, (keys, key_scales), weights, 0 * ends[:, 0], ends[:, 0])
        yield "deep-gemm", "fp8", partial(select, whole), 0.5
        if self.queries <= 8:
            # A page has 64 keys, and then their scales.
            pages = torch.cat([part.view(CELLS // 64, -1).view(torch.uint8) for part in (keys, key_scales)], 1)
            together = min(self.queries, 2)
            table = torch.arange(len(pages), dtype=torch.int32).repeat(self.queries // together, 1)
            ends = ends.view(-1, together)
            schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, 64, deep_gemm.get_num_sms())
            operands = q.unflatten(0, (-1, together)), pages.view(-1, 64, 1, 132), weights, ends, table, schedule, CELLS
            yield "deep-gemm-paged", "fp8", partial(select, partial(deep_gemm.fp8_paged_mqa_logits, *operands)), 0.5

    def error(self, picks: Tensor) -> float:
        dots = self.q[-CHECKED:].double() @ self.keys.double().T
        scores = (self.weights[-CHECKED:, :, None] * dots.relu()).sum(1)
        missed = scores.gather(1, picks[-CHECKED:].long()) < scores.topk(PICKS).values[:, -1:]
        assert (picks.sort().values.diff() > 0).all(), "a pick comes twice"
        return float(missed.float().mean())


CASES: dict[str, Attention | Indexer] = {
    "attention 512 x 128": Attention(512, 128, 1, 576, 512, 1, 0),
    "attention 512 x 128, shared picks": Attention(512, 128, 1, 576, 512, 1, 0.96),
    "attention 512 x 64, shared picks": Attention(512, 64, 1, 576, 512, 1, 0.96),
    "attention 1 x 128": Attention(1, 128, 1, 576, 512, 1, 0),
    "attention Qwen 2048 x 24": Attention(2048, 24, 2, 256, 256, 4, 0),
    "attention Qwen 2048 x 24, shared picks": Attention(2048, 24, 2, 256, 256, 4, 0.96),
    "indexer 512 x 64": Indexer(512, 64, False),
    "indexer 512 x 64, skewed keys": Indexer(512, 64, True),
    "indexer 1 x 64": Indexer(1, 64, False),
    "indexer 1 x 64, skewed keys": Indexer(1, 64, True),
    "indexer 4 x 64": Indexer(4, 64, False),
}


def between_other_work(call: Callable[[], Tensor | None]) -> tuple[float, Tensor | None]:
    other, graph, calls = torch.ones(25_000_000), torch.cuda.CUDAGraph(), 8
    result = call()
    other.sum()
    # Under long load the card lowers its clock, which would favour whoever comes first.
    torch.cuda.synchronize()
    time.sleep(0.25)
    graph.capture_begin(capture_error_mode="relaxed")
    for _ in range(calls):
        other.sum()
        result = call()
    graph.capture_end()
    if result is not None:
        result.fill_(-1)
    return elapsed_us(graph, 9) / calls, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="the ours.so that bench/sparse built")
    parser.add_argument("--csv", type=Path, default=Path("sparse.csv"))
    parser.add_argument("--cases", default="", metavar="REGEX", help="time only the cases that match")
    options = parser.parse_args()

    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.manual_seed(0)
    other_us, _ = between_other_work(lambda: None)
    with options.csv.open("w", newline="", buffering=1) as output:
        table = csv.writer(output, lineterminator="\n")
        table.writerow(["case", "contender", "cache", "us", "error"])
        for title in filter(partial(re.search, options.cases), CASES):
            case = CASES[title]
            case.prepare()
            for name, cache, call, most_error in case.entries(options.library.resolve()):
                us, result = between_other_work(call)
                assert result is not None
                row = [title, name, cache, f"{us - other_us:.1f}", f"{(error := case.error(result)):.1e}"]
                print(*row, sep=" | ", flush=True)
                assert error <= most_error
                table.writerow(row)


if __name__ == "__main__":
    main()
