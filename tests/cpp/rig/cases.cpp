#include "rig/cases.hpp"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

#include "slantile/runtime.hpp"

namespace slantile::rig {
namespace {

uint64_t test_seed = 0;
uint64_t sample_index = 0;
size_t family_index = 0;

std::vector<std::string> chosen_isas() {
  std::vector<std::string> available = info().isas;
  const char* setting = std::getenv("SLANTILE_TEST_ISAS");
  if (setting == nullptr) return available;
  std::vector<std::string> chosen;
  std::istringstream names(setting);
  for (std::string name; std::getline(names, name, ',');) {
    if (std::ranges::count(available, name) == 0) {
      throw std::runtime_error("SLANTILE_TEST_ISAS: " + name + " is not available here");
    }
    chosen.push_back(name);
  }
  if (chosen.empty()) throw std::runtime_error("SLANTILE_TEST_ISAS is empty");
  return chosen;
}

}  // namespace

double scale() {
  static const double value = [] {
    const char* setting = std::getenv("SLANTILE_TEST_SCALE");
    return setting == nullptr ? 1 : std::stod(setting);
  }();
  return value;
}

void for_seeds(int64_t count, const std::function<void(Random&)>& body) {
  const auto scaled = static_cast<int64_t>(static_cast<double>(count) * scale());
  for (int64_t seed = 0; seed < std::max<int64_t>(2, scaled); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(Random(test_seed + static_cast<uint64_t>(seed)).bits());
    body(random);
    if (testing::Test::HasFailure()) return;
  }
}

bool in_sample() {
  const uint64_t index = sample_index++;
  return index == 0 ||
         static_cast<double>(Random(test_seed + index).bits() >> 11) < scale() * 0x1p53;
}

Family family_of(std::string_view isa) { return isa == "amx" ? Family::amx : Family::fma; }

const std::vector<std::vector<std::string>>& families() {
  static const auto all = [] {
    std::vector<std::vector<std::string>> groups(2);
    for (const std::string& isa : chosen_isas()) {
      groups.at(static_cast<size_t>(family_of(isa))).push_back(isa);
    }
    std::erase(groups, std::vector<std::string>());
    return groups;
  }();
  return all;
}

void begin_family(size_t index) { family_index = index; }

const std::vector<std::string>& isas() { return families().at(family_index); }

void for_each_isa(const std::function<void()>& body) {
  for (const std::string& isa : isas()) {
    SCOPED_TRACE(isa);
    set_isa(isa);
    body();
    if (testing::Test::HasFailure()) break;
  }
  set_isa(isas().back());
}

void begin_test(std::string_view name) {
  test_seed = 0;
  for (const char letter : name) test_seed = test_seed * 131 + static_cast<uint8_t>(letter);
  sample_index = 0;
  set_isa(isas().back());
  set_num_threads(2);
}

testing::AssertionResult refuses(Error::Kind kind, std::initializer_list<std::string_view> words,
                                 const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (error.kind() != kind) return testing::AssertionFailure() << "wrong kind: " << message;
    for (const std::string_view word : words) {
      if (message.find(word) == std::string_view::npos) {
        return testing::AssertionFailure() << "no \"" << word << "\" in: " << message;
      }
    }
    return testing::AssertionSuccess() << message;
  }
  return testing::AssertionFailure() << "the call was accepted";
}

}  // namespace slantile::rig
