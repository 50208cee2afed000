"""Stands in for fastsde._cpu, and passes each call to server.cpp, which runs under an emulator."""

import array
import builtins
import functools
import mmap
import os
import subprocess
import sys
import tempfile

import torch
from torch.utils._pytree import tree_map_only

_SHARED_BYTES = 1 << 28


class RemoteEngine:
    def __init__(self, command):
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(_SHARED_BYTES)
            self._shared = mmap.mmap(file.fileno(), _SHARED_BYTES)
            address = torch.frombuffer(self._shared, dtype=torch.uint8).data_ptr()
            self._server = subprocess.Popen(
                [*command, file.name, str(address), str(_SHARED_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            name, vector_bytes, *self.opcodes = self._answer().split()
        self.vector_bytes = {name: int(vector_bytes)}

    @staticmethod
    def chosen_set():
        return os.environ.get("FASTSDE_ISA")

    @staticmethod
    def Code(instructions, details, states, *counts):
        return [counts, instructions, details, states]

    def solve(self, name, threads, openmp, forward, backward, job):
        self._call([0, threads], job, *(forward or [[]]), *(backward or [[]]))

    def jump(self, name, threads, openmp, step):
        self._call([1, threads], array.array("q", step))

    def in_shared_memory(self, method):
        """`method`, on copies of its tensors that the server can reach, which are copied back."""

        @functools.wraps(method)
        def call(*arguments):
            copies, end = {}, 0

            def move(tensor):
                nonlocal end
                storage = tensor.untyped_storage()
                if not storage.nbytes():
                    return tensor
                if storage.data_ptr() not in copies:
                    copy = torch.frombuffer(
                        self._shared, dtype=torch.uint8, count=storage.nbytes(), offset=end
                    ).untyped_storage()
                    copies[storage.data_ptr()] = storage, copy.copy_(storage)
                    end += -(-storage.nbytes() // 64) * 64
                place = tensor.storage_offset(), tensor.shape, tensor.stride()
                return tensor.new_empty(0).set_(copies[storage.data_ptr()][1], *place)

            method(*tree_map_only(torch.Tensor, move, arguments))
            for storage, copy in copies.values():
                storage.copy_(copy)

        return call

    def _call(self, *messages):
        for numbers in messages:
            self._server.stdin.write(array.array("q", [len(numbers), *numbers]))
        self._server.stdin.flush()
        kind, _, message = self._answer().partition(" ")
        if kind:
            raise getattr(builtins, kind)(message)

    def _answer(self):
        line = self._server.stdout.readline()
        if not line:
            raise RuntimeError(f"The emulated engine ended with status {self._server.wait()}.")
        return line.decode().strip()


def install(command):
    engine = sys.modules["fastsde._cpu"] = RemoteEngine(command)
    from fastsde.backends.cpu import CpuBackend

    # That way hands the engine addresses, of which the server can reach none.
    del CpuBackend.kernels
    for name in ("forward", "backward", "jump"):
        setattr(CpuBackend, name, engine.in_shared_memory(getattr(CpuBackend, name)))
