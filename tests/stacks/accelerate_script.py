"""Run by torchrun: a context inside an Accelerate job."""

import time

import accelerate
import torch
import torch.distributed as dist

import dualplane as dp


def step(accelerator, model, optimizer):
    optimizer.zero_grad()
    accelerator.backward(model(torch.full((1, 2), accelerator.process_index + 1.0)).sum())
    assert accelerator.unwrap_model(model).weight.grad.tolist() == [[1.5, 1.5]]
    optimizer.step()


def main():
    accelerator = accelerate.Accelerator(cpu=True)
    theirs = dist.group.WORLD
    model = torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(2):
        with dp.CommContext(device=accelerator.device) as ctx:
            assert (ctx.rank, ctx.world_size) == (accelerator.process_index, 2)
            step(accelerator, model, optimizer)
            assert ctx.all_gather({"rank": ctx.rank}) == [{"rank": 0}, {"rank": 1}]
        assert dist.group.WORLD is theirs
        step(accelerator, model, optimizer)
    assert accelerator.gather(torch.tensor([accelerator.process_index])).tolist() == [0, 1]
    print(f"rank {accelerator.process_index} is done")
    accelerator.end_training()


if __name__ == "__main__":
    main()
    time.sleep(0.3)  # the framework's gloo threads need the GIL to free their last tensors, and abort at shutdown
