"""The categorical likelihood from end to end, against tables whose true distribution is known."""

import numpy as np
import pandas as pd
import pytest
import torch

import vadfast
from tests.tables import TINY

# P(colour | shape): the first and last colours go together, which no rounded code could show.
CHANCES = {"round": [0.55, 0.05, 0.4], "square": [0.1, 0.8, 0.1]}
COLOURS = np.array(["blue", "green", "red"])


@pytest.fixture(scope="module")
def model():
    random = np.random.default_rng(0)
    shape = random.choice(list(CHANCES), 3000)
    table = pd.DataFrame({"shape": shape, "colour": [random.choice(COLOURS, p=CHANCES[s]) for s in shape]})
    return vadfast.fit(table.mask(random.random(table.shape) < 0.2), effort="fast")


def shares(column):
    return column.value_counts(normalize=True).reindex(COLOURS, fill_value=0).to_numpy()


def test_a_gap_gets_its_likeliest_class(model):
    filled = model.impute(pd.DataFrame({"shape": ["round", "square", None], "colour": [None, None, "red"]}))
    assert filled.to_numpy().tolist() == [["round", "blue"], ["square", "green"], ["round", "red"]]


@pytest.mark.parametrize("shape", CHANCES)
def test_draws_and_samples_follow_the_true_chances(model, shape):
    drawn = pd.concat(model.draw(pd.DataFrame({"shape": [shape] * 500, "colour": None}), n=8))
    np.testing.assert_allclose(shares(drawn["colour"]), CHANCES[shape], atol=0.06)
    new = model.sample(4000)
    np.testing.assert_allclose(shares(new["colour"][new["shape"] == shape]), CHANCES[shape], atol=0.08)


def test_the_probabilities_of_all_rows_are_the_true_ones_and_sum_to_one(model):
    every = pd.DataFrame([(s, c) for s in CHANCES for c in COLOURS], columns=["shape", "colour"])
    probabilities = np.exp(model.log_likelihood(every))
    np.testing.assert_allclose(probabilities, 0.5 * np.ravel(list(CHANCES.values())), atol=0.05)
    assert probabilities.sum() == pytest.approx(1, abs=0.06)


def test_the_history_gives_error_rates(model):
    history = model.history
    assert np.isnan(history["held_out_rmse"]).all()
    assert history["column_mode_error_rate"][1] == pytest.approx(1 - 0.425, abs=0.1)
    assert history["held_out_error_rate"][1] < history["column_mode_error_rate"][1] - 0.08


def clusters(rows, seed=0):
    """Two numbers and their class, 0 to 3. Opposite corners have neighbouring codes."""
    random = np.random.default_rng(seed)
    codes = random.integers(4, size=rows)
    centres = np.array([[2, 2], [-2, -2], [2, -2], [-2, 2]])
    return np.column_stack([centres[codes] + 0.6 * random.standard_normal((rows, 2)), codes])


def linear(seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return torch.nn.Linear(2, 6)


@pytest.mark.parametrize(
    "options",
    [
        {"effort": "fast"},
        {"noise": "column", "epochs": 60},
        *({"decoder": linear(seed), "epochs": 40, "learning_rate": 0.05} for seed in range(3)),
    ],
    ids=["default", "column_noise", *(f"own_decoder_{seed}" for seed in range(3))],
)
def test_numbers_and_classes_inform_each_other(options):
    model, new = vadfast.fit(clusters(500), kinds={2: "category"}, **options), clusters(200, seed=1)
    assert (model.impute(new, [[True, True, False]] * 200)[:, 2] == new[:, 2]).mean() > 0.95
    assert np.abs(model.impute(new, [[False, False, True]] * 200) - new)[:, :2].mean() < 0.7


def test_every_backend_trains_categories_alike(backend, device, only_training_interpreted):
    X, options = torch.tensor(clusters(24)), TINY | {"kinds": {2: "category"}, "epochs": 2, "members": 1}
    ours = vadfast.fit(X.to(device), backend=backend, **options).history["loss"]
    np.testing.assert_allclose(
        ours, vadfast.fit(X, backend="reference", **options).history["loss"], rtol=5e-3
    )


def test_a_scale_of_few_whole_values_is_never_left():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"rating": random.binomial(4, 0.5, 300) + 1, "other": random.standard_normal(300)})
    assert set(vadfast.fit(table, **TINY).sample(5000)["rating"]) == {1, 2, 3, 4, 5}
    assert vadfast.fit(table, bounds={"rating": (0, 9)}, **TINY).sample(5000)["rating"].max() > 5
