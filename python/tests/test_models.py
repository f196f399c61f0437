"""Models give the same bits as when they are resident."""

import copy
import gc
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import peft
import pytest
import torch
from models import TOKENS, generate, gpt2, llama, llama4, mixtral, size_of, t5
from torch import nn
from torch.autograd import forward_ad

import residency
from residency.torch import _store, offload


def quarter(model, **options):
    return offload(model, "sim", size_of(model) // 4, **options)


@pytest.mark.parametrize("make", [llama, lambda: llama(tie_word_embeddings=True), t5, gpt2, mixtral])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_generate(make, mode):
    model = make()
    want, names = generate(model), [name for name, _ in model.named_parameters()]
    with quarter(model) as handle, mode():
        assert torch.equal(generate(model), want)
        assert [name for name, _ in model.named_parameters()] == names
    assert 0 < handle.stats()["device_peak"] <= size_of(model) // 4 < handle.stats()["uploaded"]
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert [name for name, _ in model.named_parameters()] == names
    assert torch.equal(generate(model), want)


def test_the_order_is_learned_and_part_of_the_model_stays():
    model = llama(num_hidden_layers=12)

    def one_pass():
        before = handle.stats()
        model(TOKENS)
        return {name: value - before[name] for name, value in handle.stats().items()}

    with offload(model, "sim", size_of(model) // 2) as handle, torch.no_grad():
        passes = [one_pass() for _ in range(4)]
        while not passes[-1]["prefetches_used"] and len(passes) < 1000:  # a busy machine can starve the thread that prefetches
            passes.append(one_pass())
    assert passes[-1]["uploaded"] < 0.8 * size_of(model)
    assert passes[-1]["prefetches_used"] > 10 * passes[-1]["prefetches_wasted"]


def test_a_model_that_fits_is_left_ordinary():
    model = llama()
    with offload(model, "sim") as handle:
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        assert handle.stats()["device_peak"] == handle.stats()["uploaded"] >= size_of(model)
    assert handle.stats().uploaded == copy.deepcopy(handle.stats())["uploaded"]
    assert not hasattr(handle.stats(), "speed")


def test_compression_uploads_less():
    model, uploaded = llama(torch.bfloat16, hidden_size=256, intermediate_size=512), {}
    want, state = generate(model), copy.deepcopy(model.state_dict())
    for compress in (False, True):
        with quarter(model, compress=compress) as handle:
            assert torch.equal(generate(model), want)
            uploaded[compress] = handle.stats()["uploaded"]
        assert handle.stats()["device_peak"] <= size_of(model) // 4
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert uploaded[True] < 0.9 * uploaded[False]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_attention_reads_the_weights_of_other_modules(mode):
    torch.manual_seed(0)
    model = nn.Transformer(32, 4, 4, 4, 64, batch_first=True).eval()
    x, y = torch.randn(2, 5, 32), torch.randn(2, 3, 32)
    with mode():
        want = model(x, y)
        with quarter(model):
            assert torch.equal(model(x, y), want)


def test_an_order_that_varies_on_several_threads():
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(16)).requires_grad_(False)

    def walk(seed):
        x = torch.ones(3, 2, 64).transpose(0, 1)
        for layer in random.Random(seed).choices(layers, k=50):
            x = layer(x)
        return x

    want = [walk(seed) for seed in range(6)]
    with quarter(layers), ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(walk, range(6)), want))


