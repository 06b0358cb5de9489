"""Counts each op's jobs for real models' shapes, with the kernels' own cuts, and plays through who does which.

Nothing is timed: a job weighs what `kernels/threads/sharing.mojo` estimates. `balance.py` runs this and reads its lines.
"""

from std.math import ceildiv
from std.random import random_float64, seed
from std.sys import argv

from kernels.attention.driver import JOB_QUERIES
from kernels.attention.cuts import Cut, Queries, attention_work
from kernels.common import raw
from kernels.weights.formats import BLOCK, SEGMENT_BLOCKS
from kernels.matmul.driver import Matmul
from kernels.matmul.cuts import ExpertSlices, PanelQueue, Parts, Shape, Shares
from kernels.weights.panels import PANEL
from kernels.routing import Choice, ChoicePtr, Router
from kernels.recurrent.scan import assign_scan, scan_work
from kernels.threads.sharing import Assignment, Sharing, part


def _next_lane(thread: Int, taken: List[Int], assignment: Assignment) -> Int:
    """Where the pool has a thread look for a job; -1 if it finds none."""
    var distance = 0
    while distance < assignment.threads:
        var lane = (thread + distance) % assignment.threads
        if taken[lane] < assignment.held_by(lane):
            return lane
        distance = distance + 1 if thread == 0 or distance == 0 else 2 * distance
    return -1


def _play(works: List[Int], assignment: Assignment, weight: Int = 0):
    """Prints the op's work, its jobs, the threads that it takes, their work, and that of the one which has most."""
    var clocks = List[Int](length=assignment.threads, fill=0)
    var taken = List[Int](length=assignment.threads, fill=0)
    var total = 0
    var longest = 0
    for _ in range(assignment.jobs):
        var first = -1
        for thread in range(assignment.threads):
            if (first < 0 or clocks[thread] < clocks[first]) and _next_lane(thread, taken, assignment) >= 0:
                first = thread
        var lane = _next_lane(first, taken, assignment)
        var work = works[lane + taken[lane] * assignment.threads]
        taken[lane] += 1
        clocks[first] += work
        total += work
        longest = max(longest, clocks[first])
    print(weight if weight else total, assignment.jobs, assignment.threads, total, longest)


def _shape[weight_type: StaticString](outputs: Int, inputs: Int) -> Shape:
    comptime M = Matmul[weight_type]
    var blocks = ceildiv(inputs, M.SPAN * BLOCK) * M.SPAN
    return Shape(ceildiv(outputs, PANEL), blocks, M.ROWS, blocks * M.RECORD, M.QUANTIZED)


def _shape_of(outputs: Int, inputs: Int) -> Shape:
    """As in a Q4_K_M file, which has smaller blocks where 256 do not fit."""
    return _shape["q8_0"](outputs, inputs) if inputs % 256 else _shape["q4_k"](outputs, inputs)


def _line(shape: Shape, rows: List[Int], sharing: Sharing):
    var queue = PanelQueue(shape, rows, sharing)
    var works = List[Int](length=queue.assignment.jobs, fill=0)
    for job in range(queue.assignment.jobs):
        for block in range(len(rows)):
            var first, end = queue.tiles(job, block)
            works[job] += shape.work(rows[block]) * (end - first) // (shape.panels * shape.tiles(rows[block]))
    _play(works, queue.assignment)


