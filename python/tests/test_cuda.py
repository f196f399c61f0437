"""What a simulated device cannot show: CUDA's kernels, streams and graphs. The models are many units of 2 MiB large."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import diffusers
import peft
import pytest
import torch
from models import TOKENS, generate, llama, mixtral, on_meta, size_of, t5
from torch import nn

import residency
from residency.torch import offload

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WIDE = {"hidden_size": 512, "intermediate_size": 1024, "dtype": torch.bfloat16}
dense = functools.partial(llama, **WIDE, num_hidden_layers=12, tie_word_embeddings=True)


def quarter(model, **options):
    return offload(model, "cuda", size_of(model) // 4, **options)


def resident(model):
    return copy.deepcopy(model).cuda()


@pytest.mark.parametrize(
    "make",
    [
        dense,
        functools.partial(t5, d_model=512, d_ff=2048, num_layers=4),
        *(functools.partial(mixtral, **WIDE, experts_implementation=way) for way in ("eager", "grouped_mm", "batched_mm")),
    ],
)
@pytest.mark.parametrize(("compress", "saved"), [(False, False), (True, False), (False, True), (True, True)])
def test_generate(make, compress, saved, tmp_path):
    model, options = make(), {}
    want = generate(resident(model))
    if saved:
        model.save_pretrained(tmp_path)
        model, options = on_meta(model), {"checkpoint": tmp_path, "host_budget": size_of(model) // 4}
    with quarter(model, compress=compress, **options) as handle:
        assert torch.equal(generate(model), want)
        with torch.inference_mode():
            assert torch.equal(generate(model), want)
    assert handle.stats()["device_peak"] <= size_of(model) // 4 < handle.stats()["uploaded"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_attention_reads_the_weights_of_other_modules(mode):
    model, x = nn.Transformer(512, 8, 3, 3, 1024, batch_first=True).eval(), torch.randn(2, 5, 512).cuda()
    on_device = resident(model)
    with quarter(model), mode():
        assert torch.equal(model(x, x), on_device(x, x))


def test_a_diffusers_pipeline():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(8, block_out_channels=(128, 256), **blocks)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())

    def paint(pipeline):
        return pipeline(generator=torch.manual_seed(1), num_inference_steps=2, output_type="np").images

    want = paint(copy.deepcopy(pipeline).to("cuda"))
    with offload(pipeline, "cuda", size_of(unet) // 4) as handle:
        assert (paint(pipeline) == want).all()
    assert handle.stats()["evictions"] > 0


@pytest.mark.parametrize("make", [dense, functools.partial(mixtral, **WIDE)])
def test_training_lora(make):
    def train(place):
        model = peft.get_peft_model(make(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])).train()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
        place(model)
        for _ in range(3):
            optimizer.zero_grad()
            model(TOKENS.cuda(), labels=TOKENS.cuda()).loss.backward()
            optimizer.step()
        return peft.get_peft_model_state_dict(model)

    torch.testing.assert_close(train(quarter), train(nn.Module.cuda), rtol=0, atol=0)


@pytest.mark.parametrize("compress", [False, True])
def test_streams_that_lag_behind_their_threads(compress):
    model = dense()
    want = resident(model)(TOKENS.cuda()).logits

    def run(lag):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            tokens = TOKENS.cuda()
            torch.cuda._sleep(lag * 10**8)  # cycles, during which the host would like to evict what is yet to be read
            return torch.equal(model(tokens).logits, want)

    with quarter(model, compress=compress), ThreadPoolExecutor(3) as pool:
        assert all(pool.map(run, [1, 0, 2] * 2))


def test_the_card_loses_no_more_than_the_budget_and_gets_it_back():
    def free():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    model = dense(num_hidden_layers=48)
    for _ in range(2):  # the first loads kernels, which stay
        before = free()
        with quarter(model):
            generate(model)
            during = free()
    assert before - during <= size_of(model) // 4 + 2**21  # PyTorch rounds the resident vectors up to a unit
    assert free() == before


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_is_refused_and_the_model_goes_on():
    model, x = nn.Sequential(*(nn.Linear(512, 512) for _ in range(32))), torch.ones(2, 512).cuda()
    want = resident(model)(x)
    with quarter(model), torch.no_grad():
        model(x)
        with pytest.raises(residency.UnsupportedError, match="CUDA graphs"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(x)
        assert torch.equal(model(x), want)
