#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif defined(__aarch64__)
#include <cstdint>
#else
#include <cfenv>
#endif

namespace slantile::cpu {

/// While it lives, this thread rounds to nearest, keeps denormals and traps nothing.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#if defined(__x86_64__)
  // Writing the register is slow, and its control bits are nearly always the default ones.
  DefaultFloatMode() : saved_(_mm_getcsr()) {
    if ((saved_ & ~kStatusFlags) != kDefault) _mm_setcsr(kDefault | (saved_ & kStatusFlags));
  }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kDefault = 0x1f80;
  static constexpr unsigned kStatusFlags = 0x3f;
  unsigned saved_;
#elif defined(__aarch64__)
  // The C library's default environment would leave some bits of FPCR alone, such as the one that
  // selects another f16 format. Writing the register is slow, and it is nearly always 0.
  DefaultFloatMode() {
    asm volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(control_), "=r"(status_) : : "memory");
    if (control_ != 0) asm volatile("msr fpcr, xzr" : : : "memory");
  }
  ~DefaultFloatMode() {
    if (control_ != 0) asm volatile("msr fpcr, %0" : : "r"(control_) : "memory");
    asm volatile("msr fpsr, %0" : : "r"(status_) : "memory");
  }

 private:
  uint64_t control_;
  uint64_t status_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

/// While it lives, this thread takes denormal operands and results as zero, if the processor has
/// such a mode. The thread must be in the default mode.
class FlushDenormals {
 public:
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

  // `same_as_x86` says whether the results so far are sure to be those that x86 gives.
#if defined(__x86_64__)
  // The status flags are kept, because some processors are slow to change them.
  FlushDenormals() { _mm_setcsr(_mm_getcsr() | kFlush); }
  ~FlushDenormals() { _mm_setcsr(_mm_getcsr() & ~kFlush); }
  static bool same_as_x86() { return true; }

 private:
  static constexpr unsigned kFlush = 0x8040;
#elif defined(__aarch64__)
  FlushDenormals() { asm volatile("msr fpcr, %0\n\tmsr fpsr, xzr" : : "r"(kFlush) : "memory"); }
  ~FlushDenormals() { asm volatile("msr fpcr, xzr" : : : "memory"); }

  /// Arm flushes a result that is small before rounding, and x86 one that is small after it. They
  /// can differ only if Arm has flushed a result, which it records.
  static bool same_as_x86() {
    uint64_t status = 0;
    asm volatile("mrs %0, fpsr" : "=r"(status) : : "memory");
    return (status & kUnderflow) == 0;
  }

 private:
  static constexpr uint64_t kFlush = 1 << 24;
  static constexpr uint64_t kUnderflow = 1 << 3;
#else
  FlushDenormals() {}
  static bool same_as_x86() { return false; }
#endif
};

}  // namespace slantile::cpu
