"""An epoch of `fit` beside the same model in eager torch, taking turns in one run."""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch

import vadfast

from .eager import Trainer
from .shapes import BATCH_SIZE, SHAPES, Shape, make_table, wait


def seconds(work: Callable[[], object], device: str) -> float:
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


def measure(name: str, shape: Shape, device: str, epochs: int, rounds: int) -> None:
    x = make_table(shape, device)
    mask = ~x.isnan()
    eager = Trainer(x, shape.latents, shape.hidden, BATCH_SIZE)

    def fit(epochs: int) -> None:
        vadfast.fit(
            x,
            mask,
            latent_dim=shape.latents,
            hidden=(shape.hidden, shape.hidden),
            activation="relu",
            noise="column",
            importance_samples=1,
            members=1,
            batch_size=BATCH_SIZE,
            epochs=epochs,
            progress=False,
        )

    jobs = [lambda: fit(1), lambda: fit(epochs), lambda: eager.run(torch.randperm(len(x), device=device))]
    times = [[seconds(job, device) for job in jobs] for _ in range(rounds + 1)][1:]  # the first warms up
    one, many, baseline = map(median, zip(*times, strict=True))
    epoch = (many - one) / (epochs - 1)
    print(
        f"| {name} | {baseline * 1e3:.0f} ms | {epoch * 1e3:.0f} ms | {baseline / epoch:.1f}x "
        f"| {(one - epoch) * 1e3:.0f} ms | {baseline * epochs / many:.1f}x "
        f"| {shape.rows * shape.flops_per_row / epoch / 1e9:.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    print("| shape | eager epoch | vadfast epoch | ratio | set-up | ratio with set-up | GFLOP/s |")
    print("|---" * 7 + "|")
    for name, shape in SHAPES.items():
        measure(name, shape, options.device, options.epochs, options.rounds)


if __name__ == "__main__":
    main()