def test_layouts_shared_storage_and_recurrent_layers():
    model = nn.ModuleList([*(nn.Conv2d(16, 16, 3) for _ in range(12)), nn.LSTM(4, 4)]).to(memory_format=torch.channels_last)
    model[1].weight = nn.Parameter(model[0].weight.data)
    nn.utils.parametrizations.weight_norm(model[2])

    def run():
        return model[-1](nn.Sequential(*model[:-1])(torch.ones(1, 16, 28, 28))[0])[0]

    want = run()
    with quarter(model):
        assert torch.equal(run(), want)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_tensor_shows_evicted_memory(mode):
    model = llama()
    makers = [
        *(lambda w: w, lambda w: w.data, lambda w: w.t()[3:9], lambda w: w.chunk(4)[1], lambda w: w.t().reshape(-1)),
        *(lambda w: w.view(torch.int32), lambda w: w.cpu().float(), lambda w: torch.ops.aten._unsafe_view(w, [-1])),
        *(lambda w: nn.functional.dropout(w, training=False), lambda w: torch.from_numpy(w.detach().numpy()), lambda w: w[:0]),
    ]
    with mode():
        want = [make(model.lm_head.weight).clone() for make in makers]
        with quarter(model):
            kept = [make(model.lm_head.weight) for make in makers]
            for weight in model.parameters():
                weight.sum()
            assert all(map(torch.equal, kept, want))
            assert kept[2].tolist() == want[2].tolist()
            assert f"{kept[2][0, 0]:.3f}" == f"{want[2][0, 0]:.3f}"
        with pytest.raises(residency.ClosedError, match=r"lm_head\.weight"):
            kept[2].sum()


@pytest.mark.parametrize("options", [{}, {"host_budget": "1MiB"}, {"compress": True}])
def test_state_dict_can_be_saved(options, tmp_path):
    model = llama(torch.bfloat16, hidden_size=256, tie_word_embeddings=True)
    want = copy.deepcopy(model.state_dict())
    with quarter(model, **options):
        state = model.state_dict()
        model.save_pretrained(tmp_path)
    torch.testing.assert_close(state, want, rtol=0, atol=0)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), want, rtol=0, atol=0)


def test_several_models_share_a_budget():
    models = [llama(), gpt2()]
    want, budget = [generate(m) for m in models], size_of(models[0]) // 3
    with offload(models, "sim", budget) as handle:
        assert all(torch.equal(generate(m), w) for m, w in zip(models * 2, want * 2, strict=True))
    assert handle.stats()["device_peak"] <= budget


def test_a_diffusers_pipeline(tmp_path):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(8, block_out_channels=(32, 32), layers_per_block=1, **blocks)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    pipeline.save_pretrained(tmp_path)

    def paint():
        return pipeline(generator=torch.manual_seed(1), num_inference_steps=2, output_type="np").images

    want = paint()
    for checkpoint in (None, tmp_path):
        with offload(pipeline, "sim", size_of(unet) // 4, checkpoint=checkpoint) as handle:
            pipeline.to("cpu")
            assert (paint() == want).all()
        assert handle.stats()["evictions"] > 0


@pytest.mark.parametrize(
    ("make", "adapt_first", "recompute"), [(llama, True, False), (llama, False, True), (mixtral, True, False)]
)
def test_training_lora(make, adapt_first, recompute):
    def train(prepare):
        model = make()
        if not adapt_first:
            prepare(model)
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])).train()
        if recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
        if adapt_first:
            prepare(model)
        for _ in range(3):
            optimizer.zero_grad()
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
        return peft.get_peft_model_state_dict(model)

    torch.testing.assert_close(train(quarter), train(lambda _: None), rtol=0, atol=0)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("compress", [False, True])
