"""A rule for an object's members, or a set's items, in any order.

llguidance gives a rule a parameter of 64 bits. Here most of them each say that one member has been written. Members
beyond those can be written twice, so the required ones among them are counted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pipelines.grammar.lark import Rules, either, repeated

TRACKED = 44
_UNTRACKED_REQUIRED, _OPTIONAL = "[44:54]", "[54:64]"
_GREATEST_COUNT = 1023


@dataclass(frozen=True)
class Members:
    required: Sequence[str] = ()
    optional: Sequence[str] = ()
    others: Sequence[str] = ()
    """Each may be written any number of times."""
    least: int = 0
    most: int | None = None


def in_any_order(rules: Rules, members: Members, comma: str, closing: str, lead: str = "") -> str | None:
    """The members with commas between them, and then the closing. None if their number cannot be within its bounds.

    `lead` goes before a first member. The comma must not be empty, or llguidance would lose the parameter.
    """
    required = len(members.required)
    least = max(members.least - required, 0)
    most = None if members.most is None else members.most - required
    if (most is not None and most < least) or (not members.others and len(members.optional) < least):
        return None
    if not required and (most == 0 or not (members.optional or members.others)):
        return closing
    if not required and not members.optional:
        one = rules.add(either(members.others))
        several = f"{lead} {one} {repeated(f'{comma} {one}', max(least - 1, 0), most and most - 1)}"
        return f"{several if least else f'({several})?'} {closing}"

    named = [*members.required, *members.optional]
    tracked, tracked_required = min(len(named), TRACKED), min(required, TRACKED)
    member, after_required, after_optional = (rules.new_name() for _ in range(3))
    free = [*named[max(tracked, required) :], *members.others]
    is_complete = f"is_ones([0:{tracked_required}])" if required else "true"
    is_complete = f"and({is_complete}, ge({_UNTRACKED_REQUIRED}, {min(required - tracked_required, _GREATEST_COUNT)}))"

    def has_room(uncounted: int) -> str:
        return "true" if most is None or most > _GREATEST_COUNT else f"lt({_OPTIONAL}, {max(most - uncounted, 0)})"

    choices = []
    for bit, each in enumerate(named[:tracked]):
        after, condition = (after_required, "true") if bit < required else (after_optional, has_room(0))
        choices.append(f"{each} {after}::set_bit({bit}) %if and(bit_clear({bit}), {condition})")
    if required > tracked:
        choices.append(f"{rules.add(either(named[tracked:required]))} {after_required}::incr({_UNTRACKED_REQUIRED})")
    if free:
        choices.append(f"{rules.add(either(free))} {after_optional}::_ %if {has_room(0)}")
    rules.define(f"{member}::_", " | ".join(choices))

    # A rule changes its parameter in one way at a time, so an optional member is counted only at the comma after it.
    for after, uncounted, counting in ((after_required, 0, "_"), (after_optional, 1, f"incr({_OPTIONAL})")):
        has_enough = f"ge({_OPTIONAL}, {min(max(least - uncounted, 0), _GREATEST_COUNT)})"
        has_another = has_room(uncounted) if free else f"and({has_room(uncounted)}, not(is_ones([0:{tracked}])))"
        goes_on = f"{comma} {member}::{counting} %if or(not({is_complete}), {has_another})"
        rules.define(f"{after}::_", f"{closing} %if and({is_complete}, {has_enough}) | {goes_on}")
    return f"{lead} {member}::0x0" if required or least else f"({lead} {member}::0x0 | {closing})"
