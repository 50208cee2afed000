#pragma once

#include <cstdint>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace fastsde::cpu {
namespace {

// Sets whether denormal results become zero on this thread, and restores the mode on leaving.
class FlushToZero {
  public:
    explicit FlushToZero(bool flush) : saved_(read()) {
        write(flush ? saved_ | kBit : saved_ & ~kBit);
    }
    ~FlushToZero() { write(saved_); }
    FlushToZero(const FlushToZero&) = delete;
    FlushToZero& operator=(const FlushToZero&) = delete;

  private:
#if defined(__SSE__)
    static constexpr uint64_t kBit = _MM_FLUSH_ZERO_ON;
    static uint64_t read() { return _mm_getcsr(); }
    static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
    static constexpr uint64_t kBit = uint64_t{1} << 24;
    static uint64_t read() {
        uint64_t mode;
        asm volatile("mrs %0, fpcr" : "=r"(mode));
        return mode;
    }
    static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
    static constexpr uint64_t kBit = 0;
    static uint64_t read() { return 0; }
    static void write(uint64_t) {}
#endif
    uint64_t saved_;
};

}  // namespace
}  // namespace fastsde::cpu
