"""Roessler's (2010) stochastic Runge-Kutta schemes. Ito; strong order 3/2.

SRA1 for additive noise, else SRID2. torchsde evaluates each earlier stage again for every later
one. That matters only to an SDE with side effects, and is done only for those.
"""

from collections.abc import Sequence

from fastsde.schemes.base import Field, Rows, Step

# For each stage of SRID2: its times for f and g, as shares of the step; then how much of each
# earlier stage's f and g goes into the point for f, and into that for g.
_TIMES = ((0, 0), (1, 1 / 4), (1 / 2, 1), (0, 1 / 4))
_POINT_FOR_F = (((), ()), ((1,), ()), ((1 / 4, 1 / 4), (1, 1 / 2)), ((), ()))
_POINT_FOR_G = (((), ()), ((1 / 4,), (-1 / 2,)), ((1,), (1,)), ((0, 0, 1 / 4), (2, -1, 1 / 2)))
_DRIFT_WEIGHTS = (1 / 6, 1 / 6, 2 / 3, 0)


def srk(sde: Field, step: Step, y: Rows) -> Rows:
    return (_sra1 if sde.noise_type == "additive" else _srid2)(sde, step, y)


def _sra1(sde: Field, step: Step, y: Rows) -> Rows:
    t, dt = step.t0, step.dt
    end, mean_W = t + dt, step.dU * (1 / dt)
    first, noise = sde.f(t, y), sde.g_prod(end, y, step.dW - mean_W)
    again = sde.f(t, y) if sde.repeats_calls else first
    second = sde.f(t + 0.75 * dt, y + again * (0.75 * dt) + sde.g_prod(end, y, 1.5 * mean_W))
    return y + (first + 2 * second) * (dt / 3) + noise + sde.g_prod(t, y, mean_W)


def _srid2(sde: Field, step: Step, y: Rows) -> Rows:
    t, dt, dW = step.t0, step.dt, step.dW
    root_dt, per_dt = dt.sqrt(), 1 / dt
    at = {0: t, **{share: t + share * dt for share in (1 / 4, 1 / 2, 1)}}
    # The iterated integrals I(1,0), I(1,1) and I(1,1,1), each scaled to the size of dW.
    mean_W = step.dU * per_dt
    double = (dW * dW - dt) * (0.5 / root_dt)
    triple = (dW * dW - 3 * dt) * dW * (per_dt / 6)
    noise_weights = (
        double - dW + 2 * (mean_W - triple),
        (4 * (dW - double - mean_W) + 5 * triple) * (1 / 3),
        (2 * (dW - mean_W - triple) + double) * (1 / 3),
        triple,
    )

    def point(shares: tuple[Sequence[float], Sequence[float]], noise: Rows) -> Rows:
        result = y
        for weights, values, scale in zip(shares, (fs, gs), (dt, noise), strict=True):
            terms = [v if w == 1 else w * v for w, v in zip(weights, values, strict=False) if w]
            result = result + sde.scale(sum(terms[1:], terms[0]), scale) if terms else result
        return result

    fs: list[Rows] = []
    gs: list[Rows] = []
    stages: list[tuple[Rows, Rows, Rows, Rows]] = []
    result = y
    for stage, (f_share, g_share) in enumerate(_TIMES):
        if sde.repeats_calls:
            pairs = [(sde.f(tf, yf), sde.column(sde.g(tg, yg))) for tf, yf, tg, yg in stages]
            fs, gs = [f for f, _ in pairs], [g for _, g in pairs]
        for_f, for_g = point(_POINT_FOR_F[stage], mean_W), point(_POINT_FOR_G[stage], root_dt)
        stages.append((at[f_share], for_f, at[g_share], for_g))
        if sde.repeats_calls or _DRIFT_WEIGHTS[stage]:
            fs.append(sde.f(at[f_share], for_f))
            result = result + fs[-1] * (_DRIFT_WEIGHTS[stage] * dt)
        needs_g = not sde.repeats_calls and stage < 3
        if needs_g:
            g = sde.g(at[g_share], for_g)
            gs.append(sde.column(g))
        if needs_g and not sde.has_own_product:
            result = result + sde.prod(g, noise_weights[stage])
        else:
            result = result + sde.g_prod(at[g_share], for_g, noise_weights[stage])
    return result
