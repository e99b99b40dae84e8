"""FSDP2 in the Trainer on CPUs, where Accelerate would drop its plugin and train with DDP."""

import os

from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback
from transformers.distributed import DistributedConfig


class RequireShards(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())


def shard_on_the_cpu(trainer):
    state = trainer.accelerator.state
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    trainer.is_fsdp_enabled = True
    trainer.add_callback(RequireShards())


def load_sharded(folder):
    """A Llama that transformers itself shards over all ranks as it loads it."""
    sizes = {"vocab_size": 48, "hidden_size": 12, "intermediate_size": 18, "num_attention_heads": 2}
    path = folder / f"llama-{os.environ['RANK']}"
    LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, attention_dropout=0.1)).save_pretrained(path)
    plan = DistributedConfig(fsdp_size=int(os.environ["WORLD_SIZE"]))
    model = LlamaForCausalLM.from_pretrained(path, distributed_config=plan)
    assert isinstance(model.lm_head.weight, DTensor)
    return model
