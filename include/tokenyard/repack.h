// 4-bit weights in the order in which Hopper's kernels read them fastest.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "tokenyard/context.h"
#include "tokenyard/quantize.h"

namespace tokenyard {

// A stack of [experts, n, k] weights. These three are all that there is to save or to move.
struct Repacked {
  Tensor panels;       // uint8 [experts, n / 64, bytes]: elements, scales and zero points together.
  std::string layout;  // Names the format, the rows that it is for, and k.
  Tensor outer_scale;  // As in Values.
};

// For rows of `row_format`: kFp8Row, kFp8, or else any that is multiplied in 16 bits. No value changes.
// Weights that the FP8 tensor cores cannot take exactly get the layout for 16 bits. It returns nothing unless
// the weights have 4 bits, and n and k are multiples of 64. On a GPU it waits for the stream.
std::optional<Repacked> repack(const Values& stack, Format row_format, const Context& context = {});

// What the GEMMs take as weights. It views the same memory.
Values values_of(const Repacked& repacked);

// The same values as checkpoints store them.
Values unpack(const Values& repacked, const Context& context = {});

}  // namespace tokenyard
