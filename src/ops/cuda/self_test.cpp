#include "ops/cuda/self_test.hpp"

#include <array>
#include <map>
#include <mutex>

#include "base/fail.hpp"
#include "cuda/hopper/kernels.hpp"
#include "ops/cuda/known_answers.hpp"

namespace slantile::cuda {
namespace {

constexpr std::array kFamilyNames{"matmul", "dot", "quantize", "quant_matmul", "hopper"};

const char* name_of(Family family) { return kFamilyNames.at(static_cast<size_t>(family)); }

struct Verdicts {
  std::mutex mutex;
  std::map<Family, std::optional<std::string>> faults;
};

Verdicts& verdicts_of(int device) {
  static std::mutex mutex;
  static std::map<int, Verdicts> all;
  const std::lock_guard lock(mutex);
  return all[device];
}

}  // namespace

std::optional<std::string> fault_of(const Device& device, Family family) {
  if (computes_known_answers(device.stream())) return std::nullopt;
  auto& [mutex, faults] = verdicts_of(device.stream().device);
  const std::lock_guard lock(mutex);
  if (const auto found = faults.find(family); found != faults.end()) return found->second;
  return faults.emplace(family, first_wrong_answer(device, family)).first->second;
}

bool offers_hopper(const Device& device) {
  return can_run_hopper(device.gpu()) && !fault_of(device, Family::hopper);
}

void require_right(const Device& device, Family family) {
  if (const std::optional<std::string> fault = fault_of(device, family)) {
    throw Error(Error::Kind::device,
                concat("the ", name_of(family), " kernels failed their self-test on ",
                       device.gpu().name, ", so they will not run there: ", *fault));
  }
}

void use_checked(const Stream& stream, Family family, FunctionRef<void(Device&)> body) {
  Device::use(stream, [&](Device& device) {
    require_right(device, family);
    body(device);
  });
}

std::vector<Verdict> self_test(const Stream& stream) {
  std::vector<Verdict> verdicts;
  Device::use(stream, [&](Device& device) {
    for (size_t index = 0; index < kFamilyNames.size(); ++index) {
      const auto family = static_cast<Family>(index);
      if (family == Family::hopper && !can_run_hopper(device.gpu())) continue;
      try {
        verdicts.push_back({name_of(family), fault_of(device, family)});
      } catch (const Error& error) {
        verdicts.push_back({name_of(family), error.what()});
      }
    }
  });
  return verdicts;
}

}  // namespace slantile::cuda
