import copy
import os

import accelerate
import peft
import pytest
import safetensors.torch
import torch
from models import generate, gpt2, llama, mixtral, on_meta, size_of, t5
from torch import nn

import residency
from residency.torch import offload


@pytest.mark.parametrize("make", [llama, lambda: llama(tie_word_embeddings=True), t5, gpt2, mixtral])
@pytest.mark.parametrize("device", ["sim", "cpu"])
def test_a_model_on_meta_runs_from_its_shards(make, device, tmp_path):
    original = make()
    original.save_pretrained(tmp_path, max_shard_size="200KB")
    model, budget = on_meta(original), size_of(original) // 3
    with offload(model, device, budget if device == "sim" else None, budget, tmp_path) as handle:
        assert torch.equal(generate(model), generate(original))
        torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert max(handle.stats()["device_peak"], handle.stats()["host_peak"]) <= budget
    assert handle.stats()["evictions"] > 0
    assert model.lm_head.weight.is_meta


@pytest.mark.parametrize("budget", ["1GiB", "1MiB"])
@pytest.mark.parametrize(("dtype", "compress"), [(torch.float32, False), (torch.bfloat16, True)])
def test_the_model_keeps_its_dtype_and_its_ties(budget, dtype, compress, tmp_path):
    original = llama(torch.bfloat16, hidden_size=256, tie_word_embeddings=True)
    original.save_pretrained(tmp_path)
    resident = type(original).from_pretrained(tmp_path, dtype=dtype)
    with accelerate.init_empty_weights():
        model = type(original)._from_config(resident.config, dtype=dtype).eval()
    with offload(model, "sim", budget, checkpoint=tmp_path / "model.safetensors", compress=compress):
        assert torch.equal(generate(model), generate(resident))


