"""Who is timed, and the settings that each may choose from."""

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import torch

NOT_APPLICABLE = -1
PORTABLE = 3  # GGML_TOPK_FLAG_NO_CLUSTERS | GGML_TOPK_FLAG_NO_DEPENDENT_LAUNCH
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

# Queues one top-k of the scores into the indices, with the scratch. Returns as `contenders/contender.h` says.
Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], int]


class Promise(Enum):
    """What a contender's result is held to."""

    MAXIMUM = auto()  # the floor selects nothing
    VALUES = auto()  # distinct indices of the k largest values
    SET = auto()  # and the lowest index wins a tie
    ASCENDING = auto()  # and they come in index order


@dataclass(frozen=True)
class Contender:
    name: str
    promise: Promise
    settings: dict[str, Run]
    index_type: torch.dtype = torch.int32


class Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("input", "indices", "scratch")),
        ("scratch_size", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("row_bytes", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("rows", "cols", "k", "type", "setting")),
    )


def native(library: Path, symbol: str, setting: int) -> Run:
    function = ctypes.CDLL(str(library.resolve()))[symbol]
    function.restype = ctypes.c_int64

    def run(scores: torch.Tensor, indices: torch.Tensor, scratch: torch.Tensor) -> int:
        buffers = (scores.data_ptr(), indices.data_ptr(), scratch.data_ptr(), scratch.nbytes)
        shape = (scores.stride(0) * scores.element_size(), *scores.shape, indices.shape[1], TYPES[scores.dtype])
        return int(function(ctypes.byref(Call(*buffers, torch.cuda.current_stream().cuda_stream, *shape, setting))))

    return run


def torch_topk(scores: torch.Tensor, indices: torch.Tensor, scratch: torch.Tensor) -> int:
    values = scratch[: indices.numel()].view(indices.shape)
    torch.cuda.reset_peak_memory_stats()
    torch.topk(scores, indices.shape[1], sorted=False, out=(values, indices))
    return int(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())


def contenders(folder: Path) -> list[Contender]:
    def of(library: str, symbol: str, settings: Iterable[int] = (0,)) -> dict[str, Run]:
        return {f"{library}:{n}": native(folder / f"{library}.so", symbol, n) for n in settings}

    bounds = (256, 4096, 8192, 1 << 21)
    return [
        Contender("ggml-topk", Promise.SET, of("ours", "any_order")),
        Contender("ggml-topk-index", Promise.ASCENDING, of("ours", "index_order")),
        Contender("ggml-topk-portable", Promise.SET, of("ours", "any_order", [PORTABLE])),
        Contender("ggml-topk-index-portable", Promise.ASCENDING, of("ours", "index_order", [PORTABLE])),
        Contender("floor", Promise.MAXIMUM, of("floor", "read_floor", range(16))),
        Contender("ggml-1.0.0", Promise.VALUES, of("ggml", "top_k") | of("ggml-cccl-3.5", "top_k")),
        Contender("cub-ties", Promise.SET, of("cub-3.6", "ties", bounds)),
        Contender("cub-batched", Promise.VALUES, of("cub-3.5", "batched", bounds) | of("cub-3.6", "batched", bounds)),
        Contender("cub-loop", Promise.VALUES, of("cub-3.5", "loop")),
        Contender("flashinfer-radix", Promise.VALUES, of("flashinfer", "radix", range(2))),
        Contender("flashinfer-ties", Promise.SET, of("flashinfer", "ties")),
        Contender("flashinfer-cluster", Promise.VALUES, of("flashinfer", "cluster", range(8))),
        Contender("torch", Promise.VALUES, {"topk": torch_topk}, torch.int64),
    ]
