"""Special functions that avoid catastrophic cancellation, in forms that XLA vectorizes."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from scipy.special import gammaincinv

Values = Float[Array, "..."]

EXP_UNDERFLOW_ARGUMENT = 800.0
"""Above this ``u``, ``exp(−u)`` is exactly 0. Clipping ``u`` prevents overflow in its powers."""

_SINE_COEFFICIENTS = [
    (-1) ** k * (2 * math.pi) ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)
]
# Taylor coefficients of Stumpff's c₂ and c₃, accurate to rounding up to _STUMPFF_LIMIT.
_STUMPFF_LIMIT = 0.25
_C2, _C3 = ([(-1) ** k / math.factorial(2 * k + first) for k in range(7)] for first in (2, 3))


def evaluate_polynomial(coefficients: Sequence[float], x: Values) -> Values:
    """Evaluate by Horner's method. ``coefficients[0]`` is the constant term."""
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def multiply_by_decay(value: Values, decay: Values) -> Values:
    """Multiply ``value`` by ``decay``, which is at most 1."""
    # The condition is never true. It stops XLA from rewriting exp(a) exp(b) as another exp.
    return value * jnp.where(decay > 1, 1.0, decay)


def prevent_recomputation(value: Values, nonnegative: Values) -> Values:
    """Return ``value`` divided by 1, so that XLA computes it only once.

    XLA duplicates an expression for each use unless the expression ends in a division.
    """
    return value / jnp.where(nonnegative < 0, 2.0, 1.0)


@jax.custom_jvp
def sin_2pi(cycles: Values) -> Values:
    """Compute ``sin(2π cycles)``, several times faster than XLA's sine."""
    x = cycles - jnp.round(cycles)
    x = jnp.where(x > 0.25, 0.5 - x, jnp.where(x < -0.25, -0.5 - x, x))
    return x * evaluate_polynomial(_SINE_COEFFICIENTS, x * x)


def cos_2pi(cycles: Values) -> Values:
    return sin_2pi(cycles - jnp.round(cycles) + 0.25)


sin_2pi.defjvps(lambda tangent, _, cycles: 2 * math.pi * cos_2pi(cycles) * tangent)


def compute_poisson_weights(decay: Values, x: Values, count: int) -> list[Values]:
    """Compute ``decay · x^k / k!`` for each ``k`` below ``count``."""
    weights = [decay]
    for k in range(1, count):
        weights.append(weights[-1] * (x if k == 1 else x * (1 / k)))
    return weights


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_poisson_tails(count: int, x: Values, decay: Values) -> list[Values]:
    """Compute ``γ(k, x) / (k − 1)!`` for ``k`` from 1 to ``count``, given ``decay = exp(−x)``.

    ``γ`` is the lower incomplete gamma function, so the first result is ``1 − exp(−x)``.
    """
    weights = compute_poisson_weights(decay, x, count + 1)
    threshold, coefficients = _compute_tail_expansion(count)
    expansion = evaluate_polynomial(coefficients, jnp.where(x < threshold, x, 0.0))
    closed_form = 1 - sum(weights[1:count], weights[0])
    tails = [
        prevent_recomputation(jnp.where(x < threshold, weights[count] * expansion, closed_form), x)
    ]
    for k in range(count - 1, 0, -1):
        tails.append(tails[-1] + weights[k])
    return tails[::-1]


@compute_poisson_tails.defjvp
def _compute_poisson_tails_jvp(
    count: int, primals: tuple[Values, Values], tangents: tuple[Values, Values]
) -> tuple[list[Values], list[Values]]:
    # decay is a function of x, so this is the total derivative and its tangent is ignored.
    x, decay = primals
    derivatives = compute_poisson_weights(decay, x, count)
    return compute_poisson_tails(count, x, decay), [
        derivative * tangents[0] for derivative in derivatives
    ]


@cache
def _compute_tail_expansion(count: int) -> tuple[float, list[float]]:
    """Return the ``x`` below which the closed form of the last tail loses two digits, and the
    coefficients of a power series that is accurate up to that ``x``."""
    threshold = float(gammaincinv(count, 0.02))
    coefficients = [1.0]
    while coefficients[-1] * threshold ** (len(coefficients) - 1) > 1e-17:
        coefficients.append(coefficients[-1] / (count + len(coefficients)))
    return threshold, coefficients


