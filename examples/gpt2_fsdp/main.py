"""Fine-tune a GPT-2 with FSDP2 and gradient accumulation. Kill a worker, or resume at another size."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset
from transformers import AutoTokenizer, GPT2LMHeadModel
from transformers.utils.logging import disable_progress_bar

import dualplane as dp

IGNORED = -100  # the label that the loss leaves out


def train(ctx: dp.CommContext, args: argparse.Namespace, tokens: list[int]) -> None:
    torch.manual_seed(ctx.rank)
    model = load_model(args.model).train()
    mesh = init_device_mesh(ctx.device.type, (ctx.world_size,))
    for module in [*model.transformer.h, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    sequences = torch.tensor(tokens).unfold(0, args.length, args.length)
    loader = dp.ElasticLoader(
        ctx,
        TensorDataset(sequences, labels_of(sequences, model.config.eos_token_id)),
        global_batch_size=args.batch_size,
        max_batch_size=args.micro_batch_size,
        count=count_labels,  # sequences differ in their labels, and the loss is the mean over all of a step's
    )
    items = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(args.checkpoint_dir, every=100, keep=2))
    report = state.sync()  # reshards if the checkpoint is from another world size
    say(ctx, f"starting at step {state.step} ({report.source}), worker pids {ctx.all_gather(os.getpid())}")

    step_loss = 0.0
    while state.step < args.steps:
        for batch in loader:
            inputs, labels = (tensor.to(ctx.device) for tensor in batch)
            model.set_requires_gradient_sync(loader.ends_step)
            logits = model(inputs, use_cache=False).logits
            total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED, reduction="sum")
            loss = total / max(count_labels(batch), 1) * loader.weight
            loss.backward()
            step_loss += loss.detach()
            if not loader.ends_step:
                continue
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            state.step += 1
            state.commit()
            say(ctx, f"step {state.step}: loss {ctx.all_reduce(step_loss, op='mean').item():.4f}")
            step_loss = 0.0
            if state.step == args.steps:
                break

    checkpoint = state.save()
    if args.output and ctx.rank == 0:
        whole = load_model(args.model)
        whole.load_state_dict(dp.load_checkpoint(checkpoint)["model"])
        whole.save_pretrained(args.output)
        AutoTokenizer.from_pretrained(args.model).save_pretrained(args.output)


def labels_of(sequences: torch.Tensor, end_of_text: int) -> torch.Tensor:
    """The token after each. Nothing predicts the first of a new document."""
    return F.pad(sequences[:, 1:], (0, 1), value=IGNORED).masked_fill(sequences == end_of_text, IGNORED)


def count_labels(batch: list[torch.Tensor]) -> int:
    return int((batch[1] != IGNORED).sum())


def load_model(name: str) -> GPT2LMHeadModel:
    disable_progress_bar()
    return GPT2LMHeadModel.from_pretrained(name)


def say(ctx: dp.CommContext, message: str) -> None:
    if ctx.rank == 0:
        print(message, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="UTF-8 documents, joined by <|endoftext|> (default: Python's reference)")
    add("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hugging Face hub or in a folder (%(default)s)")
    add("--steps", type=int, default=100, help="optimizer steps in all, those before a restart included (%(default)s)")
    add("--batch-size", type=int, default=8, help="sequences a step, over all ranks (%(default)s)")
    add("--micro-batch-size", type=int, default=2, help="the most sequences that a rank holds at once (%(default)s)")
    add("--length", type=int, default=128, help="tokens a sequence (%(default)s)")
    add("--lr", type=float, default=1e-4, help="AdamW's learning rate (%(default)s)")
    add("--checkpoint-dir", type=Path, default=Path("checkpoints/gpt2"), help="a run resumes from here (%(default)s)")
    add("--output", type=Path, help="write the finished model here, for from_pretrained")
    args = parser.parse_args()

    try:
        text = args.text.read_text("utf-8-sig") if args.text else "<|endoftext|>".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    tokens = AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False)
    if not 2 <= args.length <= len(tokens):
        parser.error(f"--length must be between 2 and the text's {len(tokens)} tokens; got {args.length}")
    dp.run_elastic(train, args, tokens)


if __name__ == "__main__":
    main()
