// Tensors and contexts, between their C and C++ forms.
#pragma once

#include <optional>
#include <string>

#include "c/boundary.h"
#include "tokenyard/context.h"
#include "tokenyard/quantize.h"

namespace tokenyard::c {

Device to_device(const std::string& name, std::int32_t device);
Format to_format(const std::string& name, std::int64_t format);
std::optional<int> to_sms(const std::string& name, std::int64_t sms);
Values to_values(const std::string& name, const ty_tensor* given);
Tensor to_tensor(const std::string& name, const ty_tensor* given);
std::optional<Tensor> to_optional(const std::string& name, const ty_tensor* given);
Groups to_groups(const ty_groups* given);
Context to_context(const ty_context* given);

// Keeps a result alive and shows it to C. The views point into it, so it cannot move.
class HeldValues {
 public:
  explicit HeldValues(Values values);
  HeldValues(const HeldValues&) = delete;
  HeldValues& operator=(const HeldValues&) = delete;

  // Null if there is no tensor.
  const ty_tensor* view() const { return data_.ndim == 0 ? nullptr : &data_; }

 private:
  Values values_;
  ty_tensor data_, scales_, outer_scale_, zero_points_;
};

}  // namespace tokenyard::c

struct ty_rows {
  explicit ty_rows(const tokenyard::Values& rows, const tokenyard::Tensor& row_weights = {})
      : values(rows), weights(row_weights) {}

  tokenyard::c::HeldValues values, weights;
};
