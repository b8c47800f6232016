#include "cpu/dispatch.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "base/environment.hpp"
#include "base/fail.hpp"

namespace slantile::cpu {

extern const KernelTable kPortableKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
extern const QuantKernels kPortableQuantKernels;
extern const QuantKernels kAvx2QuantKernels;
extern const QuantKernels kAvx512QuantKernels;
extern const QuantKernels kVnniQuantKernels;

namespace {

bool always() { return true; }

#if defined(__x86_64__)

// The compiler's tests include the operating system's support for the wide registers.
bool has_avx2() {
  __builtin_cpu_init();
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C) != 0;
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

// Narrowest first. A name without kernels is still a valid cap.
constexpr std::array kIsas{
    Isa{"portable", &kPortableKernels, &kPortableQuantKernels, always},
    Isa{"neon"},
    Isa{"avx2", &kAvx2Kernels, &kAvx2QuantKernels, has_avx2},
    Isa{"avx512", &kAvx512Kernels, &kAvx512QuantKernels, has_avx512},
    Isa{"avx512_vnni", &kAvx512Kernels, &kVnniQuantKernels, has_vnni},
    Isa{"avx512_bf16"},
    Isa{"amx"},
};

#else

constexpr std::array kIsas{
    Isa{"portable", &kPortableKernels, &kPortableQuantKernels, always},
    Isa{"neon"},
    Isa{"avx2"},
    Isa{"avx512"},
    Isa{"avx512_vnni"},
    Isa{"avx512_bf16"},
    Isa{"amx"},
};

#endif

std::atomic<const Isa*> active{nullptr};

bool runnable(const Isa& isa) { return isa.kernels != nullptr && isa.runs_here(); }

const Isa* widest_up_to(std::string_view what, std::string_view cap) {
  const auto named = [&](const Isa& isa) { return isa.name == cap; };
  const auto from = std::find_if(kIsas.rbegin(), kIsas.rend(), named);
  if (from != kIsas.rend()) return &*std::find_if(from, kIsas.rend(), runnable);
  std::string known;
  for (const Isa& isa : kIsas) known.append(known.empty() ? "" : ", ").append(isa.name);
  fail_value(what, " is '", cap, "'; expected one of ", known);
}

}  // namespace

const Isa& active_isa() {
  const Isa* isa = active;
  if (isa != nullptr) return *isa;
  const std::string_view cap = environment("SLANTILE_ISA");
  const Isa* widest = widest_up_to("SLANTILE_ISA", cap.empty() ? kIsas.back().name : cap);
  return active.compare_exchange_strong(isa, widest) ? *widest : *isa;
}

void cap_isa(std::string_view name) { active = widest_up_to("the instruction set", name); }

std::vector<std::string> runnable_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : kIsas) {
    if (runnable(isa)) names.emplace_back(isa.name);
  }
  return names;
}

}  // namespace slantile::cpu
