"""Making, checking and storing a `PackedWeight`."""

import copy
import io
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from packed_weights import gptq, weight
from safetensors.torch import load_file

from qgemm import PackedWeight, SpecError
from qgemm.frontend.packed.joining import concatenate, split

# Random layers that each layout's makers packed, and the weights that they stand for. The makers:
# AutoAWQ 0.2.7, AutoGPTQ 0.7.1, GPTQModel 7.3.4, compressed-tensors 0.10.2 and 0.21.0, NVIDIA's
# Model Optimizer 0.49.0, transformers 5.27.1 (unpacking) and bitsandbytes 0.51.0.
LAYERS = defaultdict(dict)
for key, tensor in load_file(Path(__file__).with_name("checkpoints.safetensors")).items():
    LAYERS[key.rpartition("/")[0]][key.rpartition("/")[2]] = tensor
EXPECTED = {name: tensors.pop("expected").float() for name, tensors in LAYERS.items()}
NF4 = LAYERS.pop("nf4/bitsandbytes")["weight"]
OPTIONAL = {"g_idx", "weight_g_idx", "weight_zero_point", "weight_shape"}
FORMATS = ("int4", "uint4", "int8", "uint8", "nf4", "mxfp4", "nvfp4")


def load(name, **changes):
    return PackedWeight.from_checkpoint(name.partition("/")[0], LAYERS[name] | changes)


@pytest.mark.parametrize("name", LAYERS)
def test_each_layout_means_what_its_makers_meant(name):
    packed, expected = load(name), EXPECTED[name]
    rounding = 2e-7 if packed.format == "nvfp4" else 0  # its two scales, in another order
    torch.testing.assert_close(packed.dequantize(), expected, rtol=rounding, atol=0)
    assert packed.shape == expected.shape
    assert packed.nbytes <= 1.03 * sum(x.nbytes for x in LAYERS[name].values())

    stacked = load(name, **{key: torch.stack([x, x]) for key, x in LAYERS[name].items()})
    assert torch.equal(stacked.dequantize(), packed.dequantize().expand(2, *packed.shape))
    on_meta = {key: x.to("meta") for key, x in LAYERS[name].items() if key != "weight_shape"}
    assert load(name, **on_meta).shape == packed.shape


def test_nf4_rounds_as_bitsandbytes_does():
    assert torch.equal(PackedWeight.quantize(NF4, "nf4").dequantize(), EXPECTED["nf4/bitsandbytes"])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("order", ["none", "shared", "each", "unequal"])
@pytest.mark.parametrize(("k", "size"), [(96, 32), (72, 32), (40, 40)])
def test_any_g_idx_is_kept_without_loss(bits, order, k, size):
    tensors, expected = gptq(3, 8, k, size=size, bits=bits, order=order)
    assert torch.equal(PackedWeight.from_checkpoint("gptq_v2", tensors).dequantize(), expected)


def test_symmetric_zero_points_are_dropped():
    tensors, _ = gptq(8, 64)
    tensors["qzeros"] = torch.full_like(tensors["qzeros"], 0x77777777)
    formats = [PackedWeight.from_checkpoint(x, tensors).format for x in ("gptq", "gptq_v2")]
    assert formats == ["int4", "uint4"]


@pytest.mark.parametrize("name", LAYERS)
def test_a_missing_or_misshapen_tensor_is_named(name):
    for key, tensor in LAYERS[name].items():
        wrong = [tensor.to(torch.complex64), tensor.tolist(), tensor[None, None, None]]
        wrong += [None] * (key not in OPTIONAL)
        axes = range(name == "awq/autoawq" and key == "qweight", tensor.dim())  # or groups of 96
        wrong += [torch.cat([tensor, tensor, tensor], axis) for axis in axes]
        wrong += [tensor.to("meta")] * (key != "weight_shape")
        for value in wrong:
            with pytest.raises(SpecError, match=rf"\b{key}\b"):
                load(name, **{key: value})


def test_other_faults_of_a_checkpoint():
    name = "gptq/autogptq_4bit_reordered"
    index = LAYERS[name]["g_idx"]
    assert load(name, bias=torch.ones(3)).shape == (32, 64)
    for changes, message in [
        ({"g_idx": index + 1}, "g_idx holds groups from 1 to 2"),
        ({"g_idx": index - 1}, "g_idx holds groups from -1 to 0"),
        ({"g_idx": None, "gidx": index}, "did you mean 'g_idx'"),
    ]:
        with pytest.raises(SpecError, match=message):
            load(name, **changes)
    with pytest.raises(SpecError, match="did you mean 'compressed-tensors'"):
        PackedWeight.from_checkpoint("compressed_tensors", {})


