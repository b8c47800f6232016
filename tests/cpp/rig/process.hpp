// Child processes with deadlines, for what the library reads once or shares through files.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

namespace slantile::rig {

/// A process that runs `body`, where GoogleTest's assertions work as usual. A test that uses one
/// has "Process" in its suite's name, so that emulated runs can leave it out.
class Child {
 public:
  /// In a fork of this process, with the library's state and threads as they are.
  static Child forked(const std::function<void()>& body);

  /// In a new run of this program, which has never called the library. `settings` ("NAME=value")
  /// are added to the environment, and are the way to pass data to `body`.
  static Child fresh(const std::vector<std::string>& settings, void (*body)());

  /// Waits for it. Dying, running past the deadline and a failed assertion are all failures.
  [[nodiscard]] testing::AssertionResult passes() const;

  /// For main(): does not return in a process that fresh() started.
  static void run_if_asked(int argc, char** argv);

 private:
  explicit Child(pid_t pid) : pid_(pid) {}

  pid_t pid_;
};

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::string& path() const { return path_; }

  /// Writes a file at a relative path, making its folders.
  void write(const std::string& name, const std::string& text) const;
  [[nodiscard]] std::string read(const std::string& name) const;
  /// The relative paths of all files inside.
  [[nodiscard]] std::vector<std::string> files() const;

 private:
  std::string path_;
};

}  // namespace slantile::rig
