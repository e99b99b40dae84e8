"""`from_pretrained` opens what `dualplane export` writes, and gives the same logits."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dualplane as dp
from dualplane.cli import main
from tests.integrations.hugging_face import script
from tests.integrations.hugging_face.test_restarts import FSDP2
from tests.integrations.support import Start, assert_same_bits

pytestmark = [pytest.mark.long, pytest.mark.timeout(240)]

TOKENS = {"vocab_size": 49, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}),
    "tied": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "untied": ("LlamaForCausalLM", LLAMA),
    "tied_by_hand": ("LlamaForCausalLM", LLAMA),
    "t5": ("T5ForConditionalGeneration", {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}),
    "experts": ("MixtralForCausalLM", LLAMA | {"num_local_experts": 4}),  # save_pretrained splits and renames them.
}


def build(name):
    transformers.set_seed(0)
    cls = getattr(transformers, MODELS[name][0])
    model = cls._from_config(cls.config_class(**TOKENS, **MODELS[name][1]))
    if name == "tied_by_hand":
        model.lm_head.weight = model.model.embed_tokens.weight
    return model.eval()


def save_all(folder):
    with dp.CommContext(device="cpu") as ctx:
        mesh = init_device_mesh("cpu", (ctx.world_size,))
        items = {name: build(name) for name in MODELS}
        items |= {f"sharded_{name}": fully_shard(build(name), mesh=mesh) for name in MODELS}
        dp.State(ctx, items, checkpoints=dp.Checkpoints(folder / "commits")).save()


def assert_opens_as(model, folder, *flags):
    model.config.save_pretrained(folder / "export")
    assert main(["export", str(folder.parent / "commits"), str(folder / "export"), *flags]) == 0
    opened, report = type(model).from_pretrained(folder / "export", output_loading_info=True)
    assert not any(report.values()), report
    assert_same_bits(opened.state_dict(), model.state_dict())
    tokens = torch.arange(1, 9)[None]
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    assert_same_bits(opened(tokens, **inputs).logits, model.eval()(tokens, **inputs).logits)
    return opened


def test_models_of_every_kind_whole_and_sharded(launcher, tmp_path):
    launcher.run(save_all, tmp_path, [Start(2)])
    for name in MODELS:
        model = build(name)
        for item, size in ((name, "5GB"), (f"sharded_{name}", "4kB")):
            opened = assert_opens_as(model, tmp_path / item, "--item", item, "--max-shard-size", size)
            assert (opened.lm_head.weight is opened.get_input_embeddings().weight) == (name in ("gpt2", "tied", "t5"))


ADAPTERS = {
    "lora": ("tied", {}),
    "dora": ("untied", {"use_dora": True, "target_modules": "all-linear", "modules_to_save": ["lm_head", "norm"]}),
    "biases": ("gpt2", {"bias": "all", "fan_in_fan_out": True, "target_modules": ["c_attn"], "lora_bias": True}),
    "embedding": ("untied", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tokens": ("tied", {"trainable_token_indices": [2, 3]}),
    "experts": ("experts", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}


def adapted(name, adapter_name="default"):
    import peft

    base, options = ADAPTERS[name]
    model = peft.get_peft_model(build(base), peft.LoraConfig(r=3, **options), adapter_name)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    return model.eval()


def save_adapters(folder):
    import peft

    with dp.CommContext(device="cpu") as ctx:
        models = {name: adapted(name, "mine") for name in ADAPTERS}
        models["sharded"] = fully_shard(adapted("dora"), mesh=init_device_mesh("cpu", (ctx.world_size,)))
        models |= {name: adapted("dora") for name in ("merged", "half", "two")}
        models["half"].get_submodule("base_model.model.model.layers.0.mlp.up_proj.lora_A").requires_grad_(False)
        models["two"].add_adapter("other", peft.LoraConfig())
        models["two"].set_requires_grad(["default", "other"])
        models["wrapper"] = torch.nn.ModuleDict({"net": adapted("lora")})
        items = {name: dp.TrainableOnly(model) for name, model in models.items()}
        state = dp.State(ctx, items, checkpoints=dp.Checkpoints(folder / "commits"))
        state.sync()
        models["merged"].merge_adapter()
        state.save()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_gives_an_adapter_file(launcher, tmp_path, capsys):
    import peft

    launcher.run(save_adapters, tmp_path, [Start(2)])
    tokens = torch.arange(1, 9)[None]
    for item, name in ({name: name for name in ADAPTERS} | {"sharded": "dora", "wrapper.net": "lora"}).items():
        out = tmp_path / item
        model = adapted(name)
        model.peft_config["default"].save_pretrained(out)
        assert main(["export", str(tmp_path / "commits"), str(out), "--item", item, "--max-shard-size=1"]) == 0
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        assert expected.keys() <= load_file(out / "adapter_model.safetensors").keys()
        opened = peft.PeftModel.from_pretrained(build(ADAPTERS[name][0]), out)
        assert_same_bits(opened(tokens).logits, model(tokens).logits)
    refused = {"merged": "in a merge", "half": "frozen too", "two": "several adapters", "wrapper": "not a PeftModel"}
    for item, reason in refused.items():
        assert main(["export", str(tmp_path / "commits"), str(tmp_path / "refused"), "--item", item]) == 1
        assert reason in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, FSDP2], ids=["DDP", "FSDP2"])
def test_a_trainer_s_checkpoint(launcher, tmp_path, options):
    outcome = launcher.run(
        script.fine_tune, tmp_path, [Start(2)], elastic={"checkpoints": True}, max_steps=2, **options
    )
    model = script.make_model(tmp_path)
    model.load_state_dict(outcome.results[0]["weights"]["model"])
    assert_opens_as(model, tmp_path / "tuned")
