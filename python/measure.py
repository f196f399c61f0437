"""Measures `residency.torch.offload` on a GPU, with a model of Llama 2 7B's shape and a mixture of experts.

    python measure.py [row ...] [--peer FILE] [--profile]

Each row is guarded, and says whether its results have the bits of the resident model's. FILE is a Python file with the
functions `streams(model)` and `diffusers(model)`, which offload a model in their own ways and return it.
"""

import argparse
import copy
import cProfile
import functools
import gc
import os
import pstats
import runpy
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peft
import safetensors.torch
import torch
import transformers

import residency
from residency.torch import Offload, _store, offload

MIB = 2**20


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def size_of(module: torch.nn.Module) -> int:
    return sum(p.nbytes for p in module.parameters())


def twin(model: Any, move: Callable[[torch.Tensor], torch.Tensor] = lambda t: t) -> Any:
    """Copies a model's modules. Its weights are shared, unless move copies them."""
    return copy.deepcopy(model, {id(p): torch.nn.Parameter(move(p.data), p.requires_grad) for p in model.parameters()})


class Bench:
    """Each method in ROWS prints a few lines."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.cuda = options, options.device != "sim"
        self.device = torch.device(options.device if self.cuda else "cpu")
        self.shrink = 1 if self.cuda else 32  # sim only tries the script
        self.times: dict[str, float] = {}
        self.results: dict[str, torch.Tensor] = {}
        self.batch = torch.arange(4 * 2048 // self.shrink, device=self.device).reshape(4, -1)

    def build(self, config: Any, device: torch.device | str) -> Any:
        torch.manual_seed(0)
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    @functools.cached_property
    def dense(self) -> Any:
        sizes = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000, "num_attention_heads": 32}
        return self.build(transformers.LlamaConfig(**{name: n // self.shrink for name, n in sizes.items()}), self.device)

    @functools.cached_property
    def on_host(self) -> Any:
        return twin(self.dense, lambda t: t.cpu())

    @functools.cached_property
    def budget(self) -> int:
        """Is what the layers get, and the room for what the peer keeps on the device beside them."""
        return self.options.gib * 2**30 // self.shrink**2 + size_of(self.dense) - size_of(self.dense.model.layers)

    def peer(self, name: str) -> Any:
        return runpy.run_path(self.options.peer)[name]

    def wait(self) -> None:
        if self.cuda:
            torch.cuda.synchronize()

    def timed(self, step: Callable[[], torch.Tensor]) -> tuple[float, torch.Tensor]:
        """Returns the milliseconds that a step took, and its result."""
        start = time.perf_counter()
        result = step()
        self.wait()
        return 1e3 * (time.perf_counter() - start), result

    def measure(
        self,
        name: str,
        way: str,
        step: Callable[[], torch.Tensor],
        warm: int,
        runs: int,
        handle: Offload | None,
        average: Callable[[list[float]], float] = statistics.median,
    ) -> None:
        times, results, before = [], [], {}
        for run in range(warm + runs):
            if handle and run == warm:
                before = handle.stats()
            took, result = self.timed(step)
            times.append(took)
            results.append(result)
        took = self.times[f"{name}, {way}"] = average(times[warm:])
        line = f"{name}, {way}: {took:.1f} ms (" + " ".join(f"{t:.0f}" for t in times) + ")"
        for other in ("resident", "streams", "diffusers"):
            if other != way and f"{name}, {other}" in self.times:
                line += f"; {self.times[f'{name}, {other}'] / took:.2f}x the speed of {other}"
        if way == "resident":
            self.results[name] = torch.stack(results)
        elif name in self.results:
            line += "; same bits" if torch.equal(torch.stack(results), self.results[name]) else "; OTHER BITS"
        if handle:
            now = handle.stats()
            line += f"\n    {(now['uploaded'] - before['uploaded']) / runs / MIB:.0f} MiB uploaded for each"
            line += "".join(
                f", {(now[k] - before[k]) / runs:.0f} {k}" for k in ("misses", "prefetches_used", "prefetches_wasted")
            )
            line += f"; peak {now['device_peak'] / MIB:.0f} of {now['device_budget'] / MIB:.0f} MiB"
        print(line, flush=True)

    def decoder(self, model: Any) -> Callable[[], torch.Tensor]:
        """Feeds fixed tokens, since a random model soon repeats its own, and would then choose the same experts."""
        tokens, cache = iter(self.batch.reshape(-1, 1, 1)[1:]), transformers.DynamicCache(config=model.config)
        return torch.no_grad()(lambda: model(next(tokens), past_key_values=cache, use_cache=True).logits)

    def token(self, way: str, model: Any, handle: Offload | None = None, name: str = "token") -> None:
        decode = self.decoder(model)
        self.measure(name, way, decode, 4, 9, handle)
        if handle and self.options.profile:
            with cProfile.Profile() as profile:
                decode()
                self.wait()
            pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(10)

    def prompt(self, way: str, model: Any, handle: Offload | None = None) -> None:
        step = torch.no_grad()(lambda: model(self.batch, use_cache=False, logits_to_keep=1).logits)
        # Even when resident, the time rises and falls by a tenth every four or five prompts, which makes a median jump.
        self.measure("prompt", way, step, 4, 32, handle, statistics.mean)

    def adapt(self, model: Any) -> Any:
        torch.manual_seed(1)
        config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)

    def train(self, way: str, model: Any, handle: Offload | None = None) -> None:
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.0)

        def step() -> torch.Tensor:  # the loss is compared: attention's backward pass is not deterministic
            optimizer.zero_grad()
            loss = model(self.batch, use_cache=False, logits_to_keep=1).logits.float().logsumexp(-1).mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        self.measure("LoRA step", way, step, 2, 5, handle)

    def offloaded(self, model: Any, budget: int | None, **options: Any) -> Offload:
        start = time.perf_counter()
        handle = offload(model, self.options.device, budget, **options)
        print(f"offload took {time.perf_counter() - start:.1f} s", flush=True)
        return handle

    # The rows. An offload ends with its model, which is quicker than putting the weights back.

    def resident(self) -> None:
        self.token("resident", self.dense)
        self.prompt("resident", self.dense)

    def checkpoint(self) -> None:
        host_budget, state = 2 * 2**30 // self.shrink**2, self.on_host.state_dict()
        with tempfile.TemporaryDirectory(dir=self.options.folder) as folder:
            safetensors.torch.save_file(state, Path(folder, "model.safetensors"))
            self.decoder(self.dense)()  # CUDA's libraries start, as they would for a resident run
            before, start = resident_bytes(), time.perf_counter()
            model = self.build(self.dense.config, "meta")
            with self.offloaded(model, self.budget, host_budget=host_budget, checkpoint=folder) as handle:
                self.decoder(model)()
                self.wait()
                print(f"from the checkpoint to the first token: {time.perf_counter() - start:.2f} s", flush=True)
                self.token("checkpoint", model, handle)
                print(
                    f"the process grew by {(resident_bytes() - before) / MIB:.0f} MiB, with a budget of {host_budget / MIB:.0f}"
                )

    def streams(self) -> None:
        self.token("streams", self.peer("streams")(twin(self.dense)))

    def plain(self) -> None:
        model = twin(self.on_host)
        handle = self.offloaded(model, self.budget)
        self.token("offloaded", model, handle)
        self.prompt("offloaded", model, handle)
        if self.cuda:
            with torch.cuda.stream(torch.cuda.Stream()):
                self.token("offloaded, on another stream", model, handle)

    def compress(self) -> None:
        model = twin(self.on_host)
        self.token("compressed", model, self.offloaded(model, self.budget, compress=True))

    def fits(self) -> None:
        """Takes turns with the resident model at each token. Both wait only for the CPU, whose speed drifts by a tenth."""
        model = twin(self.on_host)
        self.offloaded(model, None)
        decoders = self.decoder(self.dense), self.decoder(model)
        turns = [[self.timed(decode) for decode in decoders] for _ in range(64)]
        resident, ours = (statistics.median(took for took, _ in column) for column in zip(*turns, strict=True))
        bits = "same bits" if all(torch.equal(want, got) for (_, want), (_, got) in turns) else "OTHER BITS"
        print(f"token, everything fits: {ours:.1f} ms, and resident {resident:.1f}; {bits}", flush=True)

    def lora(self) -> None:
        self.train("resident", self.adapt(twin(self.dense)))
        model = twin(self.on_host)
        handle = self.offloaded(model, self.budget)
        self.train("offloaded", self.adapt(model), handle)

    def experts(self) -> None:
        for count, chosen, width in ((16, 2, 2816), (64, 8, 1024)):
            name = f"{chosen} of {count} experts"
            sizes = {"hidden_size": 2048, "intermediate_size": width, "vocab_size": 8192}
            shape = {"num_hidden_layers": 8, "num_local_experts": count, "num_experts_per_tok": chosen, "num_attention_heads": 8}
            config = transformers.MixtralConfig(**{key: n // self.shrink for key, n in sizes.items()}, **shape)
            model = self.build(config, self.device)
            self.token("resident", model, name=name)
            if self.options.peer:
                self.token("diffusers", self.peer("diffusers")(twin(model)), name=name)
            ours = twin(model, lambda t: t.cpu())
            self.token("offloaded", ours, self.offloaded(ours, size_of(model) // 4), name)

    def arrays(self) -> None:
        """Checks DLPack, on streams that are not the device's."""
        array = np.arange(16 * MIB, dtype=np.int32).reshape(16, -1)
        want = 2 * array
        with residency.Tracker() as tracker:
            memory, buffer = tracker.attach(self.options.device, "16MiB"), tracker.register(array)
            for row in range(16):
                stream = torch.cuda.Stream() if self.cuda and row % 2 else None
                with memory.acquire(buffer.read_write(row, row + 1)) as lease, torch.cuda.stream(stream):
                    torch.from_dlpack(lease).mul_(2)
            if self.cuda:
                import cupy

                with cupy.cuda.Stream(non_blocking=True), memory.acquire(buffer.read(0, 1)) as lease:
                    print("arrays, CuPy:", "right" if (cupy.from_dlpack(lease).get() == want[:1]).all() else "WRONG")
        print("arrays, PyTorch:", "right" if (array == want).all() else "WRONG", flush=True)


ROWS = ["resident", "streams", "plain", "compress", "fits", "lora", "experts", "arrays", "checkpoint"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--peer", metavar="FILE")
    parser.add_argument("--gib", type=int, default=6, help="what the dense model's layers get; FILE sets the peer's")
    parser.add_argument("--profile", action="store_true", help="print a cProfile of one token of each offloaded model")
    parser.add_argument("--ahead", type=int, default=_store.AHEAD, help="how many weights are copied before their use")
    parser.add_argument("--folder", help="where to write the checkpoint, of 13 GiB")
    parser.add_argument("--device", default="cuda", help='"sim" tries the script with tiny models')
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    _store.AHEAD = options.ahead
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each token
    bench, failures, start = Bench(options), 0, time.perf_counter()
    for row in options.rows or [row for row in ROWS if row != "streams" or options.peer]:
        print(f"== {row}, at {time.perf_counter() - start:.0f} s", flush=True)
        try:
            getattr(bench, row)()
        except Exception:
            failures += 1
            traceback.print_exc()
        gc.collect()
        torch.cuda.empty_cache()
    print(f"== {failures} rows failed, in {time.perf_counter() - start:.0f} s")
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
