"""A trainer pushes its weights to inference ranks that were launched apart, and gathers their rollouts.

The policy learns to walk along a line to a goal. Rank 0 trains; every other rank plays.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Categorical

import dualplane as dp

LONGEST_WALK = 12


@dataclass
class Rollout:
    version: int  # of the weights that played it
    observations: torch.Tensor  # [steps, 1]; the steps differ from one rollout to the next
    actions: torch.Tensor  # [steps]
    reached_goal: bool


def make_policy(device: torch.device) -> nn.Module:
    return nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)


def trainer(ctx: dp.CommContext, updates: int) -> None:
    policy = make_policy(ctx.device)
    optimizer = torch.optim.Adam(policy.parameters(), 0.02)
    for version in range(updates):
        ctx.broadcast({"version": version, "weights": policy.state_dict()})
        rollouts = [rollout for played in ctx.gather([]) for rollout in played]
        success = sum(rollout.reached_goal for rollout in rollouts) / len(rollouts)
        optimizer.zero_grad()
        for rollout in rollouts:  # REINFORCE, with the mean reward as its baseline
            likelihood = Categorical(logits=policy(rollout.observations)).log_prob(rollout.actions).sum()
            (-(rollout.reached_goal - success) * likelihood / len(rollouts)).backward()
        optimizer.step()
        versions = sorted({rollout.version for rollout in rollouts})
        print(f"update {version + 1}: {len(rollouts)} rollouts of weights {versions}, {success:.0%} reach the goal")
    ctx.broadcast(None)


def inference(ctx: dp.CommContext, rollouts: int) -> None:
    policy = make_policy(ctx.device)
    while (update := ctx.broadcast()) is not None:
        policy.load_state_dict(update["weights"])
        ctx.gather([play(policy, update["version"], ctx.device) for _ in range(rollouts)])


@torch.no_grad()
def play(policy: nn.Module, version: int, device: torch.device) -> Rollout:
    distance = [-5, -4, -3, 3, 4, 5][torch.randint(6, ())]
    observations, actions = [], []
    while distance != 0 and len(actions) < LONGEST_WALK:
        observations.append(torch.tensor([distance / 5], device=device))
        actions.append(Categorical(logits=policy(observations[-1])).sample())
        distance += 1 if actions[-1] else -1
    return Rollout(version, torch.stack(observations), torch.stack(actions), reached_goal=distance == 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rank", type=int, required=True, help="0 for the trainer, 1 and up for the inference ranks")
    add("--world-size", type=int, required=True, help="the inference ranks and the trainer together")
    add("--host", default="127.0.0.1", help="the trainer's address (%(default)s)")
    add("--port", type=int, default=29600, help="a free port there (%(default)s)")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--updates", type=int, default=20, help="on the trainer (%(default)s)")
    add("--rollouts", type=int, default=16, help="for each update, on an inference rank (%(default)s)")
    args = parser.parse_args()
    if args.world_size < 2 or not 0 <= args.rank < args.world_size:
        parser.error("--world-size must be at least 2, and --rank from 0 to one below it")

    torch.manual_seed(args.rank)
    store = dist.TCPStore(args.host, args.port, is_master=args.rank == 0, wait_for_workers=False)
    with dp.CommContext(store=store, rank=args.rank, world_size=args.world_size, device=args.device) as ctx:
        if ctx.rank == 0:
            trainer(ctx, args.updates)
        else:
            inference(ctx, args.rollouts)


if __name__ == "__main__":
    main()
