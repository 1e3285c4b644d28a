import sys

import numpy as np
import pytest

from vadfast.kernels import host, native


@pytest.mark.parametrize("extra", [None, "covariance", "factor"])
def test_condition_needs_no_native_module(monkeypatch, extra):
    random = np.random.default_rng(0)
    root, x = random.normal(size=(5, 5)), random.normal(size=(5, 30)).T
    x[random.random(x.shape) < 0.4] = np.nan
    precision = root @ root.T + np.eye(5)
    wanted = host.condition(precision, x, extra)
    monkeypatch.delattr(native, "builds")
    monkeypatch.setitem(sys.modules, "vadfast.kernels.native.builds", None)
    found = host.condition(precision, x, extra)
    for own, theirs in zip(found[: 3 if extra else 2], wanted, strict=False):
        np.testing.assert_allclose(own, theirs, atol=1e-12)


@pytest.mark.parametrize("shape", [(0, 3, 2), (512, 3, 2), (700, 40, 50), (700, 0, 2), (40, 200, 200)])
def test_a_product_in_blocks_is_the_whole_one(shape):
    random = np.random.default_rng(0)
    rows, matrix = random.normal(size=shape[:2]), random.normal(size=shape[1:])
    np.testing.assert_allclose(host.product(rows, matrix), rows @ matrix, atol=1e-12)
