"""Tensors: dtypes, layouts, ties, planes, and the ones that are refused."""

import pytest
import torch
from torch.nn import Parameter

from dualplane import EncodeError
from dualplane.codec import Codec, Placement
from dualplane.codec.pool import NO_POOLING
from dualplane.codec.writer import write
from tests.codec.roundtrip import CODEC, DoublesOnDevice, bits, picture, send, send_into
from tests.codec.samples import SAMPLES, Rollout
from tests.support.setups import on

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}, key=str)
GRID = torch.arange(48.0).view(2, 3, 2, 4)
VIEWS = {
    "transposed": GRID.transpose(0, 3),
    "strided": GRID[1, ::2, :, 1::2],
    "expanded": GRID[0, 0, 0].expand(3, 4),
    "windows": GRID.flatten().unfold(0, 4, 1),
    "conj": torch.complex(GRID, GRID).conj(),
    "neg": torch.complex(GRID, GRID).conj().imag,
    "0-dim": GRID[1, 1, 1, 1],
    "empty": GRID[:, :0],
    "with history": GRID.clone().requires_grad_() * 2,
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_arrives_bit_for_bit(dtype):
    data = torch.arange(6 * dtype.itemsize, dtype=torch.uint8).mul(37).remainder(2 if dtype is torch.bool else 255)
    tensor = data.view(dtype).view(2, 3)
    for received in (send(tensor), send([tensor])[0]):
        assert (received.dtype, received.shape, bits(received)) == (dtype, (2, 3), bits(data))


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_handed_over_as_it_is_and_counts_only_its_own_elements(name):
    view = VIEWS[name]
    _, [tensor], [spec] = CODEC.split([view])
    assert tensor is view
    assert spec.nbytes == view.numel() * view.itemsize
    assert picture(send([view])) == picture([view])


def test_the_shortcut_for_one_tensor_writes_what_the_writer_would():
    assert CODEC.split(GRID)[::2] == write(GRID, CODEC.placement, False, NO_POOLING, True)[::2]


@pytest.mark.parametrize(
    ("shape", "memory_format"), [((2, 3, 2, 4), torch.channels_last), ((2, 3, 2, 2, 2), torch.channels_last_3d)]
)
def test_channels_last_is_kept_and_is_the_order_of_sending(shape, memory_format):
    tensor = GRID.view(shape).contiguous(memory_format=memory_format)
    [spec] = CODEC.split(tensor)[2]
    assert spec.row_major(tensor).is_contiguous()
    assert send(tensor).stride() == tensor.stride()


def test_tied_tensors_are_sent_once_and_arrive_tied():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    value = {"state": model.state_dict(), "parameters": [model[0].weight, model[1].weight]}
    assert len(CODEC.split(value)[1]) == 1
    received = send(value)
    first, second = received["parameters"]
    assert first is second
    assert {tensor.data_ptr() for tensor in received["state"].values()} == {first.data_ptr()}
    assert not received["state"]["0.weight"].requires_grad
    assert received["state"]._metadata == value["state"]._metadata


def test_parameters_as_keys_are_the_ones_that_arrive_beside_them():
    parameters = [Parameter(torch.ones(1)), Parameter(torch.ones(1))]
    received, state = send((parameters, {parameters[1]: "second", parameters[0]: "first"}))
    assert [state[parameter] for parameter in received] == ["first", "second"]


def test_two_parameters_over_one_tensor_stay_two_and_stay_tied():
    data = torch.ones(2)
    trained, frozen = send([Parameter(data), Parameter(data, requires_grad=False)])
    assert (trained.requires_grad, frozen.requires_grad) == (True, False)
    assert trained.is_leaf
    assert trained.data_ptr() == frozen.data_ptr()


def test_tensors_that_only_share_an_address_are_not_tied():
    z = torch.complex(torch.arange(4.0), torch.arange(4.0) + 5).view(2, 2)
    views = [z, z.t(), z.conj(), z.view(4), z[:1], z.view(torch.float64), z.imag, z.conj().imag, z[:0], z[:0]]
    assert len(CODEC.split([*views, z.t(), z.conj()])[1]) == len(views)
    assert picture(send(views)) == picture(views)


def test_a_sparse_parameter_and_a_sparse_tensor_in_two_places():
    sparse = SAMPLES["uncoalesced"].double()
    parameter, first, second = send([Parameter(sparse.clone()), sparse, sparse])
    assert parameter.requires_grad
    assert picture(parameter) == picture(Parameter(sparse))
    assert first is second


def test_a_subclass_of_parameter_keeps_requires_grad():
    assert [tensor.requires_grad for tensor in send(SAMPLES["parameters"])] == [True, False, True]


def test_the_placement_decides_the_plane_of_tensors_but_not_of_arrays():
    value = [torch.ones(1), torch.ones(1).double(), torch.ones(1).double().numpy()]
    assert [spec.on_device for spec in Codec(DoublesOnDevice()).split(value)[2]] == [False, True, False]


def test_device_tensors_arrive_on_a_rank_that_has_no_device():
    value = {"dense": torch.ones(2).double(), "sparse": SAMPLES["csr"].double()}
    assert picture(send(value, Codec(DoublesOnDevice()), receiver=CODEC)) == picture(value)
    out = torch.zeros(2).double()
    assert send_into(value["dense"], out, Codec(DoublesOnDevice()), receiver=CODEC).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), r"quantized.*dequantize\(\)"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested.*unbind"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged), "nested.*unbind"),
        (lambda: torch.empty(2, device="meta"), "meta.*no data"),
        (lambda: Parameter(torch.empty(2, device="meta")), "meta.*no data"),
        (lambda: torch.ones(2).to_mkldnn(), "to_dense"),
        (torch.nn.UninitializedParameter, "lazy.*forward"),
        (lambda: torch.masked.masked_tensor(torch.ones(1), torch.tensor([True])), "MaskedTensor.*register_type"),
    ],
)
@pytest.mark.parametrize("allow_pickle", [False, True])
def test_tensors_with_no_elements_of_their_own_are_refused_with_a_remedy(make, remedy, allow_pickle):
    codec = Codec(CODEC.placement, allow_pickle=allow_pickle)
    with pytest.raises(EncodeError, match=rf"^value\['a'\]\.reward cannot be sent.*{remedy}"):
        codec.split({"a": Rollout(make())})
    with pytest.raises(EncodeError, match=rf"^value cannot be sent.*{remedy}"):
        codec.split(make())


