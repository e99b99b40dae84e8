"""Train a torchvision classifier. Kill a worker, or stop and resume at another size: no step is lost."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from images import DataError, Images, open_digits, open_folders
from torch import nn
from tqdm import tqdm

import dualplane as dp

IMAGENET = {"epochs": 90, "batch_size": 256, "lr": 0.1, "lr_step": 30, "workers": 4, "image_size": 224}
DIGITS = {"epochs": 3, "batch_size": 64, "lr": 0.02, "lr_step": 2, "workers": 0, "image_size": 32}
SMALLEST_IMAGE = {"alexnet": 63, "inception_v3": 75, "maxvit_t": 224, "vit_h_14": 42}


def train(ctx: dp.CommContext, args: argparse.Namespace, train_set: Images, val_set: Images) -> None:
    """Runs from the top on every rank after each failure. All that has to outlast one is in `state`."""
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")  # the optimizer stepped before the restart
    torch.use_deterministic_algorithms(args.deterministic)
    torch.manual_seed(args.seed + ctx.rank)
    model = dp.DDP(ctx, make_model(args, len(train_set.classes)).to(ctx.device))
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=args.momentum, weight_decay=args.wd)
    items = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, args.lr_step, gamma=0.1),
        "loader": make_loader(ctx, args, train_set, seed=args.seed),
        "loss_sum": torch.zeros((), dtype=torch.float64, device=ctx.device),
        "history": [],
        "classes": list(train_set.classes),  # a copy, which sync() fills with the checkpoint's
    }
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(args.checkpoint_dir, every=timedelta(minutes=5)))
    report = state.sync()
    check_classes(args, state.classes, train_set)
    pids = ctx.all_gather(os.getpid())
    say(ctx, f"starting at commit {report.commits} ({report.source}) on {ctx.device.type}, worker pids {pids}")
    if len(state.history) >= args.epochs:  # a restart may have come between the last save and its metrics
        write_metrics(ctx, state.save().parent, state.history)

    while len(state.history) < args.epochs:
        if state.loader.epoch == len(state.history):  # else the pass is done, and only its record is missing
            train_epoch(ctx, args, state)
        scores = validate(ctx, args, model.module, val_set)
        if all(scores["top1"] > row["top1"] for row in state.history):
            state.save("best")  # before the record, so that a restart in mid-write saves it again
        row = {"epoch": state.loader.epoch, "loss": state.loss_sum.item() / len(train_set), **scores}
        state.history = [*state.history, row]
        state.loss_sum.zero_()
        state.scheduler.step()
        write_metrics(ctx, state.save().parent, state.history)
        say(ctx, f"epoch {row['epoch']}/{args.epochs} done: loss {row['loss']:.4f}, {describe(scores)}")
    best = max(state.history, key=lambda row: row["top1"])
    say(ctx, f"best: epoch {best['epoch']}, {describe(best)}, kept in {args.checkpoint_dir / 'best'}")


def train_epoch(ctx: dp.CommContext, args: argparse.Namespace, state: dp.State) -> None:
    model, optimizer, loader = state.model, state.optimizer, state.loader
    title = f"epoch {loader.epoch + 1}/{args.epochs}"
    step = loader.state_dict()["position"] // args.batch_size
    norms = [module for module in model.train().modules() if isinstance(module, nn.BatchNorm2d)]
    with tqdm(desc=title, total=len(loader), initial=step, leave=False, disable=True if ctx.rank else None) as bar:
        for images, labels in loader:
            images, labels = images.to(ctx.device, non_blocking=True), labels.to(ctx.device, non_blocking=True)
            for norm in norms:
                norm.train(len(images) > 1)  # one image has no batch statistics
            with mixed_precision(ctx):
                output = model(images)
                logits, *auxiliary = output if isinstance(output, tuple) else [output]
                loss = F.cross_entropy(logits, labels)
                total = loss + 0.3 * sum(F.cross_entropy(head, labels) for head in auxiliary if head is not None)
            optimizer.zero_grad()
            (total * loader.weight).backward()
            nn.utils.clip_grad_norm_(model.parameters(), args.clip_norm)  # BatchNorm over 2 or 3 images can explode
            optimizer.step()
            state.loss_sum.add_(ctx.all_reduce(loss.detach() * len(loader.indices)))
            state.commit()

            step += 1
            bar.update()
            if step % args.print_freq == 0:
                mean = state.loss_sum.item() / loader.state_dict()["position"]
                say(ctx, f"{title} step {step}/{len(loader)}: loss {mean:.4f}")


@torch.no_grad()
def validate(ctx: dp.CommContext, args: argparse.Namespace, model: nn.Module, val_set: Images) -> dict[str, float]:
    buffers = list(model.eval().buffers())
    ctx.broadcast(buffers, out=buffers)  # score rank 0's BatchNorm statistics, which are the ones saved
    counts = {"top1": torch.tensor(0, device=ctx.device), "top5": torch.tensor(0, device=ctx.device), "seen": 0}
    for images, labels in make_loader(ctx, args, val_set, shuffle=False, pad=False):
        with mixed_precision(ctx):
            logits = model(images.to(ctx.device, non_blocking=True))
        hits = logits.topk(min(5, logits.shape[1])).indices == labels.to(ctx.device)[:, None]
        counts["top1"] += hits[:, 0].sum()
        counts["top5"] += hits.sum()
        counts["seen"] += len(labels)
    counts = ctx.all_reduce(counts)
    return {top: 100 * counts[top].item() / counts["seen"] for top in ("top1", "top5")} | {"val_images": counts["seen"]}


def evaluate(ctx: dp.CommContext, args: argparse.Namespace, val_set: Images) -> None:
    saved = dp.load_checkpoint(args.checkpoint_dir / "best")
    check_classes(args, saved["classes"], val_set)
    model = make_model(args, len(val_set.classes))
    if saved["model"].keys() != model.state_dict().keys():
        raise DataError(f"{args.checkpoint_dir / 'best'} is not a {args.arch}. Give the -a that it was trained with.")
    model.load_state_dict(saved["model"])
    say(ctx, f"best: epoch {saved['loader']['epoch']}, {describe(validate(ctx, args, model.to(ctx.device), val_set))}")


def make_model(args: argparse.Namespace, classes: int) -> nn.Module:
    options = {
        "googlenet": {"init_weights": True},
        "inception": {"init_weights": True, "aux_logits": args.image_size >= 299},
        "maxvit": {"input_size": (args.image_size, args.image_size)},
        "vit": {"image_size": args.image_size},
    }
    return torchvision.models.get_model(args.arch, num_classes=classes, **options.get(args.arch.split("_")[0], {}))


def make_loader(ctx: dp.CommContext, args: argparse.Namespace, images: Images, **options: int) -> dp.ElasticLoader:
    options |= {"num_workers": args.workers, "pin_memory": ctx.device.type == "cuda"}
    return dp.ElasticLoader(ctx, images, global_batch_size=args.batch_size, **options)


def mixed_precision(ctx: dp.CommContext) -> torch.autocast:
    return torch.autocast(ctx.device.type, torch.bfloat16, enabled=ctx.device.type == "cuda")


def check_classes(args: argparse.Namespace, saved: list[str], images: Images) -> None:
    if different := sorted(set(saved) ^ set(images.classes)):
        raise DataError(f"{args.checkpoint_dir} and the images differ in the classes {different[:5]}.")


def write_metrics(ctx: dp.CommContext, directory: Path, history: list[dict[str, float]]) -> None:
    """Write the whole file from committed state: appending would repeat or miss a line around a restart."""
    if ctx.local_rank == 0:
        draft = directory / f".metrics-{ctx.rank}"
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text("".join(json.dumps(row) + "\n" for row in history))
        draft.replace(directory / "metrics.jsonl")


def describe(scores: dict[str, float]) -> str:
    return "top1 {top1:.2f}%, top5 {top5:.2f}% on {val_images} images".format(**scores)


def say(ctx: dp.CommContext, message: str) -> None:
    if ctx.rank == 0:
        tqdm.write(message)
        sys.stdout.flush()


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, archs = parser.add_argument, torchvision.models.list_models(torchvision.models)
    add("data", metavar="DIR", nargs="?", type=Path, help="holds train/ and val/ (default: scikit-learn's digits)")
    add("-a", "--arch", metavar="ARCH", default="resnet18", choices=archs, help="a torchvision classifier (resnet18)")
    add("--epochs", type=int, help="epochs in all, those before a restart included (90; digits: 3)")
    add("-b", "--batch-size", type=int, help="images a step, over all ranks (256; digits: 64)")
    add("--lr", type=float, help="initial learning rate (0.1; digits: 0.02)")
    add("--lr-step", type=int, help="epochs between tenfold drops of the learning rate (30; digits: 2)")
    add("--momentum", type=float, default=0.9, help="SGD's momentum (0.9)")
    add("--wd", type=float, default=1e-4, help="weight decay (1e-4)")
    add("--clip-norm", type=float, default=5.0, help="the gradient's largest norm; inf for no limit (5)")
    add("-j", "--workers", type=int, help="loading processes a rank (4; digits: 0)")
    add("-p", "--print-freq", type=int, default=10, help="steps between progress lines (10)")
    add("--image-size", type=int, help="side of the model's input (224; digits: 32)")
    add("--seed", type=int, default=0, help="fixes the weights, the order and the augmentations (0)")
    add("--deterministic", action="store_true", help="use only GPU kernels that give the same bits each time")
    add("--checkpoint-dir", type=Path, default=Path("checkpoints"), help="a run resumes from here (checkpoints)")
    add("-e", "--evaluate", action="store_true", help="score the best model in --checkpoint-dir, and exit")
    args = parser.parse_args(argv)

    least = {"epochs": 1, "batch_size": 1, "lr_step": 1, "print_freq": 1, "workers": 0}
    least["image_size"] = SMALLEST_IMAGE.get(args.arch, 1)
    for name, default in (IMAGENET if args.data else DIGITS).items():
        if getattr(args, name) is None:
            setattr(args, name, max(default, least.get(name, 0)))
    for name, limit in least.items():
        if getattr(args, name) < limit:
            parser.error(f"--{name.replace('_', '-')} must be at least {limit}; got {getattr(args, name)}")
    if args.evaluate and not (args.checkpoint_dir / "best").exists():
        parser.error(f"{args.checkpoint_dir / 'best'} is missing. Train first, or give --checkpoint-dir.")
    return args


def main() -> None:
    logging.basicConfig(format="%(name)s: %(message)s")
    args = parse_args()
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try:  # the folders are listed once, not at each restart
        train_set, val_set = open_folders(args.data, args.image_size) if args.data else open_digits(args.image_size)
        if args.evaluate:
            dp.run_elastic(evaluate, args, val_set)
        else:
            dp.run_elastic(train, args, train_set, val_set)
    except (DataError, dp.StateError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
