"""The noise: Philox's known answers, and normals that are normal and independent."""

import math

import pytest
import torch

from vadfast.kernels.philox import Stream, derive_key
from vadfast.kernels.torch_ops.noise import normals, philox

# (counter, key, output) for Philox4x32-10: zeros, ones, and the digits of pi.
KNOWN_ANSWERS = [
    ([0, 0, 0, 0], 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        0x299F31D0A4093822,
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]
ROWS, STREAM = 8192, Stream(5)


def draw(stream=STREAM, step=0, samples=1, size=8):
    return normals(stream, torch.arange(ROWS), torch.full((ROWS,), step), samples, size, torch.float64)


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
def test_known_answers(counter, key, output):
    assert [int(word) for word in philox(list(torch.tensor(counter)), key)] == output


def test_the_normals_are_normal():
    eps = draw(samples=4).flatten()
    count = len(eps)
    for power, moment, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(eps.pow(power).mean() - moment) < 4 * math.sqrt(variance / count)
    # Kolmogorov-Smirnov at the 0.1% level.
    distance = (torch.special.ndtr(eps.sort().values) - (torch.arange(count) + 0.5) / count).abs().max()
    assert distance < 1.95 / math.sqrt(count)


@pytest.mark.parametrize("power", [1, 2])  # squares would show a shared radius
def test_latents_samples_steps_rows_and_keys_are_uncorrelated(power):
    others = [Stream(6), Stream(5 + 2**32), Stream(5, first_row=1), Stream(5, first_row=2**32)]
    columns = torch.cat([*draw(samples=2), draw(step=1)[0], *(draw(other)[0] for other in others)], dim=1)
    correlation = torch.corrcoef(columns.pow(power).T).fill_diagonal_(0)
    assert correlation.abs().max() < 5 / math.sqrt(ROWS)


def test_a_shard_draws_its_share_of_the_whole():
    assert torch.equal(draw(Stream(5, first_row=100))[:, :-100], draw()[:, 100:])
    assert torch.equal(draw(Stream(5, first_row=1, row_stride=2))[:, : ROWS // 2], draw()[:, 1::2])


def test_a_stride_of_zero_gives_every_row_the_same_noise():
    torch.testing.assert_close(draw(Stream(5, 3, row_stride=0)), draw()[:, 3:4].expand(1, ROWS, 8))


def test_more_samples_or_latents_extend_the_noise():
    torch.testing.assert_close(draw(samples=3, size=9)[:2, :, :5], draw(samples=2, size=5))


def test_keys_differ_by_seed_purpose_and_member():
    keys = {derive_key(seed, purpose, member) for seed in (-1, 0, 1) for purpose in "ab" for member in (0, 1)}
    assert len(keys) == 12
    assert all(0 <= key < 2**64 for key in keys)
