import sys

from on_gpu import PROGRAMS, both_ways, needs, program

pytestmark = needs("torch")


def test_processes_share_tensors_in_both_directions():
    runs = both_ways(program("torch_sharing", "process"))
    assert runs.served == runs.bare
    assert runs.served == {
        "child read": [1, 1],
        "child wrote": [11, 11],
        "parent read": [2, 2],
        "parent wrote": [22, 22],
    }
    assert [process["plain_allocations"] > 0 for process in runs.processes] == [True, True]


def test_a_data_loader_worker_hands_over_cuda_tensors():
    runs = both_ways(program("torch_sharing", "loader"))
    assert runs.served == runs.bare == list(range(12))
    assert [process["plain_allocations"] > 0 for process in runs.processes] == [True, True]


def test_torchrun_with_nccl_gives_the_bare_drivers_results():
    # Port 0 is any free one, so that several launches can run at once.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=gpu", *rendezvous]
    runs = both_ways([*launcher, PROGRAMS / "torch_ranks.py"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE=1)
    assert runs.served == runs.bare
    assert sum(process["plain_allocations"] > 0 for process in runs.processes) == runs.served["ranks"]
