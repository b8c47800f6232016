#pragma once

#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)
namespace slantile {

/// What every function of the library throws. Nothing has been written when it is thrown.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    value,   ///< a bad size, stride or option
    type,    ///< a bad element type
    memory,  ///< an allocation failed
    device,  ///< no usable GPU, or CUDA or another rank failed; outputs may be partly written
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace slantile
#pragma GCC visibility pop
