"""The cuda backend on CPU tensors: its generated machine code, run by the simulator."""

import contextlib
from typing import NamedTuple

from fastsde.backends import cuda
from fastsde.kernels.cuda import source
from fastsde.kernels.cuda.team import H100
from tests.simulator import Module, Run
from tests.support import skip_first_use_check


class Launched(NamedTuple):
    name: str
    blocks: int
    threads: int
    module: Module
    run: Run


class SimulatedDriver:
    def __init__(self, card):
        self.card = card
        self.launches = []
        self.writable, self.readable = [], []

    def load(self, image, names):
        module = Module(image)
        return {name: (module, name) for name in names}

    def launch(self, kernel, blocks, threads, shared_bytes, argument):
        module, name = kernel
        assert shared_bytes <= self.card.shared_bytes
        run = module.launch(
            name, blocks, threads, shared_bytes, argument, self.writable, read_only=self.readable
        )
        self.launches.append(Launched(name, blocks, threads, module, run))


class SimulatedBackend(cuda.CudaBackend):
    """A kernel may touch only its pass's tensors, and finds NaN in those that it is to fill."""

    def __init__(self, team=None, **card):
        """`team` replaces the one that the generator would choose, and `card` an H100's facts."""
        super().__init__(SimulatedDriver(H100._replace(**card)))
        self.team = team
        self.written = []

    def install(self, monkeypatch, is_trusted=True):
        if is_trusted:
            skip_first_use_check(monkeypatch)
        monkeypatch.setattr(cuda, "for_device", lambda device: self)
        return self

    @property
    def launches(self):
        return self.driver.launches

    def write(self, plan, itemsize):
        team = self.team if itemsize == 4 or not (self.team and self.team.tensor_cores) else None
        self.written.append(source.write(plan, itemsize, self.card, team))
        return self.written[-1]

    def allocate(self, like, numbers):
        self.driver.writable.append(like.new_full((numbers,), float("nan")))
        return self.driver.writable[-1]

    def forward(self, job, states, finals, trajectory):
        inputs = [*job.arrays, *job.schedule[:3], *states]
        with self._touching(inputs, [job.memory, *finals, trajectory]):
            super().forward(job, states, finals, trajectory)

    def backward(self, job, finals, trajectory, earlier, gradients):
        inputs = [*job.arrays, *job.schedule[:3], job.memory, *finals, trajectory]
        with self._touching(inputs, [*earlier, *gradients.values()]):
            super().backward(job, finals, trajectory, earlier, gradients)

    def jump(self, step):
        inputs, outputs = (step[2:4], step[:2]) if step.backward else (step[:4], [step.next])
        with self._touching(inputs, outputs):
            super().jump(step)

    @contextlib.contextmanager
    def _touching(self, inputs, outputs):
        self.driver.readable = [tensor for tensor in inputs if tensor is not None]
        self.driver.writable = [tensor.fill_(float("nan")) for tensor in outputs]
        try:
            yield
        finally:
            self.driver.writable, self.driver.readable = [], []
