"""A trainer pushes its weights to inference ranks that were launched apart, and gathers their rollouts.

The policy learns to walk along a line to a goal. Rank 0 trains; every other rank plays.
"""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


def make_state(ctx: dp.CommContext, directory: Path | None) -> dp.State:
    """Only the trainer's optimizer steps, and the others' weights lag by an update, so neither is a replica."""
    policy = make_policy(ctx.device)
    items = {
        "policy": dp.PerRank(policy, on_resize=take_the_trainers),
        "optimizer": dp.PerRank(torch.optim.Adam(policy.parameters(), 0.02), on_resize=take_the_trainers),
        "version": 0,
    }
    return dp.State(ctx, items, checkpoints=dp.Checkpoints(directory) if directory else None)


def take_the_trainers(old_states: list[Any], rank: int, world_size: int) -> Any:
    return old_states[0]


def trainer(ctx: dp.CommContext, state: dp.State, updates: int) -> None:
    policy, optimizer = state.policy, state.optimizer
    while state.version < updates:
        ctx.broadcast({"version": state.version, "weights": policy.state_dict()})
        rollouts = [rollout for played in ctx.gather([]) for rollout in played]
        success = sum(rollout.reached_goal for rollout in rollouts) / len(rollouts)
        optimizer.zero_grad()
        for rollout in rollouts:  # REINFORCE, with the mean reward as its baseline
            likelihood = Categorical(logits=policy(rollout.observations)).log_prob(rollout.actions).sum()
            (-(rollout.reached_goal - success) * likelihood / len(rollouts)).backward()
        optimizer.step()
        state.version += 1
        state.commit()
        versions = sorted({rollout.version for rollout in rollouts})
        print(f"update {state.version}: {len(rollouts)} rollouts of weights {versions}, {success:.0%} reach the goal")
    ctx.broadcast(None)


def inference(ctx: dp.CommContext, state: dp.State, rollouts: int) -> None:
    while (update := ctx.broadcast()) is not None:
        state.policy.load_state_dict(update["weights"])
        ctx.gather([play(state.policy, update["version"], ctx.device) for _ in range(rollouts)])
        state.version += 1
        state.commit()  # keeps this rank's random numbers too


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
    add("--rank", type=int, default=os.getenv("RANK", -1), help="0 for the trainer, 1 and up for the others ($RANK)")
    add("--world-size", type=int, default=os.getenv("WORLD_SIZE", 0), help="all ranks, the trainer too ($WORLD_SIZE)")
    add("--host", default="127.0.0.1", help="the trainer's address (%(default)s)")
    add("--port", type=int, default=29600, help="a free port there (%(default)s)")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--updates", type=int, default=20, help="on the trainer (%(default)s)")
    add("--rollouts", type=int, default=16, help="for each update, on an inference rank (%(default)s)")
    add("--checkpoint-dir", type=Path, help="save the run here, and resume from it (default: save nothing)")
    args = parser.parse_args()
    if args.world_size < 2 or not 0 <= args.rank < args.world_size:
        parser.error("--world-size must be at least 2, and --rank from 0 to one below it")

    torch.manual_seed(args.rank)
    store = dist.TCPStore(args.host, args.port, is_master=args.rank == 0, wait_for_workers=False)
    with dp.CommContext(store=store, rank=args.rank, world_size=args.world_size, device=args.device) as ctx:
        state = make_state(ctx, args.checkpoint_dir)
        state.sync()
        if ctx.rank == 0:
            trainer(ctx, state, args.updates)
        else:
            inference(ctx, state, args.rollouts)


if __name__ == "__main__":
    main()
