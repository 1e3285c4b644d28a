"""The latent model's members, in the forms that the kernels take."""

from typing import NamedTuple

from ...kernels.torch_ops.bank import Entries
from ...kernels.triton.fused.calls import PackedMlp
from ...kernels.triton.ops import TransposedBank
from ...kernels.triton.steps import TritonSteps
from ...kernels.triton.wide.calls import WideMlp
from ...model.member import Member

_MOST_LATENTS = 64  # a tile's samples of them lie in registers


class CardMember(NamedTuple):
    member: Member
    decoder: PackedMlp | WideMlp
    bank: TransposedBank


def card_members(members: list[Member]) -> list[CardMember] | None:
    """None unless the kernels cover them all."""
    result = []
    for member in members:
        if not (
            member.uses_bank and member.decoder.noise == "cell" and isinstance(member.steps, TritonSteps)
        ):
            return None
        if member.decoder.latent_dim > _MOST_LATENTS:
            return None
        if (decoder := member.steps.for_fills("find_modes", member.decoder)) is None:
            return None
        result.append(CardMember(member, decoder, bank_of(member)))
    return result


def bank_of(member: Member) -> TransposedBank:
    return TransposedBank(Entries(member.keys, member.values.contiguous(), member.bank.hashes.contiguous()))
