"""Data-parallel training for torchrun: ddp.py SECONDS [same-cpu | uneven]."""

import os
import sys
import time

import torch
import torch.distributed as dist

seconds, fault = float(sys.argv[1]), sys.argv[2:]
if fault == ["same-cpu"]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
dist.init_process_group("gloo")
# Gradients are summed by hand: DistributedDataParallel and torch.optim take seconds to import their compiler.
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
batch = torch.randn(1 if fault == ["uneven"] and dist.get_rank() else 4096, 512)
end, going = time.monotonic() + seconds, torch.ones(1)
while going:
    for gradient in torch.autograd.grad(model(batch).square().mean(), list(model.parameters())):
        dist.all_reduce(gradient)
    dist.broadcast(going.fill_(time.monotonic() < end), 0)
dist.destroy_process_group()
os._exit(0)  # gloo's threads live on, and now and then abort the interpreter's shutdown
