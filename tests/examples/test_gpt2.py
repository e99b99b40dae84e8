"""The FSDP2 example on a tiny random GPT-2, through a kill and a resize."""

from __future__ import annotations

import argparse
import re

import pytest
import torch

import dualplane as dp
from tests.examples.support import EXAMPLES, import_example, kill_worker
from tests.support.torchrun import start_torchrun, without_optional_packages
from tests.support.verify import verify

pytestmark = pytest.mark.long

transformers = pytest.importorskip("transformers")

END = "<|endoftext|>"
LETTERS = "the-quick-brown-fox-jumps-over-the-lazy-dog-a.b.c..." * 4 + "the-end."  # 27 sequences: epochs end raggedly
TEXT = LETTERS.replace(".", END)
FLAGS = {"length": 8, "batch_size": 5, "micro_batch_size": 2, "lr": 0.003}


def write_tiny_model(folder, dropout=0.0):
    vocab = {token: number for number, token in enumerate([END, *sorted(set(LETTERS))])}
    transformers.GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": len(vocab) + 1, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    dropouts = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout}
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return [vocab[END if letter == "." else letter] for letter in LETTERS]


def train_plainly(ctx, folder, tokens, steps):
    """The same steps in one process, with no sharding, no micro-batches and no restart."""
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), FLAGS["lr"])
    loader = dp.ElasticLoader(ctx, torch.tensor(tokens).unfold(0, 8, 8), global_batch_size=FLAGS["batch_size"])
    for batch in [batch for _ in range(steps) for batch in loader][:steps]:
        optimizer.zero_grad()
        labels = batch.masked_fill(batch.roll(1, 1) == 0, -100)  # a document's first token
        model(batch, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.eval()


@pytest.mark.timeout(300)
def test_a_kill_and_a_resize_end_where_plain_training_does(tmp_path):
    tokens = write_tiny_model(tmp_path / "tiny")
    (tmp_path / "text").write_text(TEXT)
    options = {**FLAGS, "model": tmp_path / "tiny", "checkpoint_dir": tmp_path / "checkpoints"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]

    script = [EXAMPLES / "gpt2_fsdp/main.py", tmp_path / "text", *flags, "--steps=27"]
    with start_torchrun(*script, env=without_optional_packages() | {"CUDA_VISIBLE_DEVICES": ""}) as job:
        job.until(lambda: "step 2:" in job.output, timeout=200)
        kill_worker(job, rank=1)
        returncode, output = job.wait(200)
    assert returncode == 0, output
    assert re.findall(r"starting at step \d+ \((\w+)\)", output) == ["fresh", "memory"]

    with dp.CommContext(device="cpu") as ctx:
        args = argparse.Namespace(**options, steps=32, output=tmp_path / "tuned")
        import_example("gpt2_fsdp").train(ctx, args, tokens)
        expected = train_plainly(ctx, tmp_path / "tiny", tokens, steps=32)
    assert dp.load_checkpoint(tmp_path / "checkpoints")["step"] == 32
    tuned = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "tuned")
    probe = torch.tensor([tokens[:8]])
    torch.testing.assert_close(tuned(probe).logits, expected(probe).logits, rtol=0, atol=1e-4)


@pytest.mark.timeout(300)
def test_it_passes_dualplane_verify(tmp_path):
    write_tiny_model(tmp_path / "tiny", dropout=0.1)
    (tmp_path / "text").write_text(TEXT)
    script = [EXAMPLES / "gpt2_fsdp/main.py", "text", "--model=tiny", "--length=8", "--batch-size=10"]
    flags = ["--commits=4", "--nproc-per-node=2"]  # into a second epoch
    code, output = verify(tmp_path, *flags, *script, timeout=280, env=without_optional_packages())
    assert code == 0 and "through 4 resumes, one of them from disk" in output, output
    assert not (tmp_path / "checkpoints").exists()
