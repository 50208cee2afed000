// The primitives of fastsde/program/operations.py, for scalars and vectors alike.
//
// X(name, arity, expression): the expression may use the arguments a, b and c, the constants zero
// and one, and the functions of a namespace `math` that each engine supplies for its own type.
#pragma once

// clang-format off
#define FASTSDE_POINTWISE(X)                                      \
    X(add, 2, a + b)                                              \
    X(sub, 2, a - b)                                              \
    X(mul, 2, a * b)                                              \
    X(div, 2, a / b)                                              \
    X(pow, 2, math::pow(a, b))                                    \
    X(maximum, 2, a != a ? a : (a > b ? a : b))                   \
    X(minimum, 2, a != a ? a : (a < b ? a : b))                   \
    X(less, 2, a < b ? one : zero)                                \
    X(less_equal, 2, a <= b ? one : zero)                         \
    X(equal, 2, a == b ? one : zero)                              \
    X(where, 3, a != zero ? b : c)                                \
    X(multiply_add, 3, math::fma(a, b, c))                        \
    X(detach, 1, a)                                               \
    X(neg, 1, -a)                                                 \
    X(abs, 1, math::abs(a))                                       \
    X(sign, 1, (a > zero ? one : zero) - (a < zero ? one : zero)) \
    X(floor, 1, math::floor(a))                                   \
    X(fmod, 2, math::fmod(a, b))                                  \
    X(poisson_count, 2, math::poisson_count(a, b))                \
    X(sqrt, 1, math::sqrt(a))                                     \
    X(exp, 1, math::exp(a))                                       \
    X(expm1, 1, math::expm1(a))                                   \
    X(log, 1, math::log(a))                                       \
    X(log1p, 1, math::log1p(a))                                   \
    X(sin, 1, math::sin(a))                                       \
    X(cos, 1, math::cos(a))                                       \
    X(erf, 1, math::erf(a))                                       \
    X(tanh, 1, math::tanh(a))                                     \
    X(sigmoid, 1, one / (one + math::exp(-a)))                    \
    X(softplus, 1, a > 20 * one ? a : math::log1p_exp(a))         \
    X(relu, 1, a < zero ? zero : a)                               \
    X(relu_slope, 2, a <= zero ? zero : b)                        \
    X(softplus_slope, 2, a > 20 * one ? b : -b * math::expm1(-a)) \
    X(tanh_slope, 2, b * math::fma(-a, a, one))

#define FASTSDE_STRUCTURAL(X)                                                     \
    X(constant) X(load) X(lookup) X(normal) X(uniform) X(matmul) X(regroup)       \
    X(take) X(row_matmul) X(emit) X(collect) X(save) X(restore)                   \
    X(load_gradient) X(lookup_gradient) X(weight_gradient)                        \
    X(take_gradient) X(row_matmul_gradient)
// clang-format on
