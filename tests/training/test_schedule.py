import pytest

from vadfast.training.schedule import Schedule


@pytest.mark.parametrize(("scores", "peak"), [([1.0, 1.1, 1.2], 0.15), ([1.1, 1.0, 1.2], 1)])
def test_a_restart_is_gentle_only_if_the_first_check_was_the_best(scores, peak):
    schedule = Schedule(100, 10, fixed=False)
    schedule.scores = dict(enumerate(scores, 1))
    restarted = Schedule.from_state(schedule.best().state())
    assert restarted.factors(0).max() == pytest.approx(peak)
