"""A parameter server that sleeps between steps, and its worker, for torchrun: parameter_server.py SECONDS."""

import os
import queue
import sys
import time

import torch
from torch.distributed import rpc

gradients = queue.SimpleQueue()


def push(gradient):
    gradients.put(gradient)


def serve():
    weights = torch.zeros(500_000)
    for gradient in iter(gradients.get, None):
        weights.add_(gradient, alpha=-0.1)


def work(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        rpc.rpc_sync("server", push, (0.5,))
        time.sleep(0.01)
    rpc.rpc_sync("server", push, (None,))


rank = int(os.environ["RANK"])
options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=16, _transports=["uv"], _channels=["basic"])
rpc.init_rpc(["server", "worker"][rank], rank=rank, world_size=2, rpc_backend_options=options)
if rank == 0:
    serve()
else:
    work(float(sys.argv[1]))
rpc.shutdown()
