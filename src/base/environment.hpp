#pragma once

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "base/fail.hpp"

namespace slantile {

/// The value of an environment variable; empty if it is not set.
inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// A variable that is 0 or 1, and 0 if it is not set.
inline bool is_switched_on(const char* name) {
  const std::string_view value = environment(name);
  if (value.empty() || value == "0" || value == "1") return value == "1";
  fail_value(name, " is '", value, "'; expected 0 or 1");
}

/// The decimal integer that is the whole of `text`.
inline std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace slantile
