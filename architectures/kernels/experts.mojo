"""A mixture of experts as two grouped matmuls, in which each chosen expert runs once for all its tokens.

A token is staged once, and copied into the tiles of its experts. The first matmul leaves its results staged for the
second. That one is shared out by columns, and each job goes through the experts in order: so a token's results are
added in one order, whatever the batch, and never lie in memory one by one.
"""

import extensibility
from extensibility import InputTensor, OutputTensor
from std.math import align_up, ceildiv, fma
from std.sys import size_of

from .activations import IDENTITY, activation_named
from .common import BytePtr, FloatPtr, Floats, Scratch, W, clear, load_up_to, raw, store_up_to, tile_height
from .epilogue import Epilogue
from .formats import BLOCK
from .lookahead import Region
from .matmul import Matmul
from .matmul_jobs import BLOCK_BYTES, block_rows
from .norm import Norm, norm_named
from .panels import HALF, PANEL
from .routing import Choice, ChoicePtr, Group, Router
from .threads import Jobs, ThreadPool

comptime _JOB_TOKENS = 16
comptime _ENOUGH_JOBS = 4
"""For each thread."""


@always_inline
def _of_group[weight_type: StaticString](first: Matmul[weight_type], group: Group) -> Matmul[weight_type]:
    """From the matmul of expert 0."""
    var matmul = first
    var biases = first.epilogue.outputs * (2 if first.epilogue.gated else 1)
    matmul.weights = first.weights.unsafe_offset(group.expert * first.panels * first.panel_bytes)
    matmul.epilogue.bias = first.epilogue.bias.unsafe_offset(group.expert * biases)
    matmul.rows = group.rows
    return matmul


@fieldwise_init
struct _Tokens[weight_type: StaticString](Jobs):
    """Routes and stages each token."""

    var up: Matmul[Self.weight_type]
    var router: Router
    var choices: ChoicePtr  # [tokens, chosen]
    var staged: BytePtr  # [tokens, blocks] records

    def job(self, index: Int):
        var blocks = self.up.blocks()
        var scratch = Scratch(blocks * BLOCK * 4)
        var normalized = scratch.start[DType.float32]()
        clear(normalized, blocks * BLOCK)
        for token in range(index * _JOB_TOKENS, min(self.up.rows, (index + 1) * _JOB_TOKENS)):
            self.router.choose(self.choices.unsafe_offset(token * self.router.chosen), token)
            self.up.norm.apply(normalized, self.up.x.unsafe_offset(token * self.up.inputs), self.up.inputs)
            self.up.stage_blocks(self.staged.unsafe_offset(token * self.up.row_bytes()), 1, normalized, blocks)
        _ = scratch^


@fieldwise_init
struct _Groups(ImplicitlyCopyable):
    var groups: Pointer[Group, MutUntrackedOrigin]
    var count: Int
    var tokens: ChoicePtr
    var inner: Pointer[BytePtr, MutUntrackedOrigin]  # Each group's staged rows for the second matmul

    @always_inline
    def __getitem__(self, index: Int) -> Group:
        return self.groups[unsafe_offset=index]


