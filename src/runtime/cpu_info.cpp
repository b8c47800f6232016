#include "runtime/cpu_info.hpp"

#include <algorithm>
#include <bit>
#include <cctype>
#include <fstream>

#include "base/environment.hpp"
#include "base/math.hpp"

namespace slantile::cpu {
namespace {

std::string first_word(const std::string& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

/// Arm cores have numbers, for their maker and for their design, and at most a generic name.
std::string processor_name(const std::string& root) {
  std::ifstream file(root + "/proc/cpuinfo");
  std::string name = "unknown";
  for (std::string line; std::getline(file, line) && !line.empty();) {
    const size_t colon = line.find(": ");
    if (colon == std::string::npos) continue;
    const std::string value = line.substr(colon + 2);
    if (line.starts_with("model name")) name = value;
    if (line.starts_with("CPU implementer")) name = "Arm implementer " + value;
    if (line.starts_with("CPU part")) name += " part " + value;
  }
  return name;
}

/// The CPUs in a mask such as "00000000,0000000f".
int64_t count_cpus(const std::string& mask) {
  int64_t count = 0;
  for (const char digit : mask) {
    if (std::isxdigit(digit) != 0)
      count += std::popcount(std::stoul(std::string(1, digit), nullptr, 16));
  }
  return std::max<int64_t>(count, 1);
}

std::optional<int64_t> quota_of(const std::string& folder) {
  std::string quota;
  std::string period;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    quota = first_word(folder + "/cpu.cfs_quota_us");
    period = first_word(folder + "/cpu.cfs_period_us");
  }
  const int64_t allowed = parse_integer(quota).value_or(0);
  const int64_t in_each = parse_integer(period).value_or(0);
  if (allowed <= 0 || in_each <= 0) return std::nullopt;
  return (allowed - 1) / in_each + 1;
}

}  // namespace

CpuInfo read_cpu_info(const std::string& root) {
  CpuInfo found{processor_name(root), 32 << 10, 512 << 10, 8 * kMiB, 2 * kMiB};
  for (int index = 0; index < 8; ++index) {
    const std::string folder =
        root + "/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index);
    int64_t kib = 0;
    std::ifstream(folder + "/size") >> kib;
    if (kib <= 0 || first_word(folder + "/type") == "Instruction") continue;
    const int64_t share = (kib << 10) / count_cpus(first_word(folder + "/shared_cpu_map"));
    const std::string level = first_word(folder + "/level");
    if (level == "1") found.l1_bytes = share;
    if (level == "2") found.l2_bytes = share;
    if (level == "3") {
      found.l3_bytes = kib << 10;
      found.l3_share_bytes = share;
    }
  }
  return found;
}

const CpuInfo& cpu_info() {
  // It is never destroyed, because a call may come while the process exits.
  static const CpuInfo& found = *new CpuInfo(read_cpu_info());
  return found;
}

std::optional<int64_t> cgroup_cpu_quota(const std::string& root) {
  std::optional<int64_t> tightest;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "id:controllers:path"; version 2 lists no controllers.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    const std::string mount =
        root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // A container may see the host's path but only its own group, mounted at the top.
    while (true) {
      const std::optional<int64_t> quota = quota_of(mount + path);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      const size_t slash = path.rfind('/');
      if (slash == std::string::npos) break;
      path.resize(slash);
    }
  }
  return tightest;
}

}  // namespace slantile::cpu
