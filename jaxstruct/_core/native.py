"""Has XLA:CPU compile a loop into one native function.

Before jax 0.12 it does so by itself only for a loop that touches under a kilobyte. Any other
launches a kernel for each operation, which makes a loop over scalars some forty times slower.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from jaxstruct._core import schedule

Carry = TypeVar("Carry")
# The primitives that XLA can emit without calling a library, as it must for a sort or a product.
_PLAIN = frozenset(
    """abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim
    cbrt ceil clamp closed_call clz concatenate cond convert_element_type copy copy_p
    cos cumlogsumexp cummax cummin cumprod cumsum custom_jvp_call digamma div
    dynamic_slice dynamic_update_slice eq erf erf_inv erfc exp exp2 expm1 floor gather
    ge gt integer_pow iota is_finite jit le lgamma log log1p logistic lt max min mul ne
    neg nextafter not or pad platform_index population_count pow random_bits
    random_fold_in random_seed random_split random_unwrap random_wrap reduce reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt
    scan select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice
    split sqrt square squeeze stack stop_gradient sub tanh threefry2x32 tile transpose
    unstack while xor""".split()  # noqa: SIM905
)


def _is_plain(jaxpr: core.Jaxpr) -> bool:
    def is_plain(equation: core.JaxprEqn) -> bool:
        if equation.primitive.name.startswith("scatter"):  # at one index, it updates a slice
            indices = equation.invars[1].aval
            return isinstance(indices, jax.core.ShapedArray) and indices.ndim == 1
        inner = core.jaxprs_in_params(equation.params)
        return equation.primitive.name in _PLAIN and all(map(_is_plain, inner))

    return all(map(is_plain, jaxpr.eqns))


def native(function: Callable[[Carry], Carry], start: Carry) -> Carry:
    """Call a function, as one kernel if it is run on a CPU and all its operations allow that."""
    if jax.__version_info__ >= (0, 12) or schedule.is_parallel():
        return function(start)
    traced, form = jax.make_jaxpr(function, return_shape=True)(start)
    arguments = traced.consts, jax.tree.leaves(start)

    def plainly(constants: list[Array], leaves: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves)

    @jax.jit
    def kernel(*arguments: list[Array]) -> tuple[Array, list[Array]]:
        # XLA aborts on a kernel with an argument that it finds to be unused, so each has a use.
        firsts = [_first_number(x) for x in jax.tree.leaves(arguments) if jnp.size(x)]
        return sum(firsts, jnp.zeros(())), plainly(*arguments)

    def in_one_kernel(*arguments: list[Array]) -> list[Array]:
        used, results = kernel(*arguments)
        used = set_xla_metadata(
            used, xla_cpu_small_call="true", inlineable="false"
        )  # the whole call
        return lax.optimization_barrier((used, results))[1]

    if not _is_plain(traced.jaxpr):
        return jax.tree.unflatten(jax.tree.structure(form), plainly(*arguments))
    results = lax.platform_dependent(*arguments, cpu=in_one_kernel, default=plainly)
    return jax.tree.unflatten(jax.tree.structure(form), results)


def _first_number(array: Array) -> Array:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jnp.ravel(jax.random.key_data(array) if is_key else array)[0].real.astype(float)
