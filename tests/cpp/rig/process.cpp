#include "rig/process.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>

namespace slantile::rig {
namespace {

namespace fs = std::filesystem;

constexpr unsigned kDeadlineSeconds = 300;
constexpr const char* kChildFlag = "--run-child";

[[noreturn]] void run_and_exit(const std::function<void()>& body) {
  alarm(kDeadlineSeconds);
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "the child threw: " << error.what();
  }
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

// A function's distance from this one is the same in every run, wherever the program is loaded.
intptr_t anchor() { return reinterpret_cast<intptr_t>(&anchor); }

}  // namespace

Child Child::forked(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t pid = fork();
  if (pid < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid == 0) run_and_exit(body);
  return Child(pid);
}

Child Child::fresh(const std::vector<std::string>& settings, void (*body)()) {
  const std::string distance = std::to_string(reinterpret_cast<intptr_t>(body) - anchor());
  return forked([&] {
    for (const std::string& setting : settings) putenv(strdup(setting.c_str()));
    execl("/proc/self/exe", "slantile_tests", kChildFlag, distance.c_str(), nullptr);
    throw std::system_error(errno, std::generic_category(), "exec");
  });
}

void Child::run_if_asked(int argc, char** argv) {
  if (argc == 3 && std::strcmp(argv[1], kChildFlag) == 0) {
    run_and_exit(reinterpret_cast<void (*)()>(anchor() + std::stoll(argv[2])));
  }
}

testing::AssertionResult Child::passes() const {
  int status = 0;
  if (waitpid(pid_, &status, 0) != pid_) return testing::AssertionFailure() << "no such child";
  if (WIFSIGNALED(status)) return testing::AssertionFailure() << strsignal(WTERMSIG(status));
  return testing::AssertionResult(WEXITSTATUS(status) == 0) << "status " << WEXITSTATUS(status);
}

TemporaryFolder::TemporaryFolder() : path_(fs::temp_directory_path() / "slantile-test-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), path_);
  }
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void TemporaryFolder::write(const std::string& name, const std::string& text) const {
  const fs::path file = fs::path(path_) / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << text;
}

std::string TemporaryFolder::read(const std::string& name) const {
  std::ostringstream text;
  text << std::ifstream(fs::path(path_) / name, std::ios::binary).rdbuf();
  return text.str();
}

std::vector<std::string> TemporaryFolder::files() const {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path_)) {
    if (entry.is_regular_file()) names.push_back(entry.path().lexically_relative(path_));
  }
  return names;
}

}  // namespace slantile::rig
