"""Vector types, raw pointers and small helpers."""

from std.memory import stack_allocation
from std.sys import CompilationTarget, inlined_assembly, simd_width_of
from std.sys.intrinsics import PrefetchOptions, prefetch

comptime NEON = CompilationTarget.has_neon()
comptime W = 8 if NEON else min(simd_width_of[DType.float32](), 16)
"""Lanes in a vector. On Arm a vector is two of the 32 registers, so the tiles that fill AVX2's 16 fill those too."""
comptime Floats = SIMD[DType.float32, W]
comptime Ints = SIMD[DType.int32, W]
comptime Words = SIMD[DType.uint32, W]

comptime Raw[dtype: DType] = Pointer[Scalar[dtype], MutUntrackedOrigin]
comptime FloatPtr = Raw[DType.float32]
comptime IntPtr = Raw[DType.int32]
comptime BytePtr = Raw[DType.uint8]

comptime FEW_REGISTERS = W < 16
"""Sixteen vectors, rather than 32."""
# Of x86 processors, only AMD's have SSE4a.
comptime _INTEL = CompilationTarget.is_x86() and not CompilationTarget._has_feature["sse4a"]()
comptime READS_RUNS = CompilationTarget.has_avx2() and FEW_REGISTERS and not _INTEL
"""Whether a core reads memory faster in several runs side by side than in one. A Zen 2 gains a third."""

comptime LOWEST = Float32(-3.0e38)


@always_inline
def raw[dtype: DType](pointer: Pointer[...]) -> Raw[dtype]:
    return Raw[dtype](unsafe_from_address=Int(pointer))


@always_inline
def opaque[dtype: DType](pointer: Raw[dtype]) -> Raw[dtype]:
    """The same pointer, after an empty instruction that hides its origin from the compiler."""
    return Raw[dtype](unsafe_from_address=inlined_assembly["", Int, constraints="=r,0"](Int(pointer)))


@always_inline
def on_stack[dtype: DType, size: Int]() -> Raw[dtype]:
    """Uninitialized memory for the rest of the calling function. If that ends in a call, `keep` the pointer after it.

    Mojo marks some calls as unable to touch the caller's stack although they are given such a pointer, and the
    stores before them are then dropped. So its origin is hidden.
    """
    var memory = stack_allocation[size, dtype, alignment=128]()
    return opaque(raw[dtype](memory))


@always_inline
def prefetch_l1(address: Int):
    prefetch[PrefetchOptions().for_read().high_locality()](BytePtr(unsafe_from_address=address))


@always_inline
def prefetch_l2(address: Int):
    """Into the second-level cache only, which can await more lines at once: for bursts, and for short runs."""
    prefetch[PrefetchOptions().for_read().medium_locality()](BytePtr(unsafe_from_address=address))


@always_inline
def prefetch_once(address: Int):
    """For data that is read once: past the outer caches, which then keep the interpreter, MAX and the activations.

    Intel's processors get an ordinary prefetch, because the non-temporal one halves a Xeon's decoding speed.
    """
    comptime if _INTEL:
        prefetch_l1(address)
    else:
        prefetch[PrefetchOptions().for_read().no_locality()](BytePtr(unsafe_from_address=address))


@always_inline
def prefetch_for_write(address: Int):
    prefetch[PrefetchOptions().for_write().high_locality()](BytePtr(unsafe_from_address=address))


@fieldwise_init
struct Prefetch(TrivialRegisterPassable):
    """What a tile fetches for later tiles while it works."""

    var address: Int
    var pace: Int  # Bytes for each block of inputs
    var once: Bool  # Only one tile will read them, and at once.
    var stride: Int  # Unless it is zero, a single tile fetches several runs that lie so far apart, each at that pace.

    @always_inline
    def __init__(out self, address: Int, pace: Int, once: Bool):
        self = Self(address, pace, once, 0)

    @always_inline
    def fetch(self, start: Int, size: Int):
        var address = start
        while address < start + size:
            if self.once:
                prefetch_once(address)
            else:
                prefetch_l2(address)
            address += 64


@always_inline
def nth_height[tallest: Int](number: Int) -> Int:
    """Only four heights of tile are compiled."""
    comptime assert tallest >= 4, "no two heights may be the same"
    return number + 1 if number < 2 or tallest == 4 else (4 if number == 2 else tallest)


@always_inline
def tile_height[tallest: Int](rows: Int) -> Int:
    """The shortest tile that holds `rows`."""
    comptime THIRD = nth_height[tallest](2)
    return rows if rows <= 2 else (THIRD if rows <= THIRD else tallest)


@always_inline
def load_up_to(source: FloatPtr, count: Int) -> Floats:
    """Loads a vector of which only `count` lanes may exist; the others are zero."""
    if count >= W:
        return source.unsafe_load[width=W]()
    var value = Floats(0)
    for lane in range(count):
        value[lane] = source[unsafe_offset=lane]
    return value


@always_inline
def store_up_to(target: FloatPtr, value: Floats, count: Int):
    if count >= W:
        target.unsafe_store(value)
    else:
        for lane in range(count):
            target[unsafe_offset=lane] = value[lane]


@always_inline
def copy(target: FloatPtr, source: FloatPtr, size: Int):
    var whole = size & -W
    for i in range(0, whole, W):
        target.unsafe_store(i, source.unsafe_load[width=W](i))
    for i in range(whole, size):
        target[unsafe_offset=i] = source[unsafe_offset=i]


@always_inline
def fill(target: FloatPtr, size: Int, value: Float32):
    for i in range(0, size, W):
        store_up_to(target.unsafe_offset(i), Floats(value), size - i)


@always_inline
def clear(target: FloatPtr, size: Int):
    fill(target, size, 0)


@always_inline
def add_segment[COUNT: Int, //](sums: FloatPtr, segment: Array[Floats, COUNT], *, adds: Bool):
    """Stores a tile's registers, or `adds` them to the sums of earlier segments."""
    if adds:
        comptime for i in range(COUNT):
            sums.unsafe_store(i * W, sums.unsafe_load[width=W](i * W) + segment[i])
    else:
        comptime for i in range(COUNT):
            sums.unsafe_store(i * W, segment[i])


struct Scratch(Movable):
    """Uninitialized memory that starts on a cache line."""

    var memory: List[UInt8]

    def __init__(out self, size: Int):
        self.memory = List[UInt8](unsafe_uninit_length=size + 64)

    def start[dtype: DType](mut self) -> Raw[dtype]:
        return Raw[dtype](unsafe_from_address=(Int(self.memory.unsafe_ptr()) + 63) & ~63)
