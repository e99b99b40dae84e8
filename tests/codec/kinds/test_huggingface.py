"""Hugging Face's batches, outputs and configs arrive whole."""

import pytest
import torch

from dualplane.codec import flatten
from tests.codec.roundtrip import picture, send, send_into


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def model(transformers):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def test_a_batch_from_a_fast_tokenizer(transformers):
    tokenizers = pytest.importorskip("tokenizers")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "bb": 1, "?": 2}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")
    batch = tokenizer(["a bb", "bb"], padding=True, return_tensors="pt")
    received = send(batch)
    assert type(received) is transformers.BatchEncoding
    assert picture(received.data) == picture(batch.data)
    assert (received.is_fast, received.n_sequences, received.tokens(1)) == (True, 1, ["bb", "?"])
    assert received.token_to_chars(0, 1) == (2, 4)
    assert send_into(batch, received).input_ids is received.input_ids


def test_a_models_output_and_its_cache(model):
    tokens = torch.tensor([[1, 2]])
    output = model(tokens, labels=tokens, output_hidden_states=True)
    received = send(output)
    assert picture(received) == picture(output)
    assert received.logits is received["logits"]
    next_logits = [model(tokens[:, :1], each[2]).logits for each in (received, output)]
    assert torch.equal(*next_logits)


def test_an_outputs_tensors_are_leaves_once(model):
    tokens = torch.tensor([[1, 2]])
    tree = flatten(model(tokens, labels=tokens, use_cache=False))
    assert tree.paths() == ["value['logits']", "value['loss']"]
    rebuilt = tree.rebuild([1, 2])
    assert (rebuilt.loss, rebuilt["loss"], rebuilt.to_tuple(), rebuilt.attentions) == (2, 2, (2, 1), None)


def test_a_cache_that_grows_by_itself(transformers):
    cache = send(transformers.DynamicCache())
    cache.update(torch.ones(1, 1, 3, 2), torch.ones(1, 1, 3, 2), 0)
    assert cache.get_seq_length() == 3


def test_configs_keep_attributes_outside_their_fields(transformers, model):
    for config in (transformers.GPT2Config(dtype=torch.bfloat16), transformers.CLIPConfig(), model.generation_config):
        config.my_setting = (1, 2)
        received = send(config)
        assert received == config
        assert picture(received) == picture(config)
        assert received.my_setting == (1, 2)
