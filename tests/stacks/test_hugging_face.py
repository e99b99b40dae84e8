"""Hugging Face's containers arrive whole through a real context."""

from __future__ import annotations

import importlib.util

import pytest
import torch
from torch.testing import assert_close

import dualplane as dp

pytestmark = pytest.mark.long


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "send": 1, "anything": 2}, "[PAD]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


def check_batch_encodings(ctx):
    import transformers

    def encode(rank):
        return tokenizer()(["send" + " anything" * rank, "anything"], padding=True, return_tensors="pt").to(ctx.device)

    for rank, got in enumerate(ctx.all_gather(encode(ctx.rank))):
        expected = encode(rank)
        assert type(got) is transformers.BatchEncoding
        assert_close(dict(got), dict(expected))
        assert_close(got.input_ids, expected.input_ids)
        assert (got.tokens(0), got.word_ids(0), got.n_sequences) == (expected.tokens(0), expected.word_ids(0), 1)

    plain = transformers.BatchEncoding({"input_ids": [[1, 2]], "text": ["send anything"]})
    got = ctx.broadcast(plain if ctx.rank == 0 else None)
    assert (type(got), dict(got), got.encodings) == (type(plain), dict(plain), None)


def check_model_outputs(ctx):
    from transformers.modeling_outputs import CausalLMOutput

    def output(rank):
        x = torch.full((rank + 1, 2), 1.0 + rank, device=ctx.device, requires_grad=True)
        return CausalLMOutput(logits=x, hidden_states=(x * 2, x * 3))

    mine = output(ctx.rank)
    for gather in (ctx.all_gather, lambda value: dp.autograd.all_gather(ctx, value)):
        gathered = gather(mine)
        for rank, got in enumerate(gathered):
            assert (type(got), list(got), got.loss) == (CausalLMOutput, ["logits", "hidden_states"], None)
            assert got.logits is got["logits"] is got[0]
            assert_close(got.to_tuple(), output(rank).to_tuple())
    sum(got.hidden_states[1].sum() for got in gathered).backward()
    assert mine.logits.grad.unique().tolist() == [6]

    total = ctx.all_reduce(CausalLMOutput(loss=torch.tensor(1.0 + ctx.rank), logits=torch.ones(2)))
    assert (type(total), total.loss.item(), total["logits"].tolist()) == (CausalLMOutput, 3, [2, 2])


def check_configs(ctx):
    import transformers

    flat = transformers.GPT2Config(n_layer=3, dtype=torch.bfloat16, id2label={0: "no", 1: "yes"}, from_a_keyword=[1])
    flat.set_later = "kept"
    nested = transformers.CLIPConfig(text_config={"hidden_size": 64})
    generation = transformers.GenerationConfig(do_sample=True, top_k=7)
    sent = flat, nested, generation
    received = ctx.broadcast(sent if ctx.rank == 0 else None)
    for got, expected in zip(received, sent, strict=True):
        assert (type(got), vars(got), got.to_dict()) == (type(expected), vars(expected), expected.to_dict())
    assert (received[0].set_later, received[0].from_a_keyword, received[1].text_config.hidden_size) == ("kept", [1], 64)


def _all_checks(ctx):
    check_batch_encodings(ctx)
    check_model_outputs(ctx)
    check_configs(ctx)


def test_batch_encodings_model_outputs_and_configs():
    if importlib.util.find_spec("transformers") is None:  # only the ranks import it, and only once: it takes seconds
        pytest.skip("transformers is not installed")
    dp.testing.spawn(_all_checks, 2)