@pytest.mark.parametrize("name", ["gpt-oss/transformers", "compressed-tensors/symmetric"])
def test_it_shares_no_memory_with_its_checkpoint(name):
    tensors = copy.deepcopy(LAYERS[name])
    packed = load(name, **tensors)
    for tensor in tensors.values():
        tensor.zero_()
    assert torch.equal(packed.dequantize(), EXPECTED[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("format", "steps"), [("int4", 14), ("uint4", 15), ("int8", 254), ("uint8", 255)]
)
@pytest.mark.parametrize("size", [32, -1])
def test_integers_are_within_half_a_step(dtype, format, steps, size):
    w = torch.randn(2, 6, 96) * torch.logspace(-3, 3, 6)[:, None]
    w[0, 0], w[0, 1], w[0, 2] = 0, w[0, 1].abs(), -w[0, 2].abs()
    w = w.to(dtype)
    groups, rounded = (
        x.float().unflatten(-1, (-1, 96 if size < 0 else size))
        for x in (w, PackedWeight.quantize(w, format, size).dequantize())
    )
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    span = high - low if format[0] == "u" else 2 * torch.maximum(high, -low)
    assert ((rounded - groups).abs().amax(-1) <= 0.505 * span / steps + 2**-24).all()


@pytest.mark.parametrize("format", FORMATS)
def test_experts_are_rounded_apart_and_k_may_end_inside_a_group(format):
    w = torch.randn(2, 4, 168) * torch.tensor([1e-3, 1e3])[:, None, None]
    stacked = PackedWeight.quantize(w.requires_grad_(), format)
    assert (stacked.shape, stacked.format) == (w.shape, format)
    for values, expert in zip(stacked.dequantize(), w.detach(), strict=True):
        assert torch.equal(values, PackedWeight.quantize(expert, format).dequantize())
        assert (values - expert).norm() < 0.15 * expert.norm()
    assert PackedWeight.quantize(w.to("meta"), format).nbytes == stacked.nbytes


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_stays_so(format, value):
    w = torch.randn(2, 64).index_fill(1, torch.tensor(3), value)
    assert not PackedWeight.quantize(w, format).dequantize()[:, 3].isfinite().any()


def test_bad_arguments_of_quantize():
    w = torch.ones(4, 64)
    for arguments, message in [
        ((w, "int3"), "format is 'int3'"),
        ((w, "int4", 48), "group_size is 48"),
        ((w, "mxfp4", 64), "'mxfp4' needs 32"),
        ((w[0], "int4"), r"weight has shape \(64,\)"),
        ((w[:, :63], "nf4"), "an even k"),
        ((w.int(), "int4"), "weight has dtype"),
    ]:
        with pytest.raises(SpecError, match=message):
            PackedWeight.quantize(*arguments)
    with pytest.raises(SpecError, match="keeps its format"):
        weight("int4", 4, 64).to(torch.float16)


@pytest.mark.parametrize("kind", [*FORMATS, "shared", "unequal"])
def test_saving_copying_and_moving(kind):
    packed = weight(kind, 8, 64)
    copies = [copy.deepcopy(packed)]
    for zipped in (True, False):
        torch.save(packed, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
        copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in copies:
        assert torch.equal(other.dequantize(), packed.dequantize())
        assert other.parts["codes"].data_ptr() != packed.parts["codes"].data_ptr()
        assert other.parts["codes"].stride() == packed.parts["codes"].stride()
    assert packed.to("cpu") is packed and packed.to("meta").device.type == "meta"


@pytest.mark.parametrize("format", ["uint4", "nf4", "mxfp4"])
def test_weights_join_along_n_and_split_into_views(format):
    parts = [weight(format, n, 256) for n in (8, 24)]
    whole = concatenate(parts)
    assert torch.equal(whole.dequantize(), torch.cat([x.dequantize() for x in parts]))
    assert torch.equal(split(whole, [8, 24])[1].dequantize(), parts[1].dequantize())
    for kind in ("nvfp4", "shared"):  # each has its own global scale, or order
        assert concatenate([weight(kind, 8, 64), weight(kind, 8, 64)]) is None
    assert concatenate([parts[0], weight("int8", 8, 256)]) is None