@pytest.mark.parametrize("own", [None, 1.1])
def test_the_folders_settings_for_generate_apply_unless_the_model_has_its_own(own, tmp_path):
    original = llama()
    original.generation_config.repetition_penalty = 1.5
    original.save_pretrained(tmp_path)
    model = on_meta(original)
    if own:
        model.generation_config.repetition_penalty = own
    with offload(model, "sim", size_of(model) // 4, checkpoint=tmp_path):
        assert model.generation_config.repetition_penalty == (own or 1.5)
    (tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(residency.FileError, match=r"generation_config\.json"):
        offload(on_meta(original), "sim", checkpoint=tmp_path)


def test_a_model_whose_weights_went_back_to_meta_refuses_to_run_until_it_has_some(tmp_path):
    original, x = nn.Sequential(*[nn.Linear(64, 64, bias=False) for _ in range(8)]), torch.ones(64)
    safetensors.torch.save_model(original, tmp_path / "model.safetensors")
    model = copy.deepcopy(original).to("meta")
    for _ in range(2):
        with offload(model, "sim", size_of(model) // 4, checkpoint=tmp_path):
            assert torch.equal(model(x), original(x))
        with pytest.raises(residency.ClosedError, match=r"0\.weight"):
            model(x)
    model.load_state_dict(original.state_dict(), assign=True)
    assert torch.equal(model(x), original(x))


def test_adapters_that_were_added_before_a_checkpoint_are_named(tmp_path):
    original = llama()
    original.save_pretrained(tmp_path)
    model = peft.get_peft_model(on_meta(original), peft.LoraConfig(target_modules=["q_proj"]))
    for given in (model, model.get_base_model()):
        with pytest.raises(residency.FileError, match="add them after"):
            offload(given, "sim", checkpoint=tmp_path)


def test_a_checkpoint_of_the_base_model(tmp_path):
    original = gpt2()
    original.transformer.save_pretrained(tmp_path)
    model = on_meta(original)
    with offload(model, "sim", size_of(model) // 4, checkpoint=tmp_path):
        assert torch.equal(generate(model), generate(original))


def save_over_shards(model, folder):
    model.save_pretrained(folder, max_shard_size="200KB")
    model.save_pretrained(folder)  # which leaves the index


def save_as_in_the_hubs_cache(model, folder):
    model.save_pretrained(folder / "blobs", max_shard_size="200KB")
    for i, file in enumerate(list((folder / "blobs").iterdir())):
        (folder / file.name).symlink_to(file.rename(file.with_name(str(i))).relative_to(folder))


@pytest.mark.parametrize(
    "save", [save_over_shards, save_as_in_the_hubs_cache, lambda m, f: m.save_pretrained(f, max_shard_size="200KB", variant="v")]
)
def test_folders_as_they_are_left(save, tmp_path):
    original, folder = llama(), tmp_path / "modèle [v1.2]"
    save(original, folder)
    model = on_meta(original)
    with offload(model, "sim", size_of(model) // 4, checkpoint=folder):
        assert torch.equal(generate(model), generate(original))


def test_the_usual_file_is_preferred_to_a_variants_shards(tmp_path):
    original = llama()
    original.save_pretrained(tmp_path)
    llama(torch.float16).save_pretrained(tmp_path, max_shard_size="100KB", variant="fp16")
    model = on_meta(original)
    with offload(model, "sim", checkpoint=tmp_path):
        assert torch.equal(generate(model), generate(original))


@pytest.fixture
def layers(tmp_path):
    """Returns a model on meta, and the file that has its weights."""
    model, path = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))), tmp_path / "weights.safetensors"
    safetensors.torch.save_file(model.state_dict(), path)
    return model.to("meta"), path


def rewrite(path, changes):
    tensors = safetensors.torch.load(path.read_bytes()) | changes
    safetensors.torch.save_file({name: t for name, t in tensors.items() if t is not None}, path)


@pytest.mark.parametrize(
    ("damage", "error", "text"),
    [
        (lambda p: p.unlink(), residency.FileError, "has none"),
        (lambda p: os.truncate(p, 5000), residency.FileError, "not a safetensors file"),
        (lambda p: p.write_bytes(p.read_bytes() + b"more"), residency.FileError, "not a safetensors file"),
        (lambda p: p.with_name("other.safetensors").touch(), residency.FileError, "other.safetensors"),
        (lambda p: p.with_name("model.safetensors.index.json").write_text("[]"), residency.FileError, "weight_map"),
        (lambda p: rewrite(p, {"3.weight": None}), residency.FileError, "no tensor 3.weight"),
        (lambda p: rewrite(p, {"3.weight": torch.ones(2, 2)}), residency.FileError, "3.weight has the shape"),
        (lambda p: rewrite(p, {"3.weight": torch.ones(64, 64, dtype=torch.int8)}), residency.UnsupportedError, "quantised"),
    ],
)
def test_a_bad_checkpoint_leaves_the_model_alone(layers, damage, error, text):
    model, path = layers
    damage(path)
    with pytest.raises(error, match=text):
        offload(model, "sim", "64KiB", checkpoint=path.parent)
    assert all(type(p) is nn.Parameter and p.is_meta for p in model.parameters())


def test_a_file_that_is_truncated_later(layers):
    model, path = layers
    with offload(model, "sim", "64KiB", checkpoint=path):
        os.truncate(path, 0)
        with pytest.raises(residency.FileError, match=path.name):
            model(torch.ones(64))


def test_what_is_on_meta_needs_a_value(layers):
    model, path = layers
    with pytest.raises(residency.InvalidError, match=r"0\.weight is on the meta device"):
        offload(model, "sim")
    model.register_buffer("scale", torch.ones(1, device="meta"), persistent=False)
    with pytest.raises(residency.UnsupportedError, match="buffer scale"):
        offload(model, "sim", checkpoint=path)


def test_an_optimizer_whose_parameters_came_from_before_the_checkpoint(layers):
    model, path = layers
    optimizer = torch.optim.SGD(model.to_empty(device="cpu").parameters(), 0.1)
    offload(model, "sim", checkpoint=path).close()
    with pytest.raises(residency.UnsupportedError, match=r"optimizer has 0\.weight"):
        optimizer.step()


def test_closing_puts_back_the_parameters_that_are_still_referred_to(layers):
    model, path = layers
    weight = model[0].weight
    offload(model, "sim", "64KiB", checkpoint=path).close()
    assert model[0].weight is weight and weight.is_meta