def test_a_dtensor_is_refused_with_a_remedy():
    from torch.distributed.tensor import DTensor

    with pytest.raises(EncodeError, match=r"DTensor.*full_tensor\(\).*to_local\(\)"):
        CODEC.split([torch.Tensor._make_wrapper_subclass(DTensor, (2,))])


def splits_gpu_tensors(ctx):
    codec = Codec(Placement(torch.device("cuda")))
    value = [torch.ones(2, device="cuda"), SAMPLES["coo"].cuda(), SAMPLES["bsr"].cuda(), torch.ones(2)]
    skeleton, tensors, specs = codec.split(value)
    assert [spec.on_device for spec in specs] == [True] * 6 + [False]
    received = codec.join(skeleton, [tensor.clone() for tensor in tensors])
    assert [tensor.device for tensor in received] == [tensor.device for tensor in value]
    assert picture([tensor.cpu() for tensor in received]) == picture([tensor.cpu() for tensor in value])
    with pytest.raises(EncodeError, match=r"value\[0\].*is on cuda:0.*ctx\.device"):
        CODEC.split(value)


@on("nccl-1")
def test_gpu_tensors_take_the_data_plane_and_a_foreign_one_is_refused(ranks):
    ranks(splits_gpu_tensors)


@pytest.mark.gpu(real_only="only the default generator is simulated")
def test_a_cuda_generator_goes_on_where_the_senders_stood():
    generator = torch.Generator("cuda").manual_seed(3)
    torch.rand(5, device="cuda", generator=generator)
    received = send(generator)
    assert torch.equal(*(torch.rand(5, device="cuda", generator=each) for each in (received, generator)))
