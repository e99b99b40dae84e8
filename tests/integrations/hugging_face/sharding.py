"""FSDP2 in the Trainer on CPUs, where Accelerate would drop its plugin and train with DDP."""

from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback


class RequireShards(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())


def shard_on_the_cpu(trainer):
    state = trainer.accelerator.state
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    trainer.is_fsdp_enabled = True
    trainer.add_callback(RequireShards())
