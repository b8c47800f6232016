#pragma once

#include <new>
#include <sstream>
#include <string>

#include "slantile/error.hpp"

namespace slantile {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail_value(const Parts&... parts) {
  throw Error(Error::Kind::value, concat(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail_type(const Parts&... parts) {
  throw Error(Error::Kind::type, concat(parts...));
}

/// Runs the body of a public function, so that a container's failure to grow is an Error too.
template <class Body>
auto reporting_bad_alloc(const Body& body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    throw Error(Error::Kind::memory, "out of memory");
  }
}

}  // namespace slantile
