#include "c/boundary.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <new>

namespace tokenyard::c {
namespace {

constexpr std::size_t kSizeField = sizeof(std::size_t);
constexpr std::size_t kLargestStruct = 1024;

struct LastError {
  ty_error view{.size = sizeof(ty_error), .message = ""};
  std::exception_ptr exception;  // It owns what the view points to.
};

thread_local LastError last_error;

}  // namespace

ty_status record_error() noexcept {
  last_error.exception = std::current_exception();
  ty_error& view = last_error.view;
  const auto record = [&](ty_status status, const char* message) {
    view = {.size = sizeof(ty_error), .message = message, .status = status};
  };
  try {
    throw;
  } catch (const ValueError& error) {
    record(TY_VALUE_ERROR, error.what());
  } catch (const TypeError& error) {
    record(TY_TYPE_ERROR, error.what());
  } catch (const RoutingError& error) {
    record(TY_ROUTING_ERROR, error.what());
  } catch (const CapacityError& error) {
    record(TY_CAPACITY_ERROR, error.what());
    view.rows_needed = error.rows_needed;
  } catch (const MismatchError& error) {
    record(TY_MISMATCH_ERROR, error.what());
  } catch (const PeerTimeout& error) {
    record(TY_PEER_TIMEOUT, error.what());
    view.ranks = error.ranks.data();
    view.num_ranks = static_cast<std::int32_t>(error.ranks.size());
  } catch (const std::bad_alloc& error) {
    record(TY_OUT_OF_MEMORY, error.what());
  } catch (const std::exception& error) {
    record(TY_SYSTEM_ERROR, error.what());
  } catch (...) {
    record(TY_SYSTEM_ERROR, "A callback threw an exception.");
  }
  return view.status;
}

int in_range(const std::string& name, std::int64_t value, int least, int most) {
  if (value >= least && value <= most) return static_cast<int>(value);
  throw ValueError(name + " is " + std::to_string(value) + ", but must be from " + std::to_string(least) +
                   " to " + std::to_string(most) + ".");
}

std::size_t checked_size(const std::string& name, const void* given) {
  const std::size_t size = *static_cast<const std::size_t*>(given);
  if (size >= kSizeField && size <= kLargestStruct && size % kSizeField == 0) return size;
  throw ValueError(name + "->size is " + std::to_string(size) +
                   ", but must be the size of the struct. Begin with its _INIT macro.");
}

void read_struct(const std::string& name, const void* given, void* known, std::size_t known_size) {
  const std::size_t size = checked_size(name, given);
  const std::size_t common = std::min(size, known_size);
  const auto* bytes = static_cast<const char*>(given);
  if (std::any_of(bytes + common, bytes + size, [](char byte) { return byte != 0; })) {
    throw ValueError(name + " sets a field past its first " + std::to_string(known_size) +
                     " bytes, which this version of tokenyard does not have. Update the library.");
  }
  std::memcpy(known, given, common);
}

void write_struct(const std::string& name, void* given, const void* known, std::size_t known_size) {
  const std::size_t size = checked_size(name, given);
  std::memset(given, 0, size);
  std::memcpy(given, known, std::min(size, known_size));
  std::memcpy(given, &size, kSizeField);
}

}  // namespace tokenyard::c

int32_t ty_version() { return TY_VERSION; }

const ty_error* ty_last_error() { return &tokenyard::c::last_error.view; }