def _matmul(shape: Shape, rows: Int, sharing: Sharing):
    var works = List[Int]()
    if rows <= shape.tile_rows:
        var shares = Shares(shape, rows, sharing)
        for index in range(shares.count):
            var low, high = shares.panels(index)
            var blocks = (high - low) * shape.blocks
            var first, end = shares.segments(index)
            for segment in range(first, end):
                blocks += min(SEGMENT_BLOCKS, shape.blocks - segment % shape.segments() * SEGMENT_BLOCKS)
            works.append(shape.work(rows) * blocks // (shape.panels * shape.blocks))
        _play(works, Assignment(shares.count, shares.count))
        return
    var parts = Parts(shape, rows, sharing)
    if parts.are_even:
        for number in range(parts.count()):
            var block, slice = divmod(number, parts.slices)
            var low, high = part(shape.panels, slice, parts.slices)
            works.append(shape.work(shape.rows_of_block(rows, block, parts.blocks)[1]) * (high - low) // shape.panels)
        _play(works, Assignment(parts.count(), parts.threads))
    else:
        _line(shape, shape.shared_blocks(rows), sharing)


def _attention(heads: Int, kv_heads: Int, dim: Int, sequences: Int, new: Int, keys: Int, sharing: Sharing):
    var group = heads // kv_heads
    var groups = List[Queries]()
    var weight = 0
    for sequence in range(sequences):
        for first in reversed(range(0, new * group, JOB_QUERIES)):
            var count = min(JOB_QUERIES, new * group - first)
            var end_key = keys - new + (first + count - 1) // group + 1
            groups.append(Queries(sequence, first, count, 0, end_key, True))
            weight += kv_heads * attention_work(count, end_key, dim)
    var cut = Cut.quickest(groups, kv_heads, dim, sharing)
    var works = List[Int]()
    var pieces = cut.pieces(groups)
    for job in range(cut.assignment.jobs):
        var piece = pieces[cut.piece_and_head(job, kv_heads)[0]]
        works.append(attention_work(piece.count, piece.end_key - piece.first_key, dim))
    _play(works, cut.assignment, weight)


def _group_rows(up: Shape, experts: Int, chosen: Int, tokens: Int) -> List[Int]:
    """Routes at random, with some experts much more popular than others."""
    seed(0)
    var logits = List[Float32]()
    for _ in range(tokens):
        for expert in range(experts):
            logits.append(Float32(random_float64() + 0.2 * Float64(expert * 37 % experts) / Float64(experts)))
    var memory = List[Choice](length=2 * tokens * chosen, fill=Choice(0, 0))
    var by_token = ChoicePtr(unsafe_from_address=Int(memory.unsafe_ptr()))
    var router = Router(raw[DType.float32](logits.unsafe_ptr()), experts, chosen, True, None)
    for token in range(tokens):
        router.choose(by_token.unsafe_offset(token * chosen), token)
    var rows = List[Int]()
    var by_expert = by_token.unsafe_offset(tokens * chosen)
    for group in router.sort(by_expert, by_token, tokens, up.tile_rows, up.block_rows() // up.tile_rows):
        rows.append(group.rows)
    _ = logits^
    _ = memory^
    return rows^


def _experts(is_up: Bool, hidden: Int, inner: Int, experts: Int, chosen: Int, tokens: Int, sharing: Sharing):
    var up = _shape_of(2 * inner, hidden)
    var down = _shape_of(hidden, inner)
    var rows = _group_rows(up, experts, chosen, tokens)
    var spans = inner // BLOCK if inner % 256 else inner // 256
    var cut = ExpertSlices.of(up, down, spans, tokens, len(rows), sharing)
    if not cut.are_even:
        _line(up if is_up else down, rows, sharing)
        return
    var assignment = cut.up if is_up else cut.down
    var works = List[Int](length=assignment.jobs, fill=0)
    for job in range(assignment.jobs):
        if is_up:
            var first, end = part(len(rows) * cut.slices, job, assignment.jobs)
            for each in range(first, end):
                var low, high = part(spans, each % cut.slices, cut.slices)
                works[job] += up.work(rows[each // cut.slices]) * (high - low) // spans
        else:
            var low, high = part(down.panels, job, assignment.jobs)
            for count in rows:
                works[job] += down.work(count) * (high - low) // down.panels
    _play(works, assignment)


def _scan(panels: Int, key_dim: Int, sequences: Int, new: Int, sharing: Sharing):
    var assignment = assign_scan(panels, key_dim * PANEL, sequences * new, sequences, sharing)
    var parts = assignment.jobs // sequences
    var works = List[Int]()
    for job in range(assignment.jobs):
        var first, end = part(panels, job % parts, parts)
        works.append((end - first) * scan_work(key_dim * PANEL, new, 1))
    _play(works, assignment)


def main() raises:
    """Each argument is an op's name, the threads, the grain and its sizes, with commas between."""
    for index in range(1, len(argv())):
        var words = String(argv()[index]).split(",")
        var sharing = Sharing(Int(words[1]), Int(words[2]))
        var n = List[Int]()
        for word in words[3:]:
            n.append(Int(word))
        if words[0] == "matmul":
            _matmul(_shape_of(n[0], n[1]), n[2], sharing)
        elif words[0] == "attention":
            _attention(n[0], n[1], n[2], n[3], n[4], n[5], sharing)
        elif words[0] == "scan":
            _scan(n[0], n[1], n[2], n[3], sharing)
        else:
            _experts(words[0] == "up", n[0], n[1], n[2], n[3], n[4], sharing)
