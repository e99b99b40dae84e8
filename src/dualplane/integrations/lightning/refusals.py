"""The set-ups of a Trainer that a restart could not restore."""

from typing import Any

from dualplane.integrations.lightning.private import fetches_in_step, has_comm_state, is_a
from dualplane.integrations.run import refuse

_CALLBACKS = {
    "StochasticWeightAveraging": ("replaces the scheduler in mid-run", "Use WeightAveraging, and SWALR as a scheduler"),
    "BatchSizeFinder": ("may find another batch size at each start", "Set the size that it has found"),
    "LearningRateFinder": ("trains, and then takes its steps back", "Set the rate that it has found"),
}


def require_restorable(trainer: Any) -> None:
    strategy = trainer.strategy
    if is_a(strategy, "DeepSpeedStrategy"):
        refuse("DeepSpeed keeps its optimizer's shards to itself", "Use ModelParallelStrategy, or its own checkpoints")
    if is_a(strategy, "FSDPStrategy"):
        refuse("FSDPStrategy flattens the parameters", "Use ModelParallelStrategy, with fully_shard")
    is_known = is_a(strategy, "SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
    if not is_known or is_a(strategy, "XLAStrategy") or is_a(trainer.accelerator, "XLAAccelerator", "MPSAccelerator"):
        refuse(
            f"it runs under {type(strategy).__name__}, with a {type(trainer.accelerator).__name__}",
            "Train on CUDA or the CPU: on one device, with DDP or with ModelParallelStrategy",
        )
    if is_a(strategy.launcher, "_MultiProcessingLauncher"):
        refuse("ddp_spawn, ddp_fork and ddp_notebook train in processes that end with fit()", 'Use strategy="ddp"')
    if has_comm_state(trainer):
        refuse("DDP keeps the ddp_comm_state to itself", "Use a communication hook that has no state")
    if fetches_in_step(trainer) and trainer.accumulate_grad_batches > 1:
        refuse(
            "with a dataloader_iter, Lightning carries one step's accumulated gradients over into the next",
            "Have training_step take a batch, or use a larger batch size with no accumulation",
        )
    for name, (why, remedy) in _CALLBACKS.items():
        if any(is_a(callback, name) for callback in trainer.callbacks):
            refuse(f"{name} {why}", remedy)
