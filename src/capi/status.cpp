#include "capi/status.hpp"

#include <array>
#include <cstring>
#include <new>

#include "slantile/communicator.hpp"

namespace slantile::capi {
namespace {

// The buffer has a fixed size, so that a failure to allocate can be reported.
thread_local std::array<char, 1024> last_error;

slantile_status status_of(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::value:
      return SLANTILE_BAD_VALUE;
    case Error::Kind::type:
      return SLANTILE_BAD_TYPE;
    case Error::Kind::memory:
      return SLANTILE_NO_MEMORY;
    default:
      return SLANTILE_DEVICE_FAILED;
  }
}

}  // namespace

slantile_status current_failure() noexcept {
  try {
    throw;
  } catch (const dist::CommunicationError& error) {
    return slantile_fail(SLANTILE_COMMUNICATION_FAILED, error.what());
  } catch (const Error& error) {
    return slantile_fail(status_of(error.kind()), error.what());
  } catch (const Stopped&) {
    return slantile_fail(SLANTILE_STOPPED, "on_trial or poll stopped the call");
  } catch (const std::bad_alloc&) {
    return slantile_fail(SLANTILE_NO_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return slantile_fail(SLANTILE_UNEXPECTED, error.what());
  } catch (...) {
    return slantile_fail(SLANTILE_UNEXPECTED, "an exception of unknown type");
  }
}

}  // namespace slantile::capi

const char* slantile_last_error() { return slantile::capi::last_error.data(); }

slantile_status slantile_fail(slantile_status status, const char* message) {
  auto& text = slantile::capi::last_error;
  const size_t length = message != nullptr ? strnlen(message, text.size() - 1) : 0;
  if (length > 0) std::memmove(text.data(), message, length);
  text[length] = '\0';
  return status;
}
