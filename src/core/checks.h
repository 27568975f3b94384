// Argument checks. Each message has the argument's name, its value and what is allowed.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "tokenyard/context.h"
#include "tokenyard/errors.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// A dimension of a required shape: what it is called, and its size if that is fixed.
struct Dim {
  std::string_view name;
  std::optional<std::int64_t> size{};
};

void require_range(std::string_view name, std::int64_t value, std::int64_t least, std::int64_t most);
void require_well_formed(std::string_view name, const Tensor& tensor);
void require_tensor(std::string_view name, const Tensor& tensor, Device device,
                    std::initializer_list<Dim> dims);
void require_dtype(std::string_view name, const Tensor& tensor, std::initializer_list<DType> allowed);

// bfloat16 or float16, and on the CPU float32 too.
void require_values(std::string_view name, const Tensor& tensor);

// A caller's `out`: on the device of `like` and of its type, with separate memory for each element.
void require_output(const Tensor& out, const Tensor& like, std::initializer_list<Dim> dims);
void require_separate(const Tensor& out, std::string_view input_name, const Tensor& input);

void require_sms(std::optional<int> sms);
void require_supported(Device device);

}  // namespace tokenyard
