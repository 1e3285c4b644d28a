"""gather_inputs and tree_inputs: the reference on worked cases, and Triton against it bit for bit."""

import pytest
import torch

from tests.kernels.problems import gathering
from tests.kernels.target import call, same_bits
from vadfast.kernels.reference import ReferenceOps
from vadfast.kernels.torch_ops.cells import INPUTS


def test_each_cell_gets_its_own_features_inputs_from_its_own_row():
    problem = gathering(20)
    [found] = call(ReferenceOps(), "gather_inputs", problem)
    for own, row, feature in zip(found, problem["row"], problem["feature"], strict=True):
        assert torch.equal(own, problem["values"][row, problem["inputs"][feature]].float())


def test_spare_places_take_stds_and_gaps_are_moved_above_the_rest():
    means, stds = torch.full((1, INPUTS), 0.5), torch.full((1, INPUTS), 0.25)
    means[0, 1:3], stds[0, 1:3] = torch.tensor([1e6, -1]), torch.tensor([0, 2])
    plain, moved = ReferenceOps().tree_inputs(means, stds, True)[0].split(INPUTS)
    assert plain.tolist() == [0.5, 6e4, -1, *[0.25] * 10, 2, 0, 0.25]
    assert moved.tolist() == [32.5, 16, 31, *[32.5] * 13]
    assert torch.equal(ReferenceOps().tree_inputs(means, stds, False)[0], plain)


@pytest.mark.parametrize("cells", [0, 1, 150])
def test_triton_gives_the_references_bits(triton_target, cells):
    problem = gathering(cells)
    [means] = triton_target.run("gather_inputs", problem, misaligned=tuple(problem))
    assert same_bits(means, *call(ReferenceOps(), "gather_inputs", problem))
    for flagged in (False, True):
        problem = {"means": means**17, "stds": means.flip(0).relu(), "flagged": flagged}
        [found] = triton_target.run("tree_inputs", problem, misaligned=tuple(problem))
        assert same_bits(found, *call(ReferenceOps(), "tree_inputs", problem))
