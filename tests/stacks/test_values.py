"""The values of outside packages, sent with no pickle."""

import dataclasses
import enum
import io

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import dualplane as dp
from tests.codec.kinds.test_custom import install
from tests.codec.roundtrip import CODEC, picture, send
from tests.codec.samples import Scaled

pytestmark = pytest.mark.long


@pytest.mark.parametrize("slots", [False, True])
def test_attrs_classes_arrive_equal_and_may_gain_fields(slots, monkeypatch):
    attrs = pytest.importorskip("attrs")
    doubled = {"x": attrs.field(converter=lambda x: 2 * x)}
    options = {"slots": slots, "frozen": True, "unsafe_hash": True, "cache_hash": True}
    older = install(monkeypatch, "things", attrs.make_class("Thing", doubled, **options))
    thing = older("a")
    assert {thing: 1}[send(thing)] == 1
    skeleton, _, _ = CODEC.split(thing)
    gained = {
        "y": attrs.field(default="5", converter=int),
        "z": attrs.field(default=attrs.Factory(lambda self: [self.x], takes_self=True)),
    }
    newer = install(monkeypatch, "things", attrs.make_class("Thing", doubled | gained, **options))
    assert CODEC.join(skeleton, []) == newer("a")


class Stage(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass
class Schema:
    rate: float = 0.1
    stage: Stage = Stage.TRAIN
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1, 2])


def test_omegaconf_configs_arrive_equal_with_their_interpolations_and_flags():
    omegaconf = pytest.importorskip("omegaconf")
    library = omegaconf.OmegaConf
    config = library.create({"width": 8, "model": {"inner": "${width}", "path": "???", "layers": [1, {"a": None}]}})
    config.typed = Schema()
    library.set_struct(config, True)
    library.set_readonly(config.model.layers, True)
    for value in (config, config.model, config.model.layers, config.typed, library.create([(1, 2), b"x"])):
        received = send(value)
        assert (type(received), received) == (type(value), value)
        assert library.to_yaml(received) == library.to_yaml(value)
    received = send(config)
    received.width = 16
    assert (received.model.inner, send(config.model).inner) == (16, 8)
    assert library.is_missing(received.model, "path") and library.to_object(received.typed) == Schema()
    with pytest.raises(omegaconf.errors.ConfigAttributeError):
        send(config.model).unknown = 1
    with pytest.raises(omegaconf.errors.ReadonlyConfigError):
        received.model.layers[1].a = 2


def test_pillow_images_arrive_equal():
    pillow = pytest.importorskip("PIL.Image")
    text = pytest.importorskip("PIL.PngImagePlugin").PngInfo()
    text.add_itxt("title", "é", "fr")
    photo = pillow.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 20).convert("RGB")
    images = [photo.convert(mode) for mode in ("1", "L", "P", "RGB", "RGBA", "CMYK", "I", "F")]
    for name in ("PNG", "JPEG", "GIF", "TIFF", "BMP", "WEBP"):
        photo.save(file := io.BytesIO(), name, dpi=(72, 72), pnginfo=text)
        images.append(pillow.open(file))
    for image in (*images, pillow.new("L", (0, 0))):
        received = send(image)
        assert received == image and received.convert("RGB") == image.convert("RGB")


def test_the_state_of_torchaos_optimizers_travels_as_ordinary_tensors():
    optim = pytest.importorskip("torchao.optim")
    for cls in (optim.AdamW8bit, optim.AdamW4bit, optim.AdamWFp8):
        weight = torch.nn.Parameter(torch.zeros(64, 64))
        moment = cls([weight])._new_buffer(weight, True).copy_(torch.randn(64, 64))
        received = send(moment)
        assert type(received) is type(moment) is not torch.Tensor
        assert torch.equal(received.dequantize(), moment.dequantize())
        assert {type(tensor) for tensor in CODEC.split(moment)[1]} == {torch.Tensor}


def test_a_checkpoint_keeps_them(tmp_path):
    pillow, omegaconf = pytest.importorskip("PIL.Image"), pytest.importorskip("omegaconf")
    kept = [pillow.new("RGB", (300, 200), "red"), omegaconf.OmegaConf.create({"a": 1, "b": "${a}"})]
    odd = [KeyError("k"), Scaled(torch.arange(3), torch.ones(1))]
    with dp.CommContext(device="cpu") as ctx:
        state = dp.State(ctx, {"kept": kept, "odd": odd}, checkpoints=dp.Checkpoints(tmp_path))
        state.sync()
        saved = dp.load_checkpoint(state.save())
    assert saved["kept"] == kept and picture(saved["odd"]) == picture(odd)


def _reduce_dtensors(ctx):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    model(torch.ones(2, 4)).sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 100.0)
    value = norm.item()
    mean = ctx.all_reduce({"norm": norm}, op="mean")["norm"]
    assert (type(mean), mean.item()) == (torch.Tensor, value)
    assert ctx.all_reduce(norm, out=norm) is norm and norm.item() == 2 * value
    dp.autograd.all_reduce(ctx, norm.requires_grad_()).backward()
    assert norm.grad.item() == 2
    with pytest.raises(dp.EncodeError, match="full_tensor"):
        ctx.all_reduce(model.weight)
    for call, total in ((ctx.all_reduce, 4), (lambda pending: ctx.all_gather(pending)[1 - ctx.rank], 2)):
        assert call(functional.all_reduce(torch.ones(100_000), "sum", ctx.control_group)).min() == total


def test_a_replicated_dtensor_is_reduced_as_its_value():
    dp.testing.spawn(_reduce_dtensors, 2, device="cpu")
