"""The innermost loop, in LLVM instructions, as numba cannot express its vector operations."""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from spkid.models.neural.int16.layers import TILE_CHANNELS

TILE_FRAMES = 5
"""The sums of a tile take 10 of the 16 registers."""
REGISTER_CHANNELS = 8
PREFETCH_DATA_TO_L2 = (0, 2, 1)
"""The arguments of `llvm.prefetch`: a read, of medium locality, of data."""
PAIR_TYPE = ir.IntType(32)
SUMS_TYPE = ir.VectorType(ir.IntType(32), REGISTER_CHANNELS)
FACTORS_TYPE = ir.VectorType(ir.IntType(16), 2 * REGISTER_CHANNELS)
PRODUCTS_TYPE = ir.VectorType(ir.IntType(32), 2 * REGISTER_CHANNELS)


def _multiply_pairs(builder: Any, left: Any, right: Any) -> Any:
    """Multiply two vectors of int16, and add adjacent products. LLVM makes this one `vpmaddwd`."""
    products = builder.mul(builder.sext(left, PRODUCTS_TYPE), builder.sext(right, PRODUCTS_TYPE))
    even_products, odd_products = (
        builder.shuffle_vector(products, products, SUMS_TYPE(list(range(start, PRODUCTS_TYPE.count, 2))))
        for start in (0, 1)
    )
    return builder.add(even_products, odd_products)


def _prefetch_line(builder: Any, pointer: Any) -> None:
    """Load the cache line at `pointer` to L2. An invalid address has no effect."""
    arguments = [pointer, *map(cgutils.int32_t, PREFETCH_DATA_TO_L2)]
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), arguments)


def _generate_tile_loop(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    levels, frame_step, tap_step, tap_count, pair_count, weights, sums, sum_step, upcoming = [
        context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, arguments)
    ]

    def get_pointer(array: Any, value_type: Any, *indices_and_steps: tuple[Any, Any]) -> Any:
        for factors in indices_and_steps:
            index, step = (cgutils.intp_t(value) if isinstance(value, int) else value for value in factors)
            array = builder.gep(array, [builder.mul(index, step)])
        return builder.bitcast(array, value_type.as_pointer())

    zeros = SUMS_TYPE(None)
    totals = {
        (frame, channel): cgutils.alloca_once_value(builder, zeros)
        for frame, channel in product(range(TILE_FRAMES), range(0, TILE_CHANNELS, REGISTER_CHANNELS))
    }
    with cgutils.for_range(builder, tap_count) as tap, cgutils.for_range(builder, pair_count) as pair:
        weight_row = builder.add(builder.mul(tap.index, pair_count), pair.index)
        _prefetch_line(builder, get_pointer(upcoming, ir.IntType(8), (weight_row, 2)))
        for (frame, channel), total in totals.items():
            level_pointer = get_pointer(
                levels, PAIR_TYPE, (tap.index, tap_step), (frame, frame_step), (pair.index, 2)
            )
            first_pair = builder.insert_element(zeros, builder.load(level_pointer, align=2), PAIR_TYPE(0))
            repeated_pair = builder.bitcast(builder.shuffle_vector(first_pair, zeros, zeros), FACTORS_TYPE)
            weight_pointer = get_pointer(weights, FACTORS_TYPE, (weight_row, 2 * TILE_CHANNELS), (channel, 2))
            products = _multiply_pairs(builder, repeated_pair, builder.load(weight_pointer, align=2))
            builder.store(builder.add(builder.load(total), products), total)
    for (frame, channel), total in totals.items():
        builder.store(
            builder.load(total), get_pointer(sums, SUMS_TYPE, (frame, sum_step), (channel, 1)), align=4
        )


def _define_multiply_tile(
    _context: Any,
    levels: Any,
    frame_step: Any,
    tap_step: Any,
    tap_count: Any,
    pair_count: Any,
    weights: Any,
    sums: Any,
    sum_step: Any,
    upcoming: Any,
) -> tuple[Any, Any]:
    """Compute `TILE_FRAMES` by `TILE_CHANNELS` sums over `tap_count` taps and `pair_count` pairs of inputs:

    sums[frame * sum_step + channel] = the sum of
        levels[frame * frame_step + tap * tap_step + 2 * pair + i] * weights[tap, pair, channel, i]

    Meanwhile it prefetches two elements of `upcoming` for each tap and pair.
    """
    argument_types = levels, frame_step, tap_step, tap_count, pair_count, weights, sums, sum_step, upcoming
    return types.void(*argument_types), _generate_tile_loop


multiply_tile: Any = intrinsic(_define_multiply_tile)
