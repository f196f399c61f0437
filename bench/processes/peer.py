"""Times the handoff of a frame between two PyTorch processes that share a CUDA tensor, as main.go does."""

import statistics
import time
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing as mp

WORDS, FRAMES = 16 << 20, 100


def produce(frame: torch.Tensor, pipe: Connection) -> None:
    while pipe.recv():
        began = time.time()
        frame.fill_(1)
        torch.cuda.synchronize()
        pipe.send(began)


def consume(frame: torch.Tensor, began: float) -> float:
    frame.sum()
    torch.cuda.synchronize()
    return (time.time() - began) * 1e6


def main() -> None:
    frame = torch.zeros(WORDS, device="cuda")
    alone = []
    for _ in range(FRAMES):
        began = time.time()
        frame.fill_(1)
        alone.append(consume(frame, began))
    ours, theirs = mp.Pipe()
    producer = mp.get_context("spawn").Process(target=produce, args=(frame, theirs))
    producer.start()
    shared = []
    for _ in range(FRAMES):
        ours.send(True)
        shared.append(consume(frame, ours.recv()))
    ours.send(False)
    producer.join()
    print(f"PyTorch: {statistics.median(alone):.0f} µs in one process, {statistics.median(shared):.0f} between two")


if __name__ == "__main__":
    main()
