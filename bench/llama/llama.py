"""The functions of bench.h."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


class Llama:
    def __init__(self, library: Path, backends: Path, device: str, threads: int) -> None:
        self.library, self.device, self.threads = ctypes.CDLL(str(library)), device, threads
        self.library.bench_buffer.restype = ctypes.c_double
        self.library.bench_start(bytes(backends))

    def run(self, name: str, *arguments: object) -> None:
        function = getattr(self.library, f"bench_{name}")
        function.restype = ctypes.c_bool
        if not function(*arguments):
            sys.exit(f"bench_{name} failed")

    @contextmanager
    def handle(self, kind: str, *arguments: object) -> Iterator[ctypes.c_void_p]:
        handle = ctypes.c_void_p()
        self.run(f"open_{kind}", ctypes.byref(handle), *arguments)
        yield handle
        getattr(self.library, f"bench_close_{kind}")(handle)

    def write_model(self, name: str, narrowing: int, layers: int, path: Path) -> None:
        self.run("write_model", name.encode(), narrowing, layers, bytes(path))

    @contextmanager
    def model(self, path: Path, top_k: int = 0, cpu_experts: bool = False) -> Iterator["Model"]:
        with self.handle("model", bytes(path), self.device.encode(), top_k, cpu_experts) as handle:
            yield Model(self, handle)


@dataclass
class Model:
    llama: Llama
    handle: ctypes.c_void_p

    @contextmanager
    def session(self, cache_type: str, cells: int, batch: int) -> Iterator["Session"]:
        with self.llama.handle("session", self.handle, cache_type.encode(), cells, batch, self.llama.threads) as handle:
            yield Session(self.llama, handle)


@dataclass
class Session:
    llama: Llama
    handle: ctypes.c_void_p

    def buffers(self) -> tuple[float, ...]:
        return tuple(self.llama.library.bench_buffer(self.handle, on_host) for on_host in (False, True))

    def step(self, tokens: int) -> None:
        self.llama.run("step", self.handle, tokens)

    def save(self, path: Path) -> None:
        self.llama.run("save", self.handle, bytes(path))

    def restore(self, path: Path | None) -> None:
        self.llama.run("restore", self.handle, path and bytes(path))
