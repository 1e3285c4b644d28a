"""One trained member of the ensemble, with what it derives from its decoder and bank."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.transform import Transform
from ..kernels.backends import select_steps
from ..kernels.decoder import Decoded, Decoder
from ..kernels.ops import Ops
from ..kernels.philox import Stream, derive_key
from ..kernels.steps import Steps
from ..kernels.threads import serial_torch
from ..kernels.torch_ops.bank import Attention, Entries
from .bank import Bank, no_hashes
from .decoders import own_module, whiten
from .encoder import Encoder
from .likelihoods import Likelihood
from .settings import Settings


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

    @property
    def uses_bank(self) -> bool:
        return self.settings.uses.prior and self.encoder is None

    @property
    def module(self) -> nn.Module | None:
        """The user's own decoder, if it has one."""
        return own_module(self.decoder)

    @cached_property
    def steps(self) -> Steps:
        return select_steps(self.ops, self.decoder)

    @cached_property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.decoder)

    @cached_property
    def generator(self) -> Decoder:
        """The decoder of latents that are N(0, I)."""
        return self.decoder if self.settings.uses.prior else whiten(self.decoder, self.bank.z)

    @cached_property
    def decoded(self) -> Decoded:
        """The bank's entries, with a log std for each cell."""
        # Torch's threads change the rounding, and this is kept for methods that run with them and without.
        with serial_torch(self.steps.side_by_side):
            mean, log_std, log_prob = self.decoder(self.bank.z)
        return Decoded(mean, log_std.expand_as(mean), log_prob)

    @cached_property
    def centre(self) -> Tensor:
        """Expectations are averaged about this, so that a constant column stays exact."""
        return functional.pad(self.transform.centre, (0, self.decoder.logits))

    @cached_property
    def keys(self) -> Tensor:
        return self.likelihood.keys(self.decoded, self.bank.log_weight)

    @cached_property
    def values(self) -> Tensor:
        """The entries' expectations, standardised so that float32 holds them."""
        return ((self.expectation(self.decoded) - self.centre) / self._unit).nan_to_num_(0, 0, 0).float()

    @cached_property
    def _unit(self) -> Tensor:
        return functional.pad(self.transform.scale / self.transform.gain, (0, self.decoder.logits), value=1)

    def generate(self, z: Tensor) -> Decoded:
        """The `generator` at [K, rows, latents], on the kernels. No gradient passes."""
        return self.generator.split(self.generator_steps.decode(self.generator, z.contiguous()))

    @cached_property
    def generator_steps(self) -> Steps:
        return select_steps(self.ops, self.generator)

    def expectation(self, decoded: Decoded) -> Tensor:
        return self.likelihood.mean(self.ops, decoded, self.transform)

    def in_user_units(self, values: Tensor) -> Tensor:
        """An average of `values`, as an expectation."""
        return self.centre + self._unit * values.double()

    def best_guess(self, expectation: Tensor) -> Tensor:
        """Rows in the user's units, within the columns' bounds."""
        rows, numeric = self.likelihood.best_guess(expectation), slice(self.transform.columns)
        rows[:, numeric] = self.transform.bound(rows[:, numeric])
        return rows

    def shared_stream(self, purpose: str) -> Stream:
        """The same noise for every row, so that a row's result depends on that row alone."""
        return Stream(derive_key(self.settings.seed, purpose, self.index), row_stride=0)

    def attend(
        self,
        x: Tensor,
        hashes: Tensor,
        uniforms: Tensor,
        means: bool = False,
        queries: Tensor | None = None,
    ) -> Attention:
        """Each row's softmax over the bank, and the entry that each of `uniforms` [rows, picks] picks."""
        values = self.values if means else x.new_empty(len(self.keys), 0)
        queries = self.likelihood.queries(x) if queries is None else queries
        return self.ops.bank_attention(
            Entries(self.keys, values, self.bank.hashes), queries, hashes, uniforms
        )

    def pick_evenly(self, x: Tensor, picks: int) -> Tensor:
        return self.attend(x, no_hashes(x), evenly(x, picks)).picked


def evenly(x: Tensor, picks: int) -> Tensor:
    """[rows, picks] in place of uniforms, where every row must see the same."""
    if picks == 1:
        return x.new_full((len(x), 1), 0.5)
    return ((torch.arange(picks, dtype=x.dtype, device=x.device) + 0.5) / picks).repeat(len(x), 1)
