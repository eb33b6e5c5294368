"""Runs kernels so that their faults show: fenced memory, threads in a set order, and no silent way back to torch."""

import ctypes
import math
import mmap
import os
import threading

import torch

from logicc.compiler.render import regions
from logicc.compiler.render.llvm import kernel, machine


def fenced(tensor, at_end=True):
    """A copy beside a page that cannot be touched, so that a step outside it ends the test run."""
    if os.name != "posix" or not tensor.numel():
        return tensor.clone()
    size = tensor.element_size() * (1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride())))
    page = mmap.PAGESIZE
    room = -(-size // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for offset in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + offset), ctypes.c_size_t(page), 0) == 0
    flat = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=page + (room - size) * at_end)
    copy = torch.empty(0, dtype=tensor.dtype).set_(flat.untyped_storage(), 0, tensor.shape, tensor.stride())
    once = tuple(slice(1 if step == 0 else None) for step in tensor.stride())
    copy[once] = tensor[once]
    return copy


def in_turns(direction):
    """Stands in for `in_parallel`. Each thread runs alone up to the next barrier, so a missing one always shows."""

    def run_all(part, threads):
        turns, results = [threading.Semaphore(0) for _ in range(threads)], [None] * threads

        def run(thread):
            following = turns[(thread + direction) % threads]
            wait = ctypes.CFUNCTYPE(None)(lambda: following.release() or turns[thread].acquire() and None)
            turns[thread].acquire()
            results[thread] = part(thread, ctypes.cast(wait, ctypes.c_void_p).value)
            following.release()

        team = [threading.Thread(target=run, args=(thread,)) for thread in range(threads)]
        for member in team:
            member.start()
        turns[0 if direction > 0 else -1].release()
        for member in team:
            member.join()
        return results

    return run_all


class Watch:
    """Counts the kernels that are compiled, and the regions that torch runs. Gradients start as NaN."""

    def __init__(self, monkeypatch):
        self.compiled = self.in_torch = 0
        for owner, name, count in (
            (machine.Code, "__init__", "compiled"),
            (regions.Runner, "through_torch", "in_torch"),
        ):
            monkeypatch.setattr(owner, name, self.counting(getattr(owner, name), count))
        maker = kernel.gradient_maker
        monkeypatch.setattr(kernel, "gradient_maker", lambda *like: lambda: maker(*like)().fill_(math.nan))

    def counting(self, method, count):
        def counted(*arguments):
            vars(self)[count] += 1
            return method(*arguments)

        return counted
