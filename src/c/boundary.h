// What every function of the C interface does at its edge: it turns exceptions into a status, and checks
// pointers, numbers and sized structs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

// A later field could not be told from padding, which holds anything.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include "tokenyard.h"
#pragma GCC diagnostic pop

#include "tokenyard/errors.h"

namespace tokenyard::c {

// Makes the exception that is being handled this thread's last error.
ty_status record_error() noexcept;

template <class Body>
ty_status guarded(Body body) noexcept {
  try {
    body();
    return TY_SUCCESS;
  } catch (...) {
    return record_error();
  }
}

template <class T>
T& required(const std::string& name, T* pointer) {
  if (pointer == nullptr) throw ValueError(name + " is null, but must be given.");
  return *pointer;
}

// So that a call that fails leaves null.
template <class... Handles>
void clear(Handles**... handles) {
  ((handles != nullptr ? * handles = nullptr : nullptr), ...);
}

int in_range(const std::string& name, std::int64_t value, int least, int most);

// The C constants have the values of the C++ ones.
template <class Enum>
Enum to_enum(const std::string& name, std::int64_t value, Enum last) {
  return static_cast<Enum>(in_range(name, value, 0, static_cast<int>(last)));
}

inline std::optional<std::int64_t> unless_auto(std::int64_t value) {
  return value == TY_AUTO ? std::nullopt : std::optional(value);
}

// The size that the caller's struct starts with.
std::size_t checked_size(const std::string& name, const void* given);

void read_struct(const std::string& name, const void* given, void* known, std::size_t known_size);

// The caller's struct, of whatever version, over the defaults. Null gives the defaults.
template <class Struct>
Struct read(const std::string& name, const Struct* given, Struct defaults) {
  if (given != nullptr) read_struct(name, given, &defaults, sizeof(Struct));
  return defaults;
}

// Fills the fields that the caller's struct has. Those that the library does not know become zero.
void write_struct(const std::string& name, void* given, const void* known, std::size_t known_size);

}  // namespace tokenyard::c
