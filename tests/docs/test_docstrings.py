"""Every public function, class and method has a docstring with an example, and the examples run."""

import doctest
import inspect

import pytest

import vadfast
import vadfast.kernels
import vadfast.masks
from vadfast.report import Report


def public_objects():
    """By name. Methods that come from scikit-learn are left to its own manual."""
    found = {"Report": Report}
    for module in (vadfast, vadfast.masks, vadfast.kernels):
        found |= {name: getattr(module, name) for name in module.__all__}
    for class_name, class_ in [item for item in found.items() if inspect.isclass(item[1])]:
        for name, method in inspect.getmembers(class_, inspect.isroutine):
            if not name.startswith("_") and is_ours(method):
                found[f"{class_name}.{name}"] = method
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def is_ours(method):
    return getattr(inspect.unwrap(method), "__module__", "").startswith("vadfast.")


PUBLIC = public_objects()


def test_the_list_has_functions_classes_and_inherited_methods():
    expected = {"fit", "by_value", "Latents", "Report.save", "VADImputer.transform", "VADClassifier.save"}
    assert expected <= set(PUBLIC)
    assert "VADImputer.get_params" not in PUBLIC


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__ or "", {}, name, None, None)
    assert test.examples, f"{name} has no example"
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test).failed == 0  # The runner prints each failure.