@fieldwise_init
struct _Up[up_type: StaticString, down_type: StaticString](Jobs):
    """A part is a group and a slice of the outputs. A slice is whole spans, so that it can be staged alone."""

    var up: Matmul[Self.up_type]
    var down: Matmul[Self.down_type]
    var groups: _Groups
    var staged: BytePtr
    var slices: Int
    var jobs: Int

    def job(self, index: Int):
        var parts = self.groups.count * self.slices
        var end = parts * (index + 1) // self.jobs
        for part in range(parts * index // self.jobs, end):
            self._run(part, min(part + 1, end - 1))

    @always_inline
    def _first_block(self, slice: Int) -> Int:
        return self.down.spans() * slice // self.slices * self.down.SPAN

    @no_inline
    def _run(self, part: Int, next_part: Int):
        comptime PANELS = BLOCK // HALF  # That fill a block
        var number, slice = divmod(part, self.slices)
        var group = self.groups[number]
        var first_block = self._first_block(slice)
        var blocks = self._first_block(slice + 1) - first_block
        var width = blocks * BLOCK
        var up = _of_group(self.up, group)
        var scratch = Scratch(group.rows * width * 4 + up.staged_bytes(group.rows))
        var inner = scratch.start[DType.float32]()
        var staged = raw[DType.uint8](inner.unsafe_offset(group.rows * width))
        if first_block * BLOCK + width > self.down.inputs:
            clear(inner, group.rows * width)
        self._gather(staged, group)

        up.epilogue.result = inner.unsafe_offset(-first_block * BLOCK)
        up.epilogue.stride = width
        var low = first_block * PANELS
        var next_number, next_slice = divmod(next_part, self.slices)
        var experts_on = self.groups[next_number].expert - group.expert
        var then = experts_on * up.panels + self._first_block(next_slice) * PANELS
        up.multiply_run(staged, low, min(low + blocks * PANELS, up.panels), then)

        for row in range(0, group.rows, self.down.ROWS):
            var height = tile_height[Matmul[Self.down_type].ROWS](group.rows - row)
            var tile = self.groups.inner[unsafe_offset=number].unsafe_offset(row * self.down.row_bytes())
            for r in range(height):
                var source = inner.unsafe_offset(min(row + r, group.rows - 1) * width)
                var target = tile.unsafe_offset((first_block * height + r) * self.down.RECORD)
                self.down.stage_blocks(target, height, source, blocks)
        _ = scratch^

    @no_inline
    def _gather(self, staged: BytePtr, group: Group):
        """Copies the group's staged tokens into tiles."""
        comptime RECORD = Matmul[Self.up_type].RECORD
        var row_bytes = self.up.row_bytes()
        for row in range(0, group.rows, self.up.ROWS):
            var height = tile_height[Matmul[Self.up_type].ROWS](group.rows - row)
            for r in range(height):
                var token = self.groups.tokens[unsafe_offset=group.first + min(row + r, group.rows - 1)].number
                var source = self.staged.unsafe_offset(Int(token) * row_bytes)
                var target = staged.unsafe_offset(row * row_bytes + r * RECORD)
                for at in range(0, row_bytes, RECORD):
                    comptime for i in range(0, RECORD, 16):
                        target.unsafe_store(at * height + i, source.unsafe_load[width=16](at + i))


@fieldwise_init
struct _Down[weight_type: StaticString](Jobs):
    var down: Matmul[Self.weight_type]
    var groups: _Groups
    var slices: Int

    def job(self, index: Int):
        var low = self.down.panels * index // self.slices
        var high = self.down.panels * (index + 1) // self.slices
        var width = (high - low) * PANEL
        var scratch = Scratch(self.down.rows * width * 4)
        var sums = scratch.start[DType.float32]()
        clear(sums, self.down.rows * width)
        for number in range(self.groups.count):
            var group = self.groups[number]
            var down = _of_group(self.down, group)
            down.epilogue.result = sums.unsafe_offset(-low * PANEL)
            down.epilogue.stride = width
            down.epilogue.tokens = self.groups.tokens.unsafe_offset(group.first)
            var experts_on = self.groups[min(number + 1, self.groups.count - 1)].expert - group.expert
            down.multiply_run(self.groups.inner[unsafe_offset=number], low, high, experts_on * down.panels + low)
        self._write(sums, low * PANEL, width)
        _ = scratch^

    @always_inline
    def _write(self, sums: FloatPtr, first_column: Int, width: Int):
        var end = self.down.epilogue
        var columns = min(width, end.outputs - first_column)
        for token in range(self.down.rows):
            for i in range(0, columns, W):
                var at = token * end.stride + first_column + i
                var base = load_up_to(end.residual.unsafe_offset(at), columns - i) if end.adds else Floats(0)
                var value = fma(sums.unsafe_load[width=W](token * width + i), Floats(end.scale), base)
                store_up_to(end.result.unsafe_offset(at), value, columns - i)


@no_inline
def _run_experts[
    up_type: StaticString, down_type: StaticString
](up: Matmul[up_type], down: Matmul[down_type], router: Router, threads: ThreadPool):
    """`up` and `down` are expert 0's, as if it took all the tokens."""
    var tokens = up.rows
    var choice_bytes = align_up(2 * tokens * router.chosen * size_of[Choice](), 64)
    var memory = Scratch(choice_bytes + tokens * up.row_bytes())
    var by_token = ChoicePtr(unsafe_from_address=Int(memory.start[DType.uint8]()))
    var by_expert = by_token.unsafe_offset(tokens * router.chosen)
    var staged = memory.start[DType.uint8]().unsafe_offset(choice_bytes)
    threads.run(_Tokens(up, router, by_token, staged), ceildiv(tokens, _JOB_TOKENS))
    var found = router.sort(by_expert, by_token, tokens, up.ROWS, block_rows(up.row_bytes()) // up.ROWS)

    var inner_memory = Scratch((tokens * router.chosen + len(found) * down.ROWS) * down.row_bytes())
    var inner = List[BytePtr](capacity=len(found))
    var next = inner_memory.start[DType.uint8]()
    for group in found:
        inner.append(next)
        next = next.unsafe_offset(align_up(group.rows, down.ROWS) * down.row_bytes())
    var groups = _Groups(
        Pointer[Group, MutUntrackedOrigin](unsafe_from_address=Int(found.unsafe_ptr())),
        len(found),
        by_expert,
        Pointer[BytePtr, MutUntrackedOrigin](unsafe_from_address=Int(inner.unsafe_ptr())),
    )

    # A few tokens are bound by memory, and each new job would wait for its first weights.
    var streams = tokens <= up.ROWS
    var wanted = threads.size * (1 if streams else _ENOUGH_JOBS)
    var slices = min(ceildiv(_ENOUGH_JOBS * threads.size, groups.count), down.spans())
    var jobs = min(groups.count * slices, wanted) if streams else groups.count * slices
    if streams:
        var first = _of_group(down, groups[0])
        threads.expect_matrix(Region(Int(first.weights), first.panels * first.panel_bytes))
    threads.run(_Up(up, down, groups, staged, slices, jobs), jobs)

    threads.note_matrix(Region(0, 0), looks_ahead=streams)  # The next token will have other experts.
    slices = min(align_up(ceildiv(tokens * down.panels * PANEL * 4, BLOCK_BYTES), wanted), down.panels)
    threads.run(_Down(down, groups, slices), slices)
    _ = inner^
    _ = inner_memory^
    _ = found^
    _ = memory^


@extensibility.register("pipelines_experts")
struct ExpertsOp:
    """`scale * sum(weight * down(gated up(norm(x)))) + residual`. The experts' panels lie one expert after another."""

    @staticmethod
    def execute[
        up_type: StaticString,
        down_type: StaticString,
        inner: Int,
        chosen: Int,
        normalizes: Bool,
        has_factors: Bool,
        norm: StaticString,
        eps: Float32,
        biased: Bool,
        activation: StaticString,
        bound: Float32,
        scale: Float32,
        adds: Bool,
    ](
        result: OutputTensor[dtype=DType.float32, rank=2, ...],
        x: InputTensor[dtype=DType.float32, rank=2, ...],
        logits: InputTensor[dtype=DType.float32, rank=2, ...],
        up_weights: InputTensor[dtype=DType.uint8, rank=2, ...],
        down_weights: InputTensor[dtype=DType.uint8, rank=2, ...],
        norm_weights: InputTensor[dtype=DType.float32, rank=2, ...],
        up_bias: InputTensor[dtype=DType.float32, rank=2, ...],
        down_bias: InputTensor[dtype=DType.float32, rank=2, ...],
        factors: InputTensor[dtype=DType.float32, rank=2, ...],
        residual: InputTensor[dtype=DType.float32, rank=2, ...],
        threads: InputTensor[dtype=DType.int64, rank=1, ...],
    ):
        var experts = logits.dim_size(1)
        var last = Epilogue(
            result=raw[DType.float32](result.unsafe_ptr()),
            bias=raw[DType.float32](down_bias.unsafe_ptr()),
            residual=raw[DType.float32](residual.unsafe_ptr()),
            biased=biased,
            adds=adds,
            activation=IDENTITY,
            scale=scale,
            gated=False,
            outputs=result.dim_size(1),
            stride=result.dim_size(1),
            tokens=None,
            shrunk=None,
        )
        var first = last
        first.bias = raw[DType.float32](up_bias.unsafe_ptr())
        first.adds = False
        first.activation = activation_named[activation]()
        first.scale = bound
        first.gated = True
        first.outputs = inner
        var normalize = Norm(norm_named[norm](), raw[DType.float32](norm_weights.unsafe_ptr()), eps)
        var up = Matmul[up_type](
            raw[DType.float32](x.unsafe_ptr()),
            raw[DType.uint8](up_weights.unsafe_ptr()),
            normalize,
            first,
            x.dim_size(0),
            x.dim_size(1),
            up_weights.dim_size(0) // experts,
            up_weights.dim_size(1),
        )
        var down = Matmul[down_type](
            up.x,
            raw[DType.uint8](down_weights.unsafe_ptr()),
            normalize,
            last,
            up.rows,
            inner,
            down_weights.dim_size(0) // experts,
            down_weights.dim_size(1),
        )
        var weighting = Optional(raw[DType.float32](factors.unsafe_ptr())) if has_factors else None
        var router = Router(raw[DType.float32](logits.unsafe_ptr()), experts, chosen, normalizes, weighting)
        _run_experts(up, down, router, ThreadPool(threads))
