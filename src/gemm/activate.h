// The activations, for the host and the device. A NaN comes out as a NaN, so comparisons stand in for fmin.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/portable.h"
#include "tokenyard/activation.h"

namespace tokenyard {

TY_HD float times_sigmoid(float value, float of) {
#ifdef __CUDA_ARCH__
  return __fdividef(value, 1.0F + __expf(-of));
#else
  return value / (1.0F + expf(-of));
#endif
}

TY_HD float gelu(float x) { return 0.5F * x * (1.0F + erff(x * 0.70710678F)); }

// Kinds with no gate ignore `up`.
template <Activation::Kind kKind>
TY_HD float activate(const Activation& activation, float gate, float up) {
  using Kind = Activation::Kind;
  if constexpr (kKind == Kind::kGelu) {
    return gelu(gate);
  } else if constexpr (kKind == Kind::kRelu || kKind == Kind::kRelu2) {
    const float positive = gate < 0.0F ? 0.0F : gate;
    return kKind == Kind::kRelu ? positive : positive * positive;
  } else {
    const float limit = activation.limit;
    const float g = gate > limit ? limit : gate;
    const float u = (fabsf(up) > limit ? copysignf(limit, up) : up) + activation.up_offset;
    if constexpr (kKind == Kind::kSwiglu) {
      return times_sigmoid(g, activation.alpha * g) * u;
    } else if constexpr (kKind == Kind::kGeglu) {
      return gelu(g) * u;
    } else if constexpr (kKind == Kind::kGegluTanh) {
      // (1 + tanh(z)) / 2 is sigmoid(2z).
      return times_sigmoid(g, 1.59576912F * (g + 0.044715F * g * g * g)) * u;
    } else {
      return times_sigmoid(4.0F * tanhf(0.25F * g), activation.alpha * g) * 25.0F * tanhf(0.04F * u);
    }
  }
}

template <Activation::Kind kKind>
using KindTag = std::integral_constant<Activation::Kind, kKind>;

// Calls body(KindTag<kind>), so that the choice is made once, outside the body's loops.
template <bool kGated, class Body>
TY_HD void with_kind(Activation::Kind kind, Body body) {
  using Kind = Activation::Kind;
  if constexpr (kGated) {
    if (kind == Kind::kSwiglu) return body(KindTag<Kind::kSwiglu>{});
    if (kind == Kind::kGeglu) return body(KindTag<Kind::kGeglu>{});
    if (kind == Kind::kGegluTanh) return body(KindTag<Kind::kGegluTanh>{});
    body(KindTag<Kind::kSitu>{});
  } else {
    if (kind == Kind::kRelu) return body(KindTag<Kind::kRelu>{});
    if (kind == Kind::kRelu2) return body(KindTag<Kind::kRelu2>{});
    body(KindTag<Kind::kGelu>{});
  }
}

}  // namespace tokenyard