def test_only_chosen_experts_are_fetched_and_they_stay(implementation, compress):
    model = mixtral(experts_implementation=implementation, dtype=torch.bfloat16)
    experts = sum(p.nbytes for p in model.parameters() if p.dim() == 3)
    with torch.no_grad():
        want, of_prompt = model(TOKENS[:1, :1]).logits, model(TOKENS).logits
        with offload(model, "sim", size_of(model) // 3, compress=compress) as handle:
            assert torch.equal(model(TOKENS[:1, :1]).logits, want)
            first = handle.stats()["uploaded"]
            assert first < size_of(model) - experts + experts * 2.5 / 16  # two of sixteen are chosen
            model(TOKENS[:1, :1])
            assert handle.stats()["uploaded"] == first
            assert torch.equal(model(TOKENS).logits, of_prompt)


def test_a_choice_of_experts_fetches_for_the_modules_next_stack_too():
    model = mixtral()
    experts, chosen = model.model.layers[0].mlp.experts, torch.tensor([3, 9])
    want = experts.down_proj[chosen]
    with offload(model, "sim", size_of(model) // 2) as handle:
        experts.gate_up_proj[chosen]
        assert torch.equal(torch.stack([experts.down_proj[3], experts.down_proj[9]]), want)
    assert (handle.stats()["prefetches_used"], handle.stats()["prefetches_wasted"]) == (4, 0)


@pytest.mark.parametrize("layers", [16, 160])
def test_a_choice_fetches_no_further_ahead_if_one_module_has_every_layers_stack(layers):
    stacks, chosen = nn.ParameterList(torch.randn(16, 32, 32) for _ in range(layers)), torch.tensor([3, 9])
    want = [stack[expert].clone() for stack in stacks[:4] for expert in chosen.tolist()]
    with offload(stacks, "sim", size_of(stacks) // 2) as handle:
        got = [*stacks[0][chosen], *(stacks[layer][expert].clone() for layer in (1, 2, 3) for expert in chosen.tolist())]
    assert all(map(torch.equal, got, want))
    assert (handle.stats()["prefetches_used"], handle.stats()["prefetches_wasted"]) == (4, 0)


def test_stacks_of_one_module_that_choose_differently_are_guessed_at_only_once():
    stacks = nn.ParameterList(torch.randn(16, 32, 32) for _ in range(2))
    with offload(stacks, "sim", size_of(stacks) * 7 // 8) as handle:
        for expert in range(8):
            stacks[0][torch.tensor([expert])], stacks[1][torch.tensor([expert + 8])]
    assert handle.stats()["uploaded"] <= (16 + 1) * stacks[0][0].nbytes


@pytest.mark.parametrize(("share", "others_stay"), [(2.0, True), (1.9, False)])
def test_the_weights_beside_experts_stay_if_they_leave_half_the_budget(share, others_stay):
    model = mixtral()
    want, others = generate(model), sum(t.nbytes for t in (*model.parameters(), *model.buffers()) if t.dim() < 3)
    with offload(model, "sim", int(share * others)) as handle:
        assert (handle.stats()["resident"] == others) == others_stay
        assert torch.equal(generate(model), want)
    assert handle.stats()["device_peak"] <= share * others


@pytest.mark.parametrize(("compress", "least"), [(False, 11), (True, 20)])
def test_the_weights_beside_experts_leave_room_for_a_stack_that_is_used_whole(compress, least):
    model = llama4(dtype=torch.bfloat16)
    want, stack = generate(model), max(p.nbytes for p in model.parameters())
    for tenths in range(least, 30):
        with offload(model, "sim", stack * tenths // 10, compress=compress):
            assert torch.equal(generate(model), want)


def test_adapters_on_stacked_experts():
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(mixtral(), config)

    def gradients():
        return torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, [p for p in model.parameters() if p.requires_grad])

    want = gradients()
    with quarter(model):
        assert all(map(torch.equal, gradients(), want))
    assert all(map(torch.equal, gradients(), want))


def test_experts_that_are_modules_are_not_fetched_on_a_guess():
    shared, experts = nn.Linear(64, 64), nn.ModuleList(nn.Linear(64, 64) for _ in range(32))
    choices = random.Random(0).choices(experts, k=400)
    with quarter(nn.ModuleList([shared, experts])) as handle, torch.no_grad():
        for expert in choices:
            expert(shared(torch.ones(64)))
    stats = handle.stats()
    assert stats["prefetches_used"] + stats["prefetches_wasted"] < len(choices) / 10


class Inputs(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 2

    def __getitem__(self, i):
        with pytest.raises(residency.ForkedError):
            self.model(TOKENS)
        return TOKENS[i]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_data_loaders():
    model = llama()
    want = model(TOKENS).logits
    with quarter(model):
        (batch,) = torch.utils.data.DataLoader(Inputs(model), 2, num_workers=1, multiprocessing_context="fork")
        assert torch.equal(model(batch).logits, want)


def test_the_memory_goes_with_the_model():
    model = llama()
    want, memory = generate(model), quarter(model)._store.memory
    gc.collect()
    assert torch.equal(generate(model), want)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    with pytest.raises(residency.ClosedError):
        memory.stats()


def linears():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(16)))


def tangent_of(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(torch.ones_like(x), x))).tangent


@pytest.mark.parametrize("transform", [lambda model, x: torch.vmap(model)(x), tangent_of])
def test_gradients_of_an_input_that_hides_its_need_for_them(transform):
    model, x = linears().requires_grad_(False), torch.randn(2, 3, 64, requires_grad=True)
    (want,) = torch.autograd.grad(transform(model, x).sum(), x)
    with quarter(model):
        assert torch.equal(torch.autograd.grad(transform(model, x).sum(), x)[0], want)


@pytest.mark.parametrize(
    "transform", [torch.vmap, torch.func.jacfwd, torch.func.functionalize], ids=lambda transform: transform.__name__
)
def test_transforms_with_no_gradients(transform):
    model, x = linears(), torch.randn(2, 64)
    _store._view_at.cache_clear()  # or the addresses of an earlier test may hide a fault
    with torch.no_grad():
        want = transform(model)(x)
        with quarter(model):
            assert torch.equal(transform(model)(x), want)


def test_a_function_mode_that_keeps_arguments():
    model, kept = linears(), []
    want = [layer.weight.clone() for layer in model]

    class Keep(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is nn.functional.linear:
                kept.append(args[1])
            return func(*args, **kwargs or {})

    with quarter(model), torch.no_grad():
        with Keep():
            model(torch.ones(64))
        assert all(torch.equal(a, b) for a, b in zip(kept, want, strict=True))


def test_a_weight_that_is_parametrized_while_offloaded_comes_back():
    model, x = linears(), torch.ones(2, 64)
    with quarter(model):
        nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())
        want = model(x)
    assert torch.equal(model(x), want)


def test_a_bias_that_is_streamed_too():
    model, x = linears(), torch.ones(2, 64)
    model[0].bias = nn.Parameter(torch.ones(1, 64))
    with torch.no_grad():
        want = model(x)
        with quarter(model):
            assert torch.equal(model(x), want)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast_does_not_keep_a_copy_of_each_lease(mode):
    model, x = linears(), torch.randn(3, 2, 64).transpose(0, 1)
    with mode(), torch.autocast("cpu"):
        want = model(x)
    with quarter(model), mode(), torch.autocast("cpu"), torch.profiler.profile(profile_memory=True) as profile:
        assert all(torch.equal(model(x), want) for _ in range(8))
    assert sum(event.self_cpu_memory_usage for event in profile.key_averages()) < size_of(model)


def test_the_scratch_of_one_operation_leaves_room_for_the_next():
    model = nn.ParameterList(torch.randn(rows, 256, dtype=torch.bfloat16) for rows in [128] * 24 + [1024])
    want = torch.cat(list(model[:10])), model[-1].clone()
    with offload(model, "sim", 1280 << 10, compress=True):
        for _ in range(2):
            assert torch.equal(torch.cat(list(model[:10])), want[0])
            assert torch.equal(model[-1].clone(), want[1])


def test_the_exit_waits_for_the_step_of_a_daemon_thread():
    program = """if True:
        import atexit, threading, time
        atexit.register(lambda: finished.wait())  # runs after the package's own
        import torch
        from residency.torch import offload
        begun, finished = threading.Event(), threading.Event()
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
        want, handle = model[0].weight.clone(), offload(model, "cpu", host_budget="3MiB")
        def slow(leased):
            begun.set()
            time.sleep(0.5)
            print(torch.equal(leased[0], want))
        weight = model[0].weight
        def run():
            weight.stored.store.run([(weight.stored, weight.like)], slow)
            finished.set()
            threading.Event().wait()
        threading.Thread(target=run, daemon=True).start()
        begun.wait()
    """
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120).stdout == "True\n"
