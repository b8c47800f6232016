// What the libFuzzer targets share.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace slantile::fuzz {

inline void require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "Not true: %s\n", claim);
  std::abort();
}

/// Points the tuning cache at a new folder, and keeps to the kernels that are instrumented.
class PrivateCache {
 public:
  PrivateCache() {
    require(mkdtemp(path_.data()) != nullptr, "a temporary folder can be made");
    setenv("SLANTILE_CACHE_DIR", path_.c_str(), 1);
    setenv("SLANTILE_ISA", "avx2", 1);
    unsetenv("SLANTILE_AUTOTUNE");
  }
  PrivateCache(const PrivateCache&) = delete;
  PrivateCache& operator=(const PrivateCache&) = delete;
  ~PrivateCache() { std::filesystem::remove_all(path_); }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "slantile-fuzz-XXXXXX";
};

}  // namespace slantile::fuzz
