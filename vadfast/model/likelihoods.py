"""The likelihood of each sort of column, and of a whole row.

A row is its numeric columns, then each categorical column's class number. It is float64 in the user's units,
and float32 in the model's. Its *expectation* is wider: the numbers' means in the user's units, then the
probability of every class.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtr

from ..data.transform import Transform
from ..kernels.decoder import Decoded, Decoder
from ..kernels.likelihood import first_classes, one_hot
from ..kernels.ops import Ops

BEYOND = 0.5  # how far past its limit a network sees a censored cell


def encode(transform: Transform, values: Tensor, clipped: bool = True) -> Tensor:
    """Rows in the user's units, to the model's."""
    numbers, codes = values.tensor_split([transform.columns], dim=1)
    return _joined([transform.encode(numbers, clipped), codes])


def decode(transform: Transform, x: Tensor) -> Tensor:
    """Drawn rows in the model's units, to the user's."""
    numbers, codes = x.tensor_split([transform.columns], dim=1)
    return _joined([transform.draw(numbers), codes])


@dataclass(frozen=True)
class Gaussian:
    """The numeric columns. A cell on a point mass is censored: it is -inf or inf, and lies beyond a limit.

    Fixed noise is a choice of loss and not a spread, so means and draws leave it out.
    """

    decoder: Decoder

    def score(self, y: Tensor, decoded: Decoded) -> Tensor:
        (mean, log_std, _), (low, high) = decoded, self.decoder.limits
        # Student's t with 8 degrees of freedom takes the place of the normal's square.
        exact = -log_std - 4.5 * (((y - mean) / log_std.exp()).square() / 8).log1p()
        beyond = torch.where(y < 0, low - mean, mean - high) / log_std.exp()
        return exact.masked_scatter_(censored := y.isinf(), log_ndtr(beyond[censored].clamp(min=-4)))

    def mean(self, ops: Ops, decoded: Decoded, transform: Transform) -> Tensor:
        if self.decoder.noise == "fixed":
            return transform.inverse(decoded.mean)
        return transform.mean(ops, decoded.mean, decoded.log_std.exp().expand_as(decoded.mean))

    def best_guess(self, expectation: Tensor) -> Tensor:
        return expectation[:, : self.decoder.columns]

    def draw(self, decoded: Decoded, eps: Tensor) -> Tensor:
        (mean, log_std, _), (low, high) = decoded, self.decoder.limits
        y = mean if self.decoder.noise == "fixed" else mean + log_std.exp() * eps
        return y.masked_fill(y <= low, -math.inf).masked_fill(y >= high, math.inf)

    def queries(self, y: Tensor) -> list[Tensor]:
        decoder, exact = self.decoder, y.isfinite()
        (low, high), values = decoder.limits.isfinite(), y.where(exact, 0)
        squares = values.square()
        if decoder.noise != "cell":  # all entries have the same stds, so these terms need only one feature
            squares = (squares * (-2 * decoder.column_log_std(decoder.weights)).exp()).sum(1, keepdim=True)
        masses = [y[:, low] == -math.inf, y[:, high] == math.inf] if decoder.censors else []
        return [squares, values, exact, *masses]

    def keys(self, decoded: Decoded) -> list[Tensor]:
        (mean, log_std, _), (low, high) = decoded, self.decoder.limits
        inverse_std = (-log_std).exp().expand_as(mean)
        precision = inverse_std.square()
        return [
            -0.5 * (precision if self.decoder.noise == "cell" else mean.new_ones(len(mean), 1)),
            precision * mean,
            -0.5 * precision * mean.square() - log_std,
            log_ndtr(((low - mean) * inverse_std)[:, low.isfinite()]),
            log_ndtr(((mean - high) * inverse_std)[:, high.isfinite()]),
        ]

    def inputs(self, y: Tensor) -> Tensor:
        low, high = self.decoder.limits
        return y.clamp(low - BEYOND, high + BEYOND).nan_to_num_()


@dataclass(frozen=True)
class Categorical:
    """The categorical columns, each with a softmax over its own classes."""

    decoder: Decoder

    def score(self, codes: Tensor, decoded: Decoded) -> Tensor:
        places = codes.nan_to_num().long() + first_classes(self.decoder.classes, codes.device)
        return (decoded.log_prob.gather(1, places).exp() + 1e-3).log()

    def mean(self, ops: Ops, decoded: Decoded, transform: Transform) -> Tensor:
        return decoded.log_prob.exp()

    def best_guess(self, expectation: Tensor) -> Tensor:
        probabilities = expectation[:, self.decoder.columns :]
        return self._pick(probabilities, [p.argmax(1) for p in self._by_column(probabilities)])

    def draw(self, decoded: Decoded, eps: Tensor) -> Tensor:
        probabilities = decoded.log_prob.detach().exp()
        columns = zip(self._by_column(probabilities), ndtr(eps).split(1, -1), strict=False)
        return self._pick(probabilities, [(p.cumsum(-1)[..., :-1] < u).sum(-1) for p, u in columns])

    def queries(self, codes: Tensor) -> list[Tensor]:
        return [self.inputs(codes)]

    def keys(self, decoded: Decoded) -> list[Tensor]:
        return [decoded.log_prob]

    def inputs(self, codes: Tensor) -> Tensor:
        return one_hot(codes, self.decoder.classes)

    def _by_column(self, probabilities: Tensor) -> tuple[Tensor, ...]:
        return probabilities.split(list(self.decoder.classes), -1)

    def _pick(self, probabilities: Tensor, codes: list[Tensor]) -> Tensor:
        """A row whose probabilities are NaN stays NaN."""
        return torch.stack(codes, -1) + 0 * probabilities.sum(-1, keepdim=True) if codes else probabilities


class Likelihood:
    """Joins the answers of the columns' likelihoods, in the order of a row."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._parts: list[Gaussian | Categorical] = [Gaussian(decoder), Categorical(decoder)]

    def score(self, x: Tensor, decoded: Decoded) -> Tensor:
        """[rows, columns] log-likelihoods, with heavy tails so that no one cell can decide a mean of them."""
        return _joined([part.score(cells, decoded) for part, cells in self._split(x)])

    def mean(self, ops: Ops, decoded: Decoded, transform: Transform) -> Tensor:
        """The rows' expectations."""
        return _joined([part.mean(ops, decoded, transform) for part in self._parts])

    def best_guess(self, expectation: Tensor) -> Tensor:
        """Rows with each number at its mean, and each category at its likeliest class."""
        return _joined([part.best_guess(expectation) for part in self._parts])

    def draw(self, decoded: Decoded, eps: Tensor) -> Tensor:
        """Rows in the model's units, from standard normals `eps` [..., columns]."""
        return _joined([part.draw(decoded, noise) for part, noise in self._split(eps)])

    def queries(self, x: Tensor) -> Tensor:
        """[rows, features], such that `queries @ keys.T` is a row's log-likelihood plus a log weight."""
        features = [each for part, cells in self._split(x) for each in part.queries(cells)]
        return torch.cat([*features, x.new_ones(len(x), 1)], dim=1)

    def keys(self, decoded: Decoded, log_weight: Tensor) -> Tensor:
        """[entries, features] for the decoded entries of a bank."""
        features = [each for part in self._parts for each in part.keys(decoded)]
        return torch.cat([*features, log_weight[:, None]], dim=1)

    def inputs(self, x: Tensor) -> Tensor:
        """[rows, numeric columns + classes] finite numbers for an encoder, with zeros in the gaps."""
        return _joined([part.inputs(cells) for part, cells in self._split(x)])

    def _split(self, x: Tensor) -> "zip[tuple[Gaussian | Categorical, Tensor]]":
        return zip(self._parts, x.tensor_split([self.decoder.columns], dim=-1), strict=True)


def _joined(parts: list[Tensor]) -> Tensor:
    """In the type of the first part, which is not copied if it is the only one with columns."""
    others = [each.to(parts[0].dtype) for each in parts[1:] if each.shape[-1]]
    return torch.cat([parts[0], *others], dim=-1) if others else parts[0]
