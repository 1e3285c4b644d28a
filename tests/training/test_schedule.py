import pytest

from vadfast.model.settings import Options
from vadfast.training.schedule import Schedule


@pytest.mark.parametrize(
    ("scores", "peak"), [([1.0, 1.1, 1.2], 0.15), ([1.004, 1.0, 1.2], 0.15), ([1.1, 1.0, 1.2], 1)]
)
def test_a_restart_is_gentle_only_if_the_first_check_was_as_good_as_any(scores, peak):
    schedule = Schedule(100, 10, fixed=False)
    schedule.scores = dict(enumerate(scores, 1))
    restarted = Schedule.from_state(schedule.best().state())
    assert restarted.factors(0).max() == pytest.approx(peak)


@pytest.mark.parametrize(("budget", "stalls"), [(12, True), (100, False)])
def test_a_slow_rise_ends_a_run_that_has_no_checks_left(budget, stalls):
    schedule = Schedule(budget, 10, fixed=False)
    schedule.scores = {1: 1.0, 2: 1.01, 3: 1.03, 4: 1.04}
    assert schedule.stalled(noise=0.05) == stalls


@pytest.mark.parametrize(("gain", "epochs"), [(0.001, 61), (0.02, 70), (1, 136)])
def test_the_fall_is_as_long_as_the_last_checks_repay(gain, epochs):
    schedule = Schedule(100, 10, fixed=False)
    schedule.scores = {10: gain, 13: gain, 17: gain, 23: 0, 30: 0, 39: 0}
    schedule.size_fall()
    assert schedule.epochs == epochs
    assert schedule.factors(39).min() == 1
    assert 0 < schedule.factors(epochs - 1).min() < 0.01


def test_too_few_checks_leave_the_fall_as_planned():
    schedule = Schedule(12, 10, fixed=False)
    schedule.scores = {1: 4.0, 2: 3.0, 3: 2.0, 4: 1.0}
    schedule.size_fall()
    assert schedule.epochs == 12


@pytest.mark.parametrize(
    ("given", "samples"),
    [
        ({}, [1, 4]),
        ({"importance_samples": 3}, [3, 3]),
        ({"epochs": 5}, [2, 2]),
        ({"preset": "paper"}, [1, 1]),
    ],
)
def test_the_samples_vary_only_where_they_are_left_to_fit(given, samples):
    options = Options(
        **{"preset": "default", "effort": "fast", "seed": 0, "latent_optimizer": "adam"} | given
    )
    settings = options.for_table(100, 4, own_decoder=False).for_latents(4)
    assert [settings.samples_at(0.5), settings.samples_at(1)] == samples
