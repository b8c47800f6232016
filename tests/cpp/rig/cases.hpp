// Which cases run, and on what.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "rig/random.hpp"
#include "slantile/error.hpp"

namespace slantile::rig {

/// SLANTILE_TEST_SCALE, or 1. It multiplies the number of seeded cases.
double scale();

/// For cases that sanitizers and emulators cannot afford.
#define SKIP_IF_SCALED_DOWN() \
  if (::slantile::rig::scale() < 1) GTEST_SKIP() << "too large while SLANTILE_TEST_SCALE < 1"

/// Runs `body` for count * scale() seeds, at least two, and stops at the first that fails.
void for_seeds(int64_t count, const std::function<void(Random&)>& body);

/// Thins an exhaustive loop: true for a test's first call and for a seeded scale() of the rest.
bool in_sample();

/// Instruction sets that give the same bits.
enum class Family : uint8_t { fma, amx };
Family family_of(std::string_view isa);

/// SLANTILE_TEST_ISAS (names between commas, all of which must be available), or info().isas, by
/// family. The tests run once for each family.
const std::vector<std::vector<std::string>>& families();
void begin_family(size_t index);

/// Those of the family whose turn it is.
const std::vector<std::string>& isas();

/// Runs `body` with each of isas() in use, and stops at the first that fails.
void for_each_isa(const std::function<void()>& body);

/// Gives the next test its own seeds, the widest instruction set and two threads.
void begin_test(std::string_view name);

/// Whether `call` throws an Error of this kind whose message has all of `words`.
testing::AssertionResult refuses(Error::Kind kind, std::initializer_list<std::string_view> words,
                                 const std::function<void()>& call);

}  // namespace slantile::rig
