import pytest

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
