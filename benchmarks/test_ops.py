"""Each op on each backend that is present, beside eager torch and torch.compile: `pytest benchmarks`."""

from dataclasses import replace

import pytest
import torch

from vadfast.kernels.backends import UnavailableError, select, select_steps
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.latent_rule import LatentRule
from vadfast.kernels.latents import Latents
from vadfast.kernels.philox import Stream
from vadfast.kernels.steps import DecoderAdam, Problem
from vadfast.kernels.torch_ops.bank import Entries
from vadfast.kernels.torch_ops.networks import BATCH, NetworkData, network_size
from vadfast.kernels.torch_ops.trees import Splits

from .data.shapes import BATCH_SIZE, SHAPES, make_table, wait
from .peers import eager

PEERS = ["eager", "compile"]
RUNNERS = [("cpu", name) for name in ["cpu", "reference", *PEERS]]
if torch.cuda.is_available():
    RUNNERS += [("cuda", name) for name in ["triton", "cuda", "reference", *PEERS]]
ROWS = {"cpu": 16 * BATCH_SIZE, "cuda": 1024 * BATCH_SIZE}
RULE = LatentRule(0.07, betas=(0.9, 0.99))


class Case:
    """One runner on one shape, with data that all runners share the form of."""

    def __init__(self, benchmark, device, name, shape):
        self.benchmark, self.device, self.name, self.shape = benchmark, device, name, shape
        self.peer = name in PEERS
        try:
            self.ops = None if self.peer else select(name, torch.empty(0, device=device).device)
        except UnavailableError as error:
            pytest.skip(str(error))
        count = ROWS[device] * 32 // shape.columns
        self.x = make_table(shape, device, count)
        self.rows = torch.randperm(count, device=device)
        self.latents = Latents(self.randn(count, shape.latents), -1.0)

    def randn(self, *size):
        return torch.randn(size, device=self.device)

    def wrap(self, function):
        torch.compiler.reset()
        return torch.compile(function) if self.name == "compile" else function

    def problem(self):
        shape = self.shape
        floor = torch.full((shape.columns,), 0.01, device=self.device)
        limits = torch.stack([floor - torch.inf, floor + torch.inf])
        sizes = {"latent_dim": shape.latents, "hidden": (shape.hidden,) * 2}
        mlp = Mlp(
            **sizes, noise="column", activation="relu", skip=True, floor=floor, limits=limits, weights=floor
        )
        return Problem(replace(mlp, weights=0.1 * self.randn(mlp.size())), self.x, self.latents, 1, Stream(0))

    def time(self, work):
        """Times `work`, which returns a tensor that must be finite."""

        def finished():
            result = work()
            wait(self.device)
            return result

        finished()  # compiles
        assert self.benchmark(finished).isfinite().all()


@pytest.fixture(params=[(*runner, shape) for shape in SHAPES for runner in RUNNERS], ids="-".join)
def case(request, benchmark):
    device, name, shape = request.param
    benchmark.group = f"{request.function.__name__.removeprefix('test_')}, {shape}, {device}"
    return Case(benchmark, device, name, SHAPES[shape])


def test_masked_gaussian(case):
    """With its gradients."""
    x, rows = case.x, case.rows
    mean, log_std, weights = case.randn(1, *x.shape), 0.1 * case.randn(x.shape[1]), case.randn(1, len(x))
    if not case.peer:
        return case.time(lambda: case.ops.masked_gaussian(x, None, rows, mean, log_std, weights).d_mean)
    filled, seen = x.nan_to_num(), (~x.isnan()).float()
    forward = case.wrap(lambda mean, log_std: eager.log_likelihood(filled[rows], seen[rows], mean, log_std))
    inputs = mean.requires_grad_(), log_std.requires_grad_()
    case.time(lambda: torch.autograd.grad(forward(*inputs), inputs, weights)[0])


def test_reparameterize(case):
    if not case.peer:
        return case.time(lambda: case.ops.reparameterize(case.latents, case.rows, 1, Stream(0))[1])

    def draw(values, rows):
        state = values[rows]
        z, eps = eager.draw(state)
        return z, (0.5 * (eps.square() - z.square()) + state[:, 0, 1]).sum(-1)

    draw = case.wrap(draw)
    case.time(lambda: draw(case.latents.table[:, :1], case.rows)[1])


def test_latent_adam(case):
    table, rows = case.latents.table, case.rows
    z, eps, dz = case.randn(3, len(rows), case.shape.latents)
    steps = torch.zeros(len(rows), device=case.device)
    update = case.wrap(lambda: eager.update(table, steps, rows, table.index_select(0, rows), z, eps, dz))
    start = table.clone()

    def step():
        update() if case.peer else case.ops.latent_adam(case.latents, rows, dz[None], None, Stream(0), RULE)
        wait(case.device)

    def reset():
        table.copy_(start)
        wait(case.device)

    step()
    # One fixed gradient would drive the posteriors ever further, so each round starts afresh.
    case.benchmark.pedantic(step, setup=reset, rounds=20)
    assert table.isfinite().all()


