// What moe and moe_backward share.
#pragma once

#include <cstdint>
#include <memory>

#include "tokenyard/layer.h"

namespace tokenyard {

// The caller's exchange or a local one, and the context for all of a layer's steps.
class Layer {
 public:
  Layer(const Tensor& x, std::int64_t top_k, const Experts& weights, const MoeOptions& options,
        Context given);

  AnyExchange& exchange() const { return *exchange_; }

  Context context;

 private:
  AnyExchange* exchange_;
  std::unique_ptr<AnyExchange> local_;
};

void check_tokens(const Tensor& x, const Experts& weights, const MoeOptions& options);

// Whether moe's MoeSaved gets one.
bool saves_preactivation(const Experts& weights, Format format);

}  // namespace tokenyard
