"""The rule that updates rows' posteriors."""

import math
from dataclasses import dataclass

MAX_LATENTS = 4096


@dataclass(frozen=True)
class LatentRule:
    """How a step moves a row's posterior."""

    rate: float
    prior: bool = True  # add the pull of log N(z; 0, I) - log q(z)
    learn_std: bool = True  # otherwise log_std and its moments are left alone
    adam: bool = True  # otherwise plain SGD, which leaves all moments alone
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    clip: float = math.inf  # SGD's limit on each element of the gradient


# With this rule and log std, a step sees each row's mean as it is, and moves only the decoder.
STILL, POINT = LatentRule(0.0, prior=False, learn_std=False, adam=False), -30.0
