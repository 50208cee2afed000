"""Fixed-step schemes, one to a file."""

from fastsde.schemes.base import Scheme
from fastsde.schemes.euler import euler
from fastsde.schemes.euler_heun import euler_heun
from fastsde.schemes.geometric import geometric
from fastsde.schemes.heun import heun
from fastsde.schemes.midpoint import midpoint
from fastsde.schemes.milstein import derivative_free_milstein, milstein
from fastsde.schemes.reversible_heun import reversible_heun
from fastsde.schemes.srk import srk

_ITO, _STRATONOVICH = ("ito",), ("stratonovich",)
_COMMUTATIVE = ("diagonal", "scalar", "additive")

SCHEMES = {
    "euler": Scheme(euler, _ITO),
    "geometric": Scheme(geometric, _ITO, ("diagonal",)),
    "milstein": Scheme(milstein, _ITO + _STRATONOVICH, _COMMUTATIVE, differentiates_g=True),
    "srk": Scheme(srk, _ITO, _COMMUTATIVE, needs_dU=True),
    "midpoint": Scheme(midpoint, _STRATONOVICH),
    "heun": Scheme(heun, _STRATONOVICH),
    "euler_heun": Scheme(euler_heun, _STRATONOVICH),
    "reversible_heun": Scheme(reversible_heun, _STRATONOVICH, extra_state=("f", "g", "y")),
}
DERIVATIVE_FREE_MILSTEIN = SCHEMES["milstein"]._replace(
    advance=derivative_free_milstein, differentiates_g=False
)
