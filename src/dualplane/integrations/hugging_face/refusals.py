"""The set-ups of a Trainer that a restart could not restore."""

from typing import Any

from dualplane import accelerator
from dualplane.integrations.run import refuse

_RESTORABLE = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP")


def require_restorable(trainer: Any) -> None:
    args = trainer.args
    state = trainer.accelerator.state
    kind = state.distributed_type.name
    if args.deepspeed or trainer.is_deepspeed_enabled:
        refuse("DeepSpeed keeps its optimizer's shards to itself", "Use FSDP2, or DeepSpeed's own checkpoints")
    if kind not in _RESTORABLE or args.device.type not in ("cpu", "cuda"):
        refuse(f"it runs under {kind}, on {args.device.type}", "Train on CUDA or the CPU, with DDP or FSDP2")
    if trainer.is_fsdp_enabled and getattr(state.fsdp_plugin, "fsdp_version", 1) != 2:
        refuse("FSDP1 flattens the parameters", 'Set fsdp_config={"version": 2}')
    if len({one.device for one in trainer.model.parameters() if accelerator.is_gpu(one.device)}) > 1:
        refuse("its model is spread over several GPUs of one process", "Use FSDP2 in place of device_map")
    if args.auto_find_batch_size:
        refuse("auto_find_batch_size may find another batch size at each start", "Set the size that it has found")
    if "layerwise" in str(args.optim):
        refuse("a layerwise optimizer hides its state in hooks", "Use the same optimizer without _layerwise")
    if not getattr(args, "dataloader_in_order", True):
        refuse("with dataloader_in_order=False the batches have no order to go on in", "Set it to True")
