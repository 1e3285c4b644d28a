import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast import masks

X = correlated(rows=20_000)
GROUPS = list("aabbcc")
WAYS = {
    "at_random": {},
    "by_columns": {"columns": [0]},
    "by_value": {},
    "by_group": {"groups": GROUPS},
}


@pytest.mark.parametrize("ratio", [0, 0.2, 0.8, 1])
def test_the_share_hidden_is_the_ratio(ratio):
    for mask in (
        masks.at_random(X, ratio),
        masks.by_value(X, ratio),
        masks.by_columns(X, ratio, columns=[0])[:, 1:],
    ):
        assert np.abs(1 - mask.mean(0) - ratio).max() < 0.012
    assert abs(1 - masks.by_group(X, ratio, groups=GROUPS).all(1).mean() - ratio) < 0.012


@pytest.mark.parametrize("way", WAYS)
def test_a_mask_is_seeded_and_keeps_existing_gaps(way):
    partial = hide(X[:200])
    first, again, other = (getattr(masks, way)(partial, 0.3, seed=seed, **WAYS[way]) for seed in (1, 1, 2))
    assert first.dtype == bool
    assert not first[np.isnan(partial)].any()
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert np.array_equal(getattr(masks, way)(torch.tensor(partial), 0.3, seed=1, **WAYS[way]), first)


def test_what_each_way_depends_on():
    independent = np.random.default_rng(0).standard_normal((20_000, 3))

    def link(mask):
        """[column of values, column of gaps]."""
        return np.corrcoef(independent.T, ~mask[:, 1:].T)[:3, 3:]

    assert np.abs(link(masks.at_random(independent, 0.3))).max() < 0.03
    mask = masks.by_columns(independent, 0.3, columns=[0])
    assert mask[:, 0].all()
    assert (np.abs(link(mask)) > 0.1).tolist() == [[True, True], [False, False], [False, False]]
    assert (link(masks.by_value(independent, 0.3)) > 0.1).tolist() == [
        [False, False],
        [True, False],
        [False, True],
    ]
    assert masks.by_columns(X, 0.5).all(0).sum() == 2


def test_a_mask_is_not_tied_to_data_from_the_same_seed():
    uniform = np.random.default_rng(0).random((2000, 5))
    assert abs(uniform[~masks.at_random(uniform, 0.3)].mean() - 0.5) < 0.03
    assert "masks" in vadfast.__all__


def test_ties_are_hidden_alike_wherever_they_stand():
    hidden = ~masks.by_value(np.zeros((20_000, 1)), 0.3)
    assert abs(hidden[:10_000].mean() - hidden[10_000:].mean()) < 0.02


def test_groups_go_together_and_never_all_of_them():
    together, dropped = masks.at_random(X, 0.5, groups=GROUPS), masks.by_group(X, 1, groups=GROUPS)
    assert np.array_equal(together[:, ::2], together[:, 1::2])
    assert np.array_equal(dropped[:, ::2], dropped[:, 1::2])
    shares = np.bincount(dropped[:, ::2] @ [1, 2, 4], minlength=8) / len(X)
    np.testing.assert_allclose(shares, [0, *[1 / 6] * 6, 0], atol=0.01)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_frames_mask_suits_fit_and_spares_identifiers(library):
    table = library.DataFrame(
        {"kind": ["a", None, "b", "a"] * 50, "id": range(200), "x": X[:200, 0], "y": X[:200, 1]}
    )
    mask = masks.by_columns(table, 0.5, columns=["x"])
    assert mask[:, 1:3].all()
    assert not mask[1::4, 0].any()
    assert 0.3 < mask[:, 3].mean() < 0.7
    with pytest.warns(UserWarning, match="passed through"):
        assert vadfast.fit(table, mask, **TINY).schema["kind"] == "category"


def test_a_file_gets_the_mask_of_its_table(tmp_path):
    table = pd.DataFrame(hide(X[:200]), columns=list("abcdef"))
    table.to_parquet(tmp_path / "in.parquet")
    assert np.array_equal(masks.by_value(tmp_path / "in.parquet", 0.3), masks.by_value(table, 0.3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: masks.at_random(X, 30), "from 0 to 1"),
        (lambda: masks.at_random(X, float("nan")), "from 0 to 1"),
        (lambda: masks.at_random(X, "0.3"), "must be a number"),
        (lambda: masks.at_random(X, 0.3, groups=[[0, 1], [2, 3]]), "one label for each of X's 6 columns"),
        (lambda: masks.by_group(X, 0.3, groups=[0] * 6), "two different labels"),
        (lambda: masks.by_columns(X, 0.3, columns=[9]), "columns names column 9"),
        (lambda: masks.by_columns(X, 0.3, columns=0), "must be a list"),
        (lambda: masks.by_columns(X, 0.3, columns=range(6)), "another to hide"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
