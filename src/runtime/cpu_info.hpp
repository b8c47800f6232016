#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace slantile::cpu {

struct CpuInfo {
  std::string name;
  int64_t l1_bytes;        ///< for one hardware thread
  int64_t l2_bytes;        ///< for one hardware thread
  int64_t l3_bytes;        ///< of one last-level cache
  int64_t l3_share_bytes;  ///< for one hardware thread
};

const CpuInfo& cpu_info();

/// A size that the operating system does not report gets a typical value. `root` stands for "/".
CpuInfo read_cpu_info(const std::string& root = "");

/// The tightest CPU quota of this process's cgroup and its ancestors, in whole CPUs, rounded up.
/// `root` stands for "/".
std::optional<int64_t> cgroup_cpu_quota(const std::string& root = "");

}  // namespace slantile::cpu