def test_train_step(case):
    rows = case.rows[:BATCH_SIZE]
    if case.peer:
        torch.compiler.reset()
        trainer = eager.Trainer(
            case.x, case.shape.latents, case.shape.hidden, BATCH_SIZE, case.name == "compile"
        )
        return case.time(lambda: trainer.run(rows) or trainer.decoder.raw_std)
    problem = case.problem()
    steps, optimizer = select_steps(case.ops, problem.decoder), DecoderAdam(problem.decoder.weights, 1e-3)
    case.time(lambda: steps.train_step(problem, rows, BATCH_SIZE, torch.ones(1), RULE, optimizer)[0])


def test_infer_steps(case):
    """Ten steps."""
    rows, problem = case.rows[:BATCH_SIZE], case.problem()
    if not case.peer:
        steps = select_steps(case.ops, problem.decoder)
        return case.time(lambda: steps.infer_steps(problem, rows, torch.ones(10), RULE))
    torch.compiler.reset()
    trainer = eager.Trainer(case.x, case.shape.latents, case.shape.hidden, BATCH_SIZE, case.name == "compile")
    trainer.decoder.requires_grad_(False)

    def infer():
        for _ in range(10):
            trainer.move_posteriors(rows)
        return trainer.table[rows[0]]

    case.time(infer)


def test_bank_attention(case):
    """4,096 entries."""
    columns, device = case.shape.columns, case.device
    queries, tags = case.randn(BATCH_SIZE, 3 * columns), case.rows[:BATCH_SIZE].int()
    entries = Entries(
        0.3 * case.randn(4096, 3 * columns),
        case.randn(4096, columns),
        torch.arange(4096, device=device).int(),
    )
    if not case.peer:
        return case.time(
            lambda: case.ops.bank_attention(entries, queries, tags, queries[:, :0].contiguous()).mean
        )

    def attend():
        scores = (queries @ entries.keys.T).masked_fill_(tags[:, None] == entries.tags, -torch.inf)
        return scores.softmax(1) @ entries.values

    case.time(case.wrap(attend))


def test_condition(case):
    """With the sum of the covariances, as in an E-step. The reference is the eager form."""
    if case.peer:
        pytest.skip("its shapes depend on the data")
    columns = case.shape.columns
    x, root = case.x[: BATCH_SIZE * 32 // columns].double(), case.randn(columns, 2 * columns).double()
    precision = root @ root.T / columns
    case.time(lambda: case.ops.condition(precision, x, "covariance").extra)


def test_train_networks(case):
    """Ten steps of a network for each column, with 11 inputs. The reference is the eager form."""
    if case.peer:
        pytest.skip("the reference stands for torch")
    count, device = case.shape.columns, case.device
    start = torch.zeros(count, 3, network_size(11), device=device)
    start[:, 0] = case.randn(count, network_size(11)) / 6
    examples = case.randn(count, 11 * BATCH, 24)
    examples[:, :, -1].abs_()
    data = NetworkData(examples, torch.full((count,), 10 * BATCH, device=device), start.new_ones(count))
    rates = start.new_full((10, 2), 0.005)

    def train():
        case.ops.train_networks(state := start.clone(), data, rates, 0)
        return state

    case.time(train)


def test_run_network(case):
    """Five draws of each row, with 11 inputs."""
    if case.peer:
        pytest.skip("the reference stands for torch")
    count, columns = len(case.x) // 4, case.shape.columns
    mean, std = case.randn(count, columns, 5).double(), case.randn(count, columns).double().abs()
    weights, inputs = case.randn(network_size(11)) / 6, torch.randperm(columns, device=case.device)[:11]
    rows = torch.arange(count, device=case.device)
    case.time(lambda: case.ops.run_network(weights, inputs, mean, std, rows))


def test_grow_trees(case):
    """A tree of depth 7 for each column, on 3,000 cells with 16 inputs."""
    if case.peer:
        pytest.skip("the reference stands for torch")
    trees, cells = case.shape.columns, 3000
    inputs, targets = case.randn(trees * cells, 16), case.randn(trees * cells, 1)
    first = cells * torch.arange(trees, device=case.device)
    ranges, chances = torch.stack([first, first + cells], 1), torch.rand(trees, 127, 2, device=case.device)
    case.time(lambda: case.ops.grow_trees(inputs, targets, ranges, chances, 4, True).inputs)


@pytest.mark.parametrize("each", [1, 50])
def test_run_trees(case, each):
    """Each column has 50 trees of depth 7. A cell goes through them all, or through one of its own."""
    if case.peer:
        pytest.skip("the reference stands for torch")
    case.benchmark.group += f", {each} a cell"
    trees, cells = 50 * case.shape.columns, ROWS[case.device]
    chosen = torch.randint(16, (trees, 127), dtype=torch.uint8, device=case.device)
    splits, leaves = Splits(chosen, case.randn(trees, 127)), case.randn(trees, 128)
    inputs, cell = case.randn(cells, 16), torch.arange(cells, device=case.device)
    first = 50 * (cell * case.shape.columns // cells) + (cell % 50 if each == 1 else 0)
    stop = first + each
    case.time(lambda: case.ops.run_trees(splits, leaves, inputs, first, stop))
