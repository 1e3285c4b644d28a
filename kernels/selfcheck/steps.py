"""The self-checks of whole steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..decoder import Mlp
from ..latent_rule import LatentRule
from ..latents import Latents
from ..reference import ReferenceOps
from ..steps import DecoderAdam, Problem, Steps
from .comparison import CPU, RULE, STEP_TOLERANCE, STREAM, TABLE_ROWS, Results, compare, uniform_cells

_Uniform = Callable[..., Tensor]
_COLUMNS, _SAMPLES = 37, 7


@torch.inference_mode(False)  # the reference's steps use autograd
def check_steps(steps: Steps, device: torch.device) -> None:
    """Sizes are not compiled into the tile kernels, so one decoder tries them.

    It has several blocks of each kind of column.
    """
    _check(steps, device, ("train_step", "infer_steps", "weigh_samples"), 17, (5, 50), (18, 2))


@torch.inference_mode(False)
def check_fused(steps: Steps, device: torch.device, op: str, latents: int, width: int, depth: int) -> None:
    """One op, on a decoder that the fused kernels pad to these sizes. It has several heads of each kind.

    The op "wide" is both of the wide kernels.
    """
    _check(steps, device, (op,), latents - 3, (width - 5,) * depth, (18, 2, 13))


def _check(
    steps: Steps,
    device: torch.device,
    ops: tuple[str, ...],
    latents: int,
    hidden: tuple[int, ...],
    classes: tuple[int, ...],
) -> None:
    def results(steps: Steps, device: torch.device, dtype: torch.dtype) -> Results:
        uniform = partial(uniform_cells, torch.Generator(CPU).manual_seed(0), device, dtype)
        problem = _problem(uniform, latents, hidden, classes)
        for op in ops:
            for output, value in _OPS[op](steps, problem, uniform).items():
                yield op, output, value

    expected = results(Steps(ReferenceOps()), CPU, torch.float64)
    compare(steps.ops, device, results(steps, device, torch.float32), expected, STEP_TOLERANCE)


def _problem(uniform: _Uniform, latents: int, hidden: tuple[int, ...], classes: tuple[int, ...]) -> Problem:
    cells, limits = 2 * uniform(TABLE_ROWS, _COLUMNS) - 1, uniform(2, _COLUMNS) / 4 + 0.6
    limits[0] *= -1
    cells = cells.masked_fill(cells < limits[0], -torch.inf).masked_fill(cells > limits[1], torch.inf)
    x = torch.cat([cells, *((uniform(TABLE_ROWS, 1) * count).floor() for count in classes)], dim=1)
    x = x.masked_fill(uniform(*x.shape) < 0.25, torch.nan)
    decoder = Mlp(
        latent_dim=latents,
        hidden=hidden,
        activation="silu",
        skip=True,
        noise="cell",
        classes=classes,
        floor=uniform(_COLUMNS) / 4,
        limits=limits,
        weights=uniform(0),
    )
    decoder.weights = (uniform(decoder.size()) - 0.5) * (4 / (hidden[-1] + latents) ** 0.5)
    counts = torch.arange(TABLE_ROWS, dtype=torch.int32, device=x.device)
    table = uniform(TABLE_ROWS, 3, 2, latents) - 0.7
    table[:, 2] += 1.2
    return Problem(decoder, x, Latents._over(table, counts), _SAMPLES, STREAM)


def _train_step(steps: Steps, problem: Problem, uniform: _Uniform) -> dict[str, Tensor | None]:
    """The last two batches replay a graph."""
    weights, rows = problem.decoder.weights, uniform(TABLE_ROWS).argsort()
    optimizer = DecoderAdam(weights, 0.05)
    optimizer.moments[1], optimizer.steps = 1, 1000
    bound, gradient = steps.train_step(
        problem, rows, 19, _schedule(), RULE, optimizer, 2 * uniform(TABLE_ROWS)
    )
    trained = {"bound": bound, "gradient": gradient, "decoder": weights, "moment": optimizer.moments}
    return {**trained, "table": problem.latents.table, "step count": problem.latents.steps}


def _infer_steps(steps: Steps, problem: Problem, uniform: _Uniform) -> dict[str, Tensor | None]:
    rows, sgd = uniform(TABLE_ROWS).argsort()[:9], LatentRule(rate=0.1, adam=False, clip=1)
    return {"bound": steps.infer_steps(problem, rows, _schedule()[:2], sgd), "table": problem.latents.table}


def _weigh_samples(steps: Steps, problem: Problem, uniform: _Uniform) -> dict[str, Tensor | None]:
    rows = uniform(TABLE_ROWS).argsort()[:4]
    return steps.weigh_samples(replace(problem, samples=19), rows, True)._asdict()


def _decode(steps: Steps, problem: Problem, uniform: _Uniform) -> dict[str, Tensor | None]:
    decoder, z = problem.decoder, uniform(TABLE_ROWS, 2, problem.decoder.latent_dim) - 0.5
    return {"output": steps.decode(decoder, z), "log_lik": steps.decode(decoder, z, problem.x)}


def _gauss_newton(steps: Steps, problem: Problem, uniform: _Uniform) -> dict[str, Tensor | None]:
    """One step, which is far too long for rounding to decide whether it is kept."""
    start = problem.latents.mean.contiguous()
    return steps.gauss_newton(problem.decoder, problem.x, start, 1, True)._asdict()


def _find_modes(
    steps: Steps, problem: Problem, uniform: _Uniform, is_fused: bool = True
) -> dict[str, Tensor | None]:
    """Two such rounds. Only Triton has the op, so any other backend takes them one by one."""
    decoder, x, start = problem.decoder, problem.x, problem.latents.mean.contiguous()
    places = uniform(len(x)).argsort().int()
    if steps.ops.name != "triton":
        first = steps.gauss_newton(decoder, x, start, 1, False)
        mode = steps.gauss_newton(decoder, x, first.z, 1, False)
        log_evidence = mode.log_lik - 0.5 * mode.z.square().sum(1) - 0.5 * mode.log_det
        return {"outputs": mode.outputs, "log_lik": mode.log_lik, "log_evidence": log_evidence}
    from ..triton.fused.calls import PackedMlp
    from ..triton.laplace import Modes, Rounds
    from ..triton.lists import RowList
    from ..triton.wide.calls import WideMlp

    assert isinstance(decoder, Mlp)
    found = Modes(x.new_empty(len(x), decoder.outputs), x.new_empty(len(x)), x.new_empty(len(x)))
    chosen = RowList(places, places.new_full((1,), len(x)))
    network = PackedMlp(decoder) if is_fused else WideMlp(decoder)
    network.find_modes(x, start, None, chosen, Rounds(1, 2, -1.0), found)
    return found._asdict()


def _wide(steps: Steps, problem: Problem, uniform: _Uniform) -> dict[str, Tensor | None]:
    decoder, x, z = problem.decoder, problem.x, uniform(TABLE_ROWS, 2, problem.decoder.latent_dim) - 0.5
    if steps.ops.name != "triton":
        outputs, log_lik = steps.decode(decoder, z), steps.decode(decoder, z, x)
    else:
        from ..triton.wide.calls import WideMlp

        assert isinstance(decoder, Mlp)
        outputs, log_lik = z.new_empty(len(z), 2, decoder.outputs), z.new_empty(len(z), 2)
        WideMlp(decoder).decode(z.flatten(0, 1), x, outputs, log_lik)
    return {"decoded": outputs, "score": log_lik} | _find_modes(steps, problem, uniform, is_fused=False)


def _schedule() -> Tensor:
    return torch.tensor([1.0, 0.5, 0.8], dtype=torch.float32, device=CPU)


_OPS = {
    "train_step": _train_step,
    "infer_steps": _infer_steps,
    "weigh_samples": _weigh_samples,
    "decode": _decode,
    "gauss_newton": _gauss_newton,
    "find_modes": _find_modes,
    "wide": _wide,
}
