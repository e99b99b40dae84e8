"""TrainableOnly on real peft models."""

import pytest
import torch

import dualplane as dp
from tests.elastic.items.test_trainable_only import saved_keys, start, weights
from tests.elastic.support import assert_same, descend

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]


def _model(head="GPT2LMHeadModel", seed=0, prepare=None, **lora):
    peft = pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=2, n_head=2, pad_token_id=0)
    model = getattr(transformers, head)(config)
    if prepare:
        prepare(model)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True, lora_dropout=0.1, **lora)).train()


def _train(state, last, at_three=None):
    while state.commits < last:
        if state.commits == 3 and at_three:
            at_three(state.model)
        descend(state.optimizer, state.model(torch.randint(1, 64, (2, 8))).logits.square().mean())
        state.commit()
    return weights(state.model)


def _with_second():
    model = _model()
    model.add_adapter("second", model.peft_config["default"])
    return model


def _use_the_base(model):
    with model.disable_adapter(), torch.no_grad():
        model(torch.ones(1, 8, dtype=torch.long))


def _merge_for_a_while(model):
    model.merge_adapter()
    model.unmerge_adapter()


RUNS = {
    "lora": (_model, _use_the_base, ("lora_",)),
    "tied head": (lambda: _model(modules_to_save=["lm_head"]), None, ("lora_", "modules_to_save")),
    "dora": (lambda: _model(use_dora=True), None, ("lora_",)),
    "second adapter": (_with_second, lambda model: model.set_adapter("second"), ("lora_",)),
    "merged for a while": (_model, _merge_for_a_while, ("lora_", "c_attn.base_layer.weight")),
}


@pytest.mark.parametrize("run", RUNS)
def test_a_resumed_run_has_the_bits_of_an_undisturbed_one(ctx, tmp_path, run):
    make, at_three, kept = RUNS[run]
    expected = _train(start(ctx, tmp_path / "undisturbed", make()), 7, at_three)
    for last in (2, 5, 7):
        state = start(ctx, tmp_path / "resumed", make())
        found = _train(state, last, at_three)
    assert_same(found, expected)
    assert saved_keys(state) == {key for key in expected if any(part in key for part in kept)}
    with pytest.raises(dp.StateError, match=r"frozen weight 'base_model.model.transformer.wte.weight'"):
        start(ctx, tmp_path / "resumed", _shifted(make()))


def _shifted(model):
    model.transformer.wte.weight.data[5] += 1
    return model


def test_a_merged_adapter_comes_back_merged(ctx, tmp_path):
    state = start(ctx, tmp_path, _model())
    _train(state, 6)
    assert state._runtime._committer._repeat is not None
    state.model.merge_adapter()
    state.commit()
    resumed = start(ctx, tmp_path, _model()).model
    for model in (state.model, resumed):
        model.unmerge_adapter()
    assert_same(weights(resumed), weights(state.model))


def test_a_new_head_needs_no_seed(ctx, tmp_path):
    def make(std):
        def prepare(model):
            torch.nn.init.normal_(model.score.weight, std=std)

        return _model("GPT2ForSequenceClassification", prepare=prepare, task_type="SEQ_CLS")

    expected = _train(start(ctx, tmp_path, make(0.1)), 2)
    assert_same(weights(start(ctx, tmp_path, make(0.2)).model), expected)


def test_a_base_that_torchao_has_quantized(ctx, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")

    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 1))
        quantization.quantize_(model[0].requires_grad_(False), quantization.Int8WeightOnlyConfig())
        return start(ctx, tmp_path, model)

    state = make(0)
    descend(state.optimizer, state.model(torch.ones(32)).sum())
    assert saved_keys(state) == {"1.weight", "1.bias"}
    assert make(0).model(torch.ones(32)) == state.model(torch.ones(32))
    with pytest.raises(dp.StateError, match=r"frozen weight '0.weight'"):
        make(1)
