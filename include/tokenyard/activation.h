// What an expert does between its two GEMMs.
#pragma once

#include <cstdint>
#include <limits>

namespace tokenyard {

// Gated kinds first clamp: g = min(gate, limit) and u = clamp(up, -limit, limit) + up_offset.
struct Activation {
  enum class Kind : std::uint8_t {
    kSwiglu,     // g · sigmoid(alpha · g) · u
    kGeglu,      // gelu(g) · u
    kGegluTanh,  // the same, with GELU's tanh approximation
    kSitu,       // 4 tanh(g / 4) · sigmoid(alpha · g) · 25 tanh(u / 25)
    kRelu,       // This kind and those below have no gate.
    kRelu2,
    kGelu,
  };

  Kind kind = Kind::kSwiglu;
  float alpha = 1.0F;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0.0F;
  bool interleaved = false;  // Gate and up rows alternate, rather than filling a half each.

  // Gate and up are first rounded to bfloat16, as an unfused layer stores them.
  bool bfloat16_inputs = false;

  constexpr bool gated() const { return kind < Kind::kRelu; }
};

}  // namespace tokenyard
