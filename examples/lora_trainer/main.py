"""Fine-tune distilgpt2 with LoRA in the Hugging Face Trainer. Two lines make it lose no step to a killed worker."""

from __future__ import annotations

import argparse
import os
import signal
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.utils.logging import disable_progress_bar

import dualplane as dp


def main(args: argparse.Namespace) -> None:
    set_seed(0)
    disable_progress_bar()
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]

    lora = LoraConfig(r=8, lora_dropout=0.05, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora)
    arguments = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=2e-3,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
    )
    trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[KillOnce(args.kill_at)])

    dp.make_elastic(trainer, checkpoints=dp.Checkpoints(args.checkpoint_dir))
    trainer.train()
    trainer.save_model()


class KillOnce(TrainerCallback):
    """The fault: in the job's first start, the last rank is killed in the middle of a step."""

    def __init__(self, step: int | None) -> None:
        self.step = step if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0" else None

    def on_substep_end(self, args, state, control, **kwargs) -> None:
        if state.global_step + 1 == self.step and args.process_index == args.world_size - 1:
            print(f"killing rank {args.process_index} in step {self.step}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file. By default, Python's language reference")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="any GPT-2, from the hub or a folder")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill a worker in this step")
    parser.add_argument("--checkpoint-dir", default="checkpoints")
    parser.add_argument("--output", default="adapter", help="the folder for the finished adapter")
    return parser.parse_args()


if __name__ == "__main__":
    main(parse())
