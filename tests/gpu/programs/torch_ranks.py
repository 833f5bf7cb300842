"""One rank of a torchrun job: NCCL's collectives, then data-parallel training. It knows nothing of vramp."""

import json
import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch
from digests import digest
from torch import distributed, nn

LENGTH = 4 << 20

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
distributed.init_process_group("nccl", device_id=device)
rank, ranks = distributed.get_rank(), distributed.get_world_size()

own = torch.arange(LENGTH, device=device) * (rank + 1)
total, gathered = own.clone(), own.new_empty(ranks * LENGTH)
distributed.all_reduce(total)
distributed.all_gather_into_tensor(gathered, own)
assert torch.equal(total, gathered.view(ranks, LENGTH).sum(dim=0))

torch.manual_seed(rank)
layers = nn.Sequential(nn.Linear(1024, 4096), nn.Tanh(), nn.Linear(4096, 1024)).to(device)
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for rows in (256, 2048, 100):
    model(torch.randn(rows, 1024, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.empty_cache()

results = {"ranks": ranks, "collectives": digest(total, gathered), "weights": digest(*model.parameters())}
distributed.destroy_process_group()
if rank == 0:
    print(json.dumps(results))
