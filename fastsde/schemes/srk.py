"""Roessler's (2010) stochastic Runge-Kutta schemes. Ito; strong order 3/2.

SRA1 for additive noise, else SRID2, each with its tableau written out.
"""

from fastsde.schemes.base import Field, Rows, Step


def srk(sde: Field, step: Step, y: Rows) -> Rows:
    return (_sra1 if sde.noise_type == "additive" else _srid2)(sde, step, y)


def _sra1(sde: Field, step: Step, y: Rows) -> Rows:
    t, dt = step.t0, step.dt
    end, mean_W = t + dt, step.dU * (1 / dt)
    drift1 = sde.f(t, y) * dt
    drift2 = sde.f(t + 0.75 * dt, y + 0.75 * drift1 + sde.g_prod(end, y, 1.5 * mean_W)) * dt
    noise = sde.g_prod(end, y, step.dW - mean_W) + sde.g_prod(t, y, mean_W)
    return y + (drift1 + 2 * drift2) * (1 / 3) + noise


def _srid2(sde: Field, step: Step, y: Rows) -> Rows:
    t, dt, dW = step.t0, step.dt, step.dW
    quarter, end, root_dt, per_dt = t + 0.25 * dt, t + dt, dt.sqrt(), 1 / dt
    # The iterated integrals I(1,0), I(1,1) and I(1,1,1), each scaled to the size of dW.
    mean_W = step.dU * per_dt
    double = 0.5 * (dW * dW - dt) / root_dt
    triple = (dW * dW - 3 * dt) * dW * per_dt * (1 / 6)

    def stage(time: Rows, point: Rows, weight: Rows) -> tuple[Rows, Rows]:
        g = sde.g(time, point)
        return sde.column(g), sde.g_prod(time, point, weight) if sde.has_own_product else sde.prod(
            g, weight
        )

    drift1 = sde.f(t, y) * dt
    g1, noise1 = stage(t, y, double - dW + 2 * (mean_W - triple))
    drift2 = sde.f(end, y + drift1) * dt
    g2, noise2 = stage(
        quarter,
        y + 0.25 * drift1 - 0.5 * g1 * root_dt,
        (4 * (dW - double - mean_W) + 5 * triple) * (1 / 3),
    )
    drift3 = (
        sde.f(t + 0.5 * dt, y + 0.25 * (drift1 + drift2) + sde.scale(g1 + 0.5 * g2, mean_W)) * dt
    )
    g3, noise3 = stage(
        end, y + drift1 + g1 * root_dt, (2 * (dW - mean_W - triple) + double) * (1 / 3)
    )
    noise4 = sde.g_prod(quarter, y + 0.25 * drift3 + (2 * g1 - g2 + 0.5 * g3) * root_dt, triple)
    return y + (drift1 + drift2 + 4 * drift3) * (1 / 6) + noise1 + noise2 + noise3 + noise4
