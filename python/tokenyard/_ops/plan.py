"""A *plan* is the int32 tensor in which a dispatch records where each slot went. C++ says where its parts lie.

The sizes here may be a compiler's symbols, which the binding cannot take. So the two formulas that give a traced
dispatch its capacity and its expected rows stand here as well as in src/exchange/api: `worst_case_rows`
and `set_capacity`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tokenyard import _C, _bridge, _pytrees
from tokenyard._groups import DispatchedGroups

_ANY = _C.PlanLayout(1, 0, 1, 0, False, 0)
# The offsets that are the same in every plan, as plain numbers that torch.compile can read.
ROWS_NEEDED, REMOTE_TOKENS, _GROUPS = _ANY.rows_needed, _ANY.remote_tokens, _ANY.groups


@dataclass
class Plan:
    words: Tensor
    tokens: int
    capacity: int
    expected_rows: int
    max_tokens: int | None  # Its dispatch's own bound.

    def native(self) -> tuple[Any, int, int, int, int | None]:
        _bridge.keep_for_current_stream(self.words)
        words = _bridge.view("the route's plan", self.words)
        return words, self.tokens, self.capacity, self.expected_rows, self.max_tokens


_pytrees.register(Plan, ("words",), ("tokens", "capacity", "expected_rows", "max_tokens"))


class Sizes(NamedTuple):
    """Of an exchange. Handle 0 is a rank that owns every expert, with exactly `max_tokens` tokens."""

    handle: int
    ranks: int
    local_experts: int
    most_experts: int  # On any one rank.
    top_k: int
    max_tokens: int
    hosts: int
    invariant: bool

    def plan_words(self, tokens: int) -> int:
        """The size is linear in both numbers of tokens, so three layouts give it for symbolic ones too."""
        fixed, with_one_own, with_room_for_one = (
            _C.PlanLayout(1, int(self.local_experts), int(self.top_k), room, bool(self.hosts > 1), own).words
            for own, room in ((0, 0), (1, 0), (0, 1))
        )
        room = self.ranks * self.max_tokens
        return fixed + (with_one_own - fixed) * tokens + (with_room_for_one - fixed) * room

    def groups_in(self, plan: Plan) -> DispatchedGroups:
        end = _GROUPS + self.local_experts
        starts, counts = plan.words[_GROUPS:end], plan.words[end : end + self.local_experts]
        return DispatchedGroups(starts, counts, plan.expected_rows, self.handle)

    def worst_case(self, max_tokens: int | None, align: int = 1) -> int:
        """The capacity that no routing overflows."""
        rows = self.ranks * (self.max_tokens if max_tokens is None else max_tokens) * self.top_k
        return rows if align == 1 else (rows + min(self.most_experts, rows) * (align - 1)) // align * align

    def new_plan(self, words: Tensor, tokens: int, capacity: int, max_tokens: int | None) -> Plan:
        slots = (self.max_tokens if max_tokens is None else max_tokens) * self.top_k
        groups = max(self.local_experts, 1)
        least = 2 if self.invariant else 1  # See Groups.
        expected_rows = max((min(capacity, slots) + groups - 1) // groups, least)
        return Plan(words, tokens, capacity, expected_rows, max_tokens)
