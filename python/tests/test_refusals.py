"""What cannot work raises an error that names it."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import residency
from residency.torch import _store, offload

X = torch.ones(2, 64)


@pytest.fixture
def model():
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))


def train(model):
    model(X).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize(
    ("misuse", "text"),
    [
        (train, "changing it"),
        (lambda m: m[0].weight.data.t().zero_(), "changing it"),
        (lambda m: torch.add(X, 1, out=m[0].weight.data[:2]), "changing it"),
        (lambda m: setattr(m[0].weight, "data", torch.ones(64, 64)), "replacing its data"),
        (lambda m: m.half(), "converting"),
        (lambda m: m[0].weight.data_ptr(), "address"),
        (lambda m: torch.from_dlpack(m[0].weight.data), "address"),
        (lambda m: torch.empty(0).set_(m[0].weight.untyped_storage()), "its storage"),
        (lambda m: m[0].weight.storage(), "its storage"),
        (lambda m: setattr(torch.ones(64, 64), "data", m[0].weight.data), "another tensor's data"),
        (torch.inference_mode(lambda m: setattr(torch.ones(64, 64), "data", m[0].weight)), "another tensor's data"),
        (lambda m: torch.empty(0).set_(m[0].weight.data), "another tensor's data"),
        (lambda m: torch.empty(0).set_(m[0].weight.data, 0, (4,), (1,)), "another tensor's data"),
        (torch.inference_mode(lambda m: torch.empty(0).set_(m[0].weight, 0, (4,), (1,))), "another tensor's data"),
        (lambda m: m[0].weight.data.set_(m[1].weight.data), "changing it"),
        (lambda m: m.share_memory(), "sharing"),
        (copy.deepcopy, "copying"),
        (lambda m: pickle.dumps(m[0].weight), "pickling"),
    ],
)
def test_misuse_of_a_weight(model, misuse, text):
    want = model(X)
    with offload(model, "sim", "64KiB"):
        with pytest.raises(residency.UnsupportedError, match=rf"0\.weight is offloaded.*{text}"):
            misuse(model)
        assert torch.equal(model(X), want)


def test_code_that_takes_the_address_by_itself_gets_none(model):
    with offload(model, "sim", "64KiB"), pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(model[0].weight.data)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_tensors_can_still_have_their_data_replaced(mode):
    with mode(), FakeTensorMode():
        tensor = torch.ones(2)
        tensor.data = torch.ones(3)
        assert tensor.shape == (3,)
        assert tensor.set_(torch.ones(8), 0, (4,), (1,)).shape == (4,)


def test_other_subclasses_still_judge_what_can_be_their_data():
    class Unique(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            assert func is torch.ops.aten._has_compatible_shallow_copy_type.default
            return False

    with torch.inference_mode(), pytest.raises(RuntimeError, match="incompatible"):
        torch.Tensor._make_wrapper_subclass(Unique, (2,)).data = torch.Tensor._make_wrapper_subclass(Unique, (2,))


def test_changing_the_state_dict_is_noticed(model):
    with offload(model, "sim", "64KiB"):
        with pytest.raises(RuntimeError, match=r"0\.weight is offloaded"):
            model.load_state_dict(model.state_dict())
        model.state_dict()["1.weight"].zero_()
        for mode in (torch.no_grad, torch.enable_grad):
            with pytest.raises(residency.UnsupportedError, match=r"1\.weight was changed"), mode():
                model(X)


def test_an_error_of_the_model_ends_its_step(model):
    want = model(X)
    with offload(model, "sim", "20KiB"), torch.no_grad():
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(3))
        with pytest.raises(residency.OutOfMemoryError, match=r"0\.weight and 1\.weight"):
            model[0].weight @ model[1].weight
        assert torch.equal(model(X), want)


def test_compiling_gives_the_same_bits(model):
    model.extend([nn.Unflatten(1, (32, 2)), nn.Conv1d(32, 32, 1)])  # whose weight the compiler meets itself
    want = model(X)
    with offload(model, "sim", "64KiB"), torch.no_grad():
        compiled = torch.compile(model, backend="aot_eager")
        assert all(torch.equal(compiled(X), want) for _ in range(3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("frozen", [False, True])
def test_a_trace_has_no_leased_tensor(model, frozen):
    want = model(X)
    with offload(model.requires_grad_(not frozen), "sim", "64KiB"):
        assert torch.equal(torch.jit.trace(model, X)(X), want)
    convolutions = nn.Sequential(*(nn.Conv1d(32, 32, 3, padding=1) for _ in range(8))).requires_grad_(not frozen)
    with offload(convolutions, "sim", "64KiB"), pytest.raises(residency.UnsupportedError, match=r"jit\.trace"):
        torch.jit.trace(convolutions, torch.ones(1, 32, 4))


def test_cuda_graphs(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0x1000 + index, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert _store._cuda_stream(1)() == 0x1001
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(residency.UnsupportedError, match="CUDA graphs"):
        _store._cuda_stream(1)()


class Packed(nn.Parameter):
    pass


@pytest.mark.parametrize(
    ("make", "text"),
    [(lambda: Packed(X), "Packed: quantised"), (lambda: nn.Parameter(X.to_sparse()), "sparse")],
)
def test_kinds_of_tensor(model, make, text):
    model[2].weight = make()
    with pytest.raises(residency.UnsupportedError, match=rf"2\.weight is a {text}"):
        offload(model, "sim", "64KiB")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"device": "mps"}, residency.InvalidError, "mps"),
        ({"device": "cuda:99"}, residency.DeviceError, "no CUDA device 99"),
        ({"device": "cpu", "device_budget": "1GiB"}, residency.InvalidError, "host_budget"),
        ({"device": "sim", "host_budget": "much"}, residency.InvalidError, "host_budget"),
        ({"device": "sim", "device_budget": "8KiB"}, residency.OutOfMemoryError, "weight needs 16384 B"),
        ({"model": "gpt2", "device": "sim"}, residency.InvalidError, "str"),
        ({"model": [nn.Linear(1, 1), "gpt2"], "device": "sim"}, residency.InvalidError, "str"),
    ],
)
def test_bad_arguments_leave_the_model_alone(model, options, error, text):
    before = list(model.parameters())
    with pytest.raises(error, match=text):
        offload(**{"model": model} | options)
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))


def test_offloading_twice(model):
    with offload(model, "sim", "64KiB"), pytest.raises(residency.InvalidError, match="offloaded already"):
        offload(model, "sim", "64KiB")


def test_an_optimizer_from_before_raises_until_the_handle_is_closed(model):
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model[0].weight.clone()
    with offload(model, "sim", "64KiB"), pytest.raises(residency.UnsupportedError, match=r"optimizer.*0\.weight"):
        optimizer.step()
    model(X).sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, before)


def test_a_failure_at_the_end_leaves_the_model_alone(model, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError  # as when the device has less room than its budget

    want, before = model(X), list(model.parameters())
    monkeypatch.setattr(model[-1], "_apply", fail)
    with pytest.raises(torch.OutOfMemoryError):
        offload(model, "sim", "64KiB")
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert not any("forward" in vars(layer) or layer._state_dict_hooks for layer in model)
    assert torch.equal(model(X), want)
