// The guest's first process. It runs the command in /command and sends its output and exit status
// to port 0xe9, which Bochs copies to its own output much faster than it emulates a serial line.
#include <fcntl.h>
#include <sys/io.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>

namespace {

constexpr unsigned short kPort = 0xe9;

void send(const char* text) { outsb(kPort, text, std::strlen(text)); }

// The file holds NUL-terminated words: NAME=value for the environment, then the arguments.
[[noreturn]] void run_command() {
  static std::array<char, 1 << 16> text;
  static std::array<char*, text.size()> words;
  const ssize_t size = read(open("/command", O_RDONLY), text.data(), text.size() - 1);
  char** next = words.data();
  char** arguments = nullptr;
  for (char* word = text.data(); word < text.data() + size; word += std::strlen(word) + 1) {
    if (arguments == nullptr && word[0] == '/') arguments = ++next;
    *next++ = word;
  }
  if (arguments != nullptr) execve(arguments[0], arguments, words.data());
  std::perror("cannot start the program (is it linked statically?)");
  _exit(127);
}

}  // namespace

int main() {
  std::array<int, 2> output{};
  if (ioperm(kPort, 1, 1) != 0 || pipe(output.data()) != 0) return 1;
  if (mount("", "/proc", "proc", 0, nullptr) != 0) return 1;
  if (mount("", "/sys", "sysfs", 0, nullptr) != 0) return 1;
  if (mount("", "/dev", "devtmpfs", 0, nullptr) != 0) return 1;
  send("\n@guest-start\n");
  const pid_t child = fork();
  if (child == 0) {
    dup2(output[1], STDOUT_FILENO);
    dup2(output[1], STDERR_FILENO);
    run_command();
  }
  close(output[1]);
  std::array<char, 4096> text{};
  for (ssize_t size = 0; (size = read(output[0], text.data(), text.size())) > 0;) {
    outsb(kPort, text.data(), size);
  }
  int status = 0;
  if (waitpid(child, &status, 0) != child) return 1;
  const int code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  std::snprintf(text.data(), text.size(), "@guest-exit %d\n", code);
  send(text.data());
  return 0;
}
