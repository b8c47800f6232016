// Which of the processor's instruction sets is used.
//
// The sets have no single order: a processor may have AVX-VNNI without AVX-512, or the reverse. So
// a cap allows the abilities of the set that it names, and the best set that needs no others is
// chosen. That also gives a name a meaning on the other architecture.
#include "cpu/dispatch.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/environment.hpp"
#include "base/fail.hpp"
#include "cpu/self_test/self_test.hpp"

namespace slantile::cpu {
namespace {

enum Ability : unsigned {
  kFma = 1,
  kByteDots = 2,
  kWide = 4,
  kBf16 = 8,
  kByteMatrices = 16,
  kBf16Matrices = 32,
};

/// Marks a set that has met little or no real hardware, and so must first give the known answers.
constexpr bool kUnproven = true;

struct Name {
  std::string_view name;
  unsigned abilities;
  bool unproven = false;
};

constexpr std::array kNames{
    Name{"portable", 0},
    Name{"neon", kFma, kUnproven},
    Name{"neon_dotprod", kFma | kByteDots, kUnproven},
    Name{"neon_i8mm", kFma | kByteDots | kByteMatrices, kUnproven},
    Name{"avx2", kFma},
    Name{"avx_vnni", kFma | kByteDots},
    Name{"avx512", kFma | kWide},
    Name{"avx512_vnni", kFma | kWide | kByteDots},
    Name{"avx512_bf16", kFma | kWide | kByteDots | kBf16},
    Name{"amx_int8", kFma | kWide | kByteDots | kBf16 | kByteMatrices, kUnproven},
    Name{"amx", kFma | kWide | kByteDots | kBf16 | kByteMatrices | kBf16Matrices, kUnproven},
};

std::atomic<const Isa*> active{nullptr};

const Name& find_name(std::string_view what, std::string_view name) {
  std::string known;
  for (const Name& each : kNames) {
    if (each.name == name) return each;
    known.append(known.empty() ? "" : ", ").append(each.name);
  }
  fail_value(what, " is '", name, "'; expected one of ", known);
}

const Isa* best_within(unsigned allowed, std::string_view named) {
  const std::span<const Isa> isas = isas_here();
  return &*std::find_if(isas.rbegin(), isas.rend(), [&](const Isa& isa) {
    const Name& name = find_name("a set", isa.name);
    const bool beyond = (name.abilities & ~allowed) != 0;
    if (isa.name != named && (beyond || isa.only_by_name)) return false;
    return self_test::may_run(isa, name.unproven);
  });
}

}  // namespace

const Isa& active_isa() {
  const Isa* isa = active;
  if (isa != nullptr) return *isa;
  const std::string_view cap = environment("SLANTILE_ISA");
  const Isa* best = best_within(cap.empty() ? ~0U : find_name("SLANTILE_ISA", cap).abilities, cap);
  return active.compare_exchange_strong(isa, best) ? *best : *isa;
}

void cap_isa(std::string_view name) {
  active = best_within(find_name("the instruction set", name).abilities, name);
}

std::vector<std::string> runnable_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : isas_here()) names.emplace_back(isa.name);
  return names;
}

}  // namespace slantile::cpu
