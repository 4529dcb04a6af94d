"""Layers that run kernels hold their weights prepacked, and show only the format's own bytes."""

import copy
import io
import weakref

import pytest
import torch

import qdsl
from qdsl.checkpoints import convert, load_folder
from qdsl.nn import Linear, holders
from qdsl.nn.adaptable import AdaptableLinear
from tests.support.architectures import build, gap, run
from tests.support.models import save
from tests.support.operands import quantized, varied
from tests.support.tensors import bits, normal, stored

SIM = "sim:sm_90"
PLACES = [("cpu", SIM), pytest.param("cuda", None, marks=pytest.mark.gpu)]
RECORDS = "gguf_q4_0"  # whose one tensor becomes two of other names

on_each = pytest.mark.parametrize(("device", "backend"), PLACES)


def weight(seed=0):
    return quantized(RECORDS, varied(13, 256, seed=seed))


def layer(device, backend, seed=0):
    return Linear(weight(seed), normal(13, seed=seed), backend=backend).to(device)


def state(module):
    return [(key, bits(tensor.cpu())) for key, tensor in module.state_dict().items()]


def is_prepacked(module):
    return module.held.format != module.format


@on_each
def test_it_holds_one_prepacked_copy(device, backend):
    own, x = layer(device, backend), normal(3, 256).to(device)
    packed = qdsl.prepack(weight().to(device), backend=backend)
    assert own.held.format == packed.format != own.format and stored(own.held) == stored(packed)
    assert sum(each.nbytes for each in own.buffers()) == packed.nbytes + own.format_digest.nbytes
    assert torch.equal(own(x), qdsl.matmul(x, packed, own.bias, None, backend))
    assert is_prepacked(own.half()) and is_prepacked(copy.deepcopy(own))


@pytest.mark.parametrize(("device", "backend"), [("cpu", None), ("cpu", "gpu"), ("meta", SIM)])
def test_it_does_not_where_no_kernel_runs(device, backend):
    assert not is_prepacked(layer(device, backend))


@on_each
def test_what_it_shows_and_saves_is_the_formats_own(device, backend):
    own, plain = layer(device, backend), layer("cpu", None)
    assert state(own) == state(plain) and is_prepacked(own)
    assert own.weight.format == plain.format and stored(own.weight) == stored(plain.weight)
    assert torch.equal(own.weight.T.cpu(), plain.weight.T)
    for is_zip in (True, False):
        torch.save(own, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
        assert own.held.format.name.encode() not in file.getvalue()
        pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        with torch.inference_mode():
            assert torch.equal(pickled(x := normal(3, 256).to(device)), own(x)) and is_prepacked(pickled)
        pickled.load_state_dict(plain.state_dict())
        assert state(pickled) == state(plain)
    assert state(own.cpu()) == state(plain)


@on_each
def test_a_state_is_loaded_in_place_or_assigned(device, backend):
    wanted, x = layer(device, backend, seed=1), normal(3, 256).to(device)
    own, built = layer(device, backend), layer(device, backend).to("meta")
    addresses = [each.data_ptr() for each in own.buffers()]
    own.load_state_dict(layer("cpu", None, seed=1).state_dict())
    built.load_state_dict(wanted.state_dict(), assign=True)
    assert addresses == [each.data_ptr() for each in own.buffers()]
    for each in (own, built):
        assert is_prepacked(each) and state(each) == state(wanted) and torch.equal(each(x), wanted(x))
    with pytest.raises(RuntimeError, match=r"Missing key.*weight_"):
        own.load_state_dict({"bias": own.bias})
    assert state(own) == state(wanted)


@on_each
@torch.no_grad()
def test_it_compiles_whole_and_exports(device, backend):
    own, x = layer(device, backend), normal(3, 256).to(device)

    def parent(x):
        return own(x.to(own.weight.device, own.weight.dtype)) + x @ own.weight.T

    assert torch.equal(torch.compile(parent, backend="aot_eager", fullgraph=True)(x), parent(x))
    assert torch.equal(torch.export.export(own, (x,)).module()(x), own(x))


@on_each
def test_an_adapter_merges_into_it(device, backend):
    own, update = AdaptableLinear(weight().to(device), backend=backend), normal(13, 256)
    own.weight.data += update
    assert is_prepacked(own)
    assert stored(own.weight) == stored(own.format.quantize(weight().dequantize() + update))


@on_each
def test_a_model_never_has_two_copies_and_is_saved_as_convert_would(device, backend, tmp_path, monkeypatch):
    originals, alive = [], []

    def prepack(w, **options):
        originals.append(weakref.ref(w.raw(next(iter(w))).untyped_storage()))
        alive.append(sum(each() is not None for each in originals))
        return qdsl.prepack(w, **options)

    monkeypatch.setattr(holders, "prepack", prepack)
    convert(save(build("mixtral"), tmp_path / "plain"), qdsl.load(RECORDS), tmp_path / "out")
    model = qdsl.nn.swap(build("mixtral").to(device), RECORDS, backend=backend)
    found = [each for each in model.modules() if isinstance(each, holders.QuantizedWeight)]
    assert len(found) == 6 and all(map(is_prepacked, found))
    assert max(alive) == 2  # the stacks of one module of experts
    assert all(each() is None for each in originals)
    plain = qdsl.nn.swap(build("mixtral"), RECORDS)
    assert state(model) == state(plain)
    saved, read = load_folder(save(model, tmp_path / "saved")), load_folder(tmp_path / "out")
    assert all(stored(saved[key]) == stored(q) for key, q in read.items() if isinstance(q, qdsl.Quantized))
    assert gap(run("mixtral", model.cpu()), run("mixtral", plain)) < 0.02
    assert state(qdsl.nn.swap(model, "nf4")) == state(qdsl.nn.swap(plain, "nf4"))
