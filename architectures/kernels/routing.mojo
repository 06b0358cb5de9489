"""Chooses each token's experts, and sorts the choices by expert."""

from std.math import ceildiv

from .arithmetic import exp_nonpositive
from .common import FloatPtr, Floats


@fieldwise_init
struct Choice(TrivialRegisterPassable):
    """A token's expert or, once they are sorted, an expert's token."""

    var number: Int32
    var weight: Float32


comptime ChoicePtr = Pointer[Choice, MutUntrackedOrigin]


@fieldwise_init
struct Group(TrivialRegisterPassable):
    """Tokens that go through one expert together."""

    var expert: Int
    var first: Int  # Among the sorted choices
    var rows: Int


@fieldwise_init
struct Router(ImplicitlyCopyable):
    var logits: FloatPtr  # [tokens, experts]
    var experts: Int
    var chosen: Int
    var normalizes: Bool  # The softmax is over the chosen experts only.
    var factors: Optional[FloatPtr]  # [experts]: multiply the weights

    @no_inline
    def choose(self, choices: ChoicePtr, token: Int):
        """The best first. Of two with equal logits, the one with the lower number is the better."""
        var logits = self.logits.unsafe_offset(token * self.experts)
        for expert in range(self.experts):
            var logit = logits[unsafe_offset=expert]
            var place = min(expert, self.chosen)
            while place > 0 and logit > choices[unsafe_offset=place - 1].weight:
                if place < self.chosen:
                    choices[unsafe_offset=place] = choices[unsafe_offset=place - 1]
                place -= 1
            if place < self.chosen:
                choices[unsafe_offset=place] = Choice(Int32(expert), logit)

        var top = choices[].weight
        var total = Float32(0)
        for i in range(self.chosen if self.normalizes else self.experts):
            var logit = choices[unsafe_offset=i].weight if self.normalizes else logits[unsafe_offset=i]
            total += exp_nonpositive(Floats(logit - top))[0]
        for i in range(self.chosen):
            ref choice = choices[unsafe_offset=i]
            choice.weight = exp_nonpositive(Floats(choice.weight - top))[0] / total
            if self.factors:
                choice.weight *= self.factors.value()[unsafe_offset=Int(choice.number)]

    @no_inline
    def sort(
        self, by_expert: ChoicePtr, by_token: ChoicePtr, tokens: Int, tile_rows: Int, most_tiles: Int
    ) -> List[Group]:
        """Returns the groups in the order of their experts. An expert with too many tokens has several."""
        var places = List[Int](length=self.experts, fill=0)
        for i in range(tokens * self.chosen):
            places[Int(by_token[unsafe_offset=i].number)] += 1
        var groups = List[Group](capacity=self.experts)
        var first = 0
        for expert in range(self.experts):
            var rows = places[expert]
            var tiles = ceildiv(rows, tile_rows)
            var parts = ceildiv(tiles, most_tiles)
            for part in range(parts):
                var start = tiles * part // parts * tile_rows
                var end = min(tiles * (part + 1) // parts * tile_rows, rows)
                groups.append(Group(expert, first + start, end - start))
            places[expert] = first
            first += rows
        for token in range(tokens):
            for i in range(token * self.chosen, (token + 1) * self.chosen):
                var choice = by_token[unsafe_offset=i]
                ref place = places[Int(choice.number)]
                by_expert[unsafe_offset=place] = Choice(Int32(token), choice.weight)
                place += 1
        return groups^
