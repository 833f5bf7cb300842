"""Runs checks of the GPU program with CPU tensors over the simulator's memory, so the real library streams them."""

import sys
from pathlib import Path

import simulated

cuda = simulated.start()
sys.path.append(str(Path(__file__).parents[1] / "gpu" / "programs"))
import torch  # noqa: E402
import torch_offload  # noqa: E402
from simulated_gpu import SimulatedBackend  # noqa: E402

from vramp.torch import _backend  # noqa: E402

backend = SimulatedBackend(cuda)
_backend.Backend, torch_offload.DEVICE = lambda device: backend, torch.device("cpu")
torch_offload.main(sys.argv[1:])
assert cuda.simulator["violations"] == 0
