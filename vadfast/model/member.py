"""One trained member, and how it finds a row's posterior (the paper's Algorithm 1)."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from ..data.transform import Transform
from ..kernels.backends import select_steps
from ..kernels.decoder import Decoded, Decoder
from ..kernels.latents import LatentRule, Latents
from ..kernels.ops import Ops
from ..kernels.philox import Stream, derive_key
from ..kernels.reference.bank import Attention, Entries
from ..kernels.steps import Problem, Steps
from ..kernels.threads import serial_torch
from .bank import Bank, keys, queries
from .decoders import whiten
from .encoder import Encoder
from .likelihoods import Prediction, expected
from .settings import Settings

_MOST_ROUNDS = 50
_ENCODER_SAMPLES = 256


@dataclass(frozen=True, eq=False)
class Member:
    index: int
    decoder: Decoder
    bank: Bank
    transform: Transform
    settings: Settings
    ops: Ops
    encoder: Encoder | None = None

    @property
    def wide(self) -> bool:
        """With many latents, a second sample or start costs as much as the first and adds little."""
        return self.decoder.latent_dim > 16

    @cached_property
    def steps(self) -> Steps:
        return select_steps(self.ops, self.decoder)

    @cached_property
    def generator(self) -> Decoder:
        """The decoder of latents that are N(0, I)."""
        return self.decoder if self.settings.prior else whiten(self.decoder, self.bank.z)

    @cached_property
    def decoded(self) -> Decoded:
        """The bank's entries, with a log std for each cell."""
        # Torch's threads change the rounding, and this is kept for methods that run with them and without.
        with serial_torch(self.steps.side_by_side):
            mean, log_std, log_prob = self.decoder(self.bank.z)
        return Decoded(mean, log_std.expand_as(mean), log_prob)

    @cached_property
    def usual_log_std(self) -> Tensor:
        # Along an expanded axis, torch's median reads past the tensor's memory.
        return self.decoded.log_std.contiguous().median(0).values

    @cached_property
    def origin(self) -> Tensor:
        """Expectations are averaged about this and in `unit`s, where float32 holds them."""
        return functional.pad(self.transform.centre, (0, self.decoder.logits))

    @cached_property
    def unit(self) -> Tensor:
        return functional.pad(self.transform.scale / self.transform.gain, (0, self.decoder.logits), value=1)

    @cached_property
    def keys(self) -> Tensor:
        return keys(self.decoded, self.bank.log_weight, self.decoder)

    @cached_property
    def values(self) -> Tensor:
        """The entries' expectations."""
        expectations = expected(self.transform, self.decoder, Prediction.of(self.decoded))
        return ((expectations - self.origin) / self.unit).nan_to_num_(0, 0, 0).float()

    def shared_stream(self, purpose: str) -> Stream:
        """The same noise for every row, so that a row's result depends on that row alone."""
        return Stream(derive_key(self.settings.seed, purpose, self.index), row_stride=0)

    def attend(
        self,
        x: Tensor,
        hashes: Tensor,
        uniforms: Tensor,
        means: bool = False,
        temperature: Tensor | None = None,
    ) -> Attention:
        """`temperature` [rows] divides the log-likelihoods, which spreads the weight over more entries."""
        asked = queries(x, self.decoder)
        entries = Entries(
            self.keys, self.values if means else x.new_empty(len(self.keys), 0), self.bank.hashes
        )
        return self.ops.bank_attention(
            entries, asked if temperature is None else asked / temperature[:, None], hashes, uniforms
        )

    def pick_evenly(self, x: Tensor, hashes: Tensor, picks: int, temperature: Tensor | None = None) -> Tensor:
        return self.attend(x, hashes, evenly(x, picks), temperature=temperature).picked

    def refine(self, x: Tensor, entries: Tensor, stream: Stream, rows: Tensor | None = None) -> Problem:
        """Posteriors for `rows` of x, each started from one entry."""
        latents = Latents(self.bank.z[entries], self.bank.log_std[entries])
        problem = Problem(self.decoder, x, latents, 1 if self.wide else min(self.settings.samples, 2), stream)
        settle(self.steps, problem, self.settings, rows)
        return problem

    def encoded(self, x: Tensor, stream: Stream) -> Problem:
        """The encoder's posteriors. They are only a proposal, and a rough one, so they get many samples."""
        return Problem(self.decoder, x, self.infer_without_bank(x), _ENCODER_SAMPLES, stream)

    def infer_without_bank(self, x: Tensor) -> Latents:
        """By the encoder if there is one, else as the paper does: with no prior, from the origin."""
        if self.encoder is not None:
            return Latents(*self.encoder(x))
        latents = Latents(x.new_zeros(len(x), self.decoder.latent_dim), self.bank.log_std[0])
        problem = Problem(self.decoder, x, latents, self.settings.samples, self.shared_stream("infer"))
        climb(self.steps, problem, self.settings.latent_rule(), 20)
        return latents


def evenly(x: Tensor, picks: int) -> Tensor:
    """[rows, picks] in place of uniforms, where every row must see the same."""
    return ((torch.arange(picks, dtype=x.dtype, device=x.device) + 0.5) / picks).repeat(len(x), 1)


def settle(steps: Steps, problem: Problem, settings: Settings, rows: Tensor | None) -> None:
    """Climb from posteriors that are already near their place."""
    rule = settings.latent_rule()
    if rule.adam and rule.prior:
        # The first gradients are far larger than the last, so Adam must forget them quickly.
        rule = replace(rule, rate=0.05, betas=(0.7, 0.9))
    climb(steps, problem, rule, max(6, problem.decoder.latent_dim // 4), rows)


def climb(steps: Steps, problem: Problem, rule: LatentRule, length: int, rows: Tensor | None = None) -> None:
    """Rounds of `length` steps, which a row leaves when its own bound stops rising; then the rate falls."""
    x = problem.x
    rows = torch.arange(len(x), device=x.device) if rows is None else rows
    steady = torch.ones(length, dtype=torch.float32, device="cpu")
    active, first = rows, steps.infer_steps(problem, rows, steady, rule)
    last = first
    for _ in range(_MOST_ROUNDS):
        bound = steps.infer_steps(problem, active, steady, rule)
        # With a prior the bound is in nats, and noisy. Without, only its own progress gives a scale.
        rising = bound - last > (0.002 * (bound - first)).clamp(min=0.5 if rule.prior else 0)
        active, first, last = active[rising], first[rising], bound[rising]
        if not len(active):
            break
    steps.infer_steps(problem, rows, falling(length), rule)


def falling(steps: int) -> Tensor:
    """Factors on the rate, from 1 down to nearly 0."""
    return torch.arange(steps, 0, -1, dtype=torch.float32, device="cpu") / steps
