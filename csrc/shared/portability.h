#pragma once

// Always inlined: the CPU engine is compiled once for each instruction set, and a function that
// the linker could share between those builds might run on a processor that lacks it.
#define FASTSDE_INLINE inline __attribute__((always_inline))
#define FASTSDE_UNROLL _Pragma("GCC unroll 16")
