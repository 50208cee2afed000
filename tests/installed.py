"""Run by `make dist-check`, in an environment that holds only the wheel and what it requires."""

import re
import shutil
import sys
from pathlib import Path

import torch
from torch import nn

import fastsde


class Growth(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self):
        super().__init__()
        self.drift = nn.Linear(8, 8)

    def f(self, t, y):
        return self.drift(y).tanh()

    def g(self, t, y):
        return 0.1 * y


assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "nvcc", "cmake"]))
assert Path(fastsde.__file__).is_relative_to(sys.prefix), fastsde.__file__

torch.manual_seed(0)
torch.set_num_threads(2)
sde, y0, ts = Growth(), torch.ones(256, 8), torch.tensor([0.0, 1.0])
optimiser = torch.optim.Adam(sde.parameters(), lr=0.05)
losses = []
for _ in range(30):
    # A named backend runs or raises.
    loss = fastsde.sdeint(sde, y0, ts, dt=2**-5, backend="cpu")[-1].square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 10, losses
print(f"Fused training took the loss from {losses[0]:.3f} to {losses[-1]:.3f}.")

# The generator's headers are in the wheel.
assert "__global__" in fastsde.explain(sde, y0, ts, dt=2**-5).cuda_source()

if sys.platform == "linux":
    mapped = Path("/proc/self/maps").read_text()
    runtimes = set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*", mapped))
    assert len(runtimes) == 1, runtimes
    assert not list(Path(fastsde.__file__).parents[1].glob("fastsde.libs/*"))
    print("The only OpenMP runtime is", *runtimes)