class DampedOscillation(NamedTuple):
    """Solutions of ``x'' + 2ζ x' + x = 0`` at time ``u``, where ``ν² = 1 − ζ²`` has either sign."""

    cos: Values
    """``exp(−ζu) cos(νu)``."""
    sin: Values
    """``exp(−ζu) sin(νu) / ν``."""
    displacement_variance: Values
    """``4ζ ∫₀ᵘ sin²``: the variance of the displacement, starting from a known state."""


class _OscillatorRates(NamedTuple):
    nu: Values
    """``|ν|``, or 1 where that is 0."""
    slowest_decay: Values


def _compute_rates(zeta: Values) -> _OscillatorRates:
    nu_squared = (1 - zeta) * (1 + zeta)
    nu = jnp.sqrt(jnp.where(nu_squared == 0, 1.0, jnp.abs(nu_squared)))
    return _OscillatorRates(nu, jnp.where(zeta > 1, 1 / (zeta + nu), zeta))


def solve_damped_oscillator(u: Values, zeta: Values) -> DampedOscillation:
    """Solve at time ``u``. A power series keeps the result smooth in ``zeta`` near 1."""
    max_u = jax.lax.stop_gradient(EXP_UNDERFLOW_ARGUMENT / _compute_rates(zeta).slowest_decay)
    return _solve_clipped(jnp.where(u > max_u, max_u, u), zeta)


@jax.custom_jvp
def _solve_clipped(u: Values, zeta: Values) -> DampedOscillation:
    return _solve_with_sensitivity(u, zeta)[0]


def _solve_with_sensitivity(u: Values, zeta: Values) -> tuple[DampedOscillation, Values]:
    """Return the solution and the sensitivity ``−2 exp(−ζu) ∂(sin(νu)/ν)/∂(ν²)``."""
    nu_squared, (nu, slowest_decay) = (1 - zeta) * (1 + zeta), _compute_rates(zeta)
    slow, fast = jnp.exp(-slowest_decay * u), jnp.exp((slowest_decay - 2 * zeta) * u)
    energy = multiply_by_decay(slow, fast)
    cycles = u * (nu / (2 * math.pi))
    cos = prevent_recomputation(jnp.where(zeta > 1, 0.5 * (slow + fast), slow * cos_2pi(cycles)), u)
    sin = prevent_recomputation(
        jnp.where(zeta > 1, 0.5 * (slow - fast), slow * sin_2pi(cycles)) * (1 / nu), u
    )
    x = 2 * zeta * u
    decayed_fraction, _, tail = compute_poisson_tails(3, x, energy)
    closed_form = (
        DampedOscillation(cos, sin, decayed_fraction - 2 * zeta * sin * (cos + zeta * sin)),
        (sin - u * cos) * (1 / jnp.where(nu_squared == 0, 1.0, nu_squared)),
    )

    use_expansion = jnp.abs(nu_squared) * u * u < _STUMPFF_LIMIT
    z = jnp.where(use_expansion, nu_squared * u * u, 0.0)
    c2, c3 = evaluate_polynomial(_C2, z), evaluate_polynomial(_C3, z)
    decay, sinc = jnp.sqrt(energy + 1e-300), 1 - z * c3
    displacement_variance = tail + energy * x * z * (c3 + sinc * c2 + 0.5 * x * c3 * (1 + sinc))
    expansion = (
        DampedOscillation(decay * (1 - z * c2), decay * u * sinc, displacement_variance),
        decay * u * u * u * (c2 - c3),
    )
    return jax.tree.map(
        lambda a, b: prevent_recomputation(jnp.where(use_expansion, a, b), u),
        expansion,
        closed_form,
    )


@_solve_clipped.defjvp
def _solve_clipped_jvp(
    primals: tuple[Values, Values], tangents: tuple[Values, Values]
) -> tuple[DampedOscillation, DampedOscillation]:
    u, zeta = primals
    result, sensitivity = _solve_with_sensitivity(u, zeta)
    cos, sin, _ = result
    u_tangent, zeta_tangent = tangents
    nu_squared = (1 - zeta) * (1 + zeta)
    dsin_dzeta = zeta * sensitivity - u * sin
    dcos_dzeta = u * (zeta * sin - cos)
    displacement = cos + zeta * sin
    tangent = DampedOscillation(
        dcos_dzeta * zeta_tangent - (zeta * cos + nu_squared * sin) * u_tangent,
        dsin_dzeta * zeta_tangent + (cos - zeta * sin) * u_tangent,
        4 * zeta * sin * sin * u_tangent
        - 2 * (displacement * sensitivity + sin * dsin_dzeta) * zeta_tangent,
    )
    return result, tangent
