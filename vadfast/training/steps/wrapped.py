"""The base of the steps that train in another way, on a backend's usual ones."""

from torch import Tensor

from ...kernels.latents import LatentRule
from ...kernels.steps import Problem, Steps, Weighed


class WrappedSteps(Steps):
    """A subclass has its own `train_step`. Whatever else it leaves alone goes to the `inner` steps."""

    def __init__(self, inner: Steps) -> None:
        super().__init__(inner.ops)
        self._inner, self.side_by_side = inner, inner.side_by_side

    def infer_steps(self, problem: Problem, rows: Tensor, schedule: Tensor, rule: LatentRule) -> Tensor:
        return self._inner.infer_steps(problem, rows, schedule, rule)

    def weigh_samples(self, problem: Problem, rows: Tensor, cells: bool) -> Weighed:
        return self._inner.weigh_samples(problem, rows, cells)
