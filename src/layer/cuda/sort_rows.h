// The first step of a layer that has no exchange: one kernel that copies each token to its experts' rows, and
// quantises it on the way. It does what quantize and dispatch would, but for the order of an expert's rows,
// on which no result depends. If the first GEMM gathers its rows, this only says which they are.
#pragma once

#include "core/cuda/runtime.h"
#include "core/divisor.h"
#include "formats/scaling.h"

namespace tokenyard::gpu {

struct SortRowsArgs {
  int tokens = 0;
  Divisor top_k;
  int experts = 0;
  int hidden = 0;  // A multiple of 8.
  Matrix x;        // Aligned.
  Matrix ids;
  Matrix topk_weights;

  Format format = Format::kPlain;  // Or kFp8, or kFp8Row.
  Planes rows;  // With no scales, they have the type of `x`, and their values are only rounded to `format`.
  // If the first GEMM gathers: each row's token. The elements of `rows` are then a row for each token, or
  // with kPlain nothing.
  int* row_tokens = nullptr;
  float* row_weights = nullptr;  // If the experts apply them.
  int* starts = nullptr;         // As in Groups.
  int* counts = nullptr;
  int* positions = nullptr;  // Each slot's row, or -1.
  int* zeros = nullptr;      // It clears these for the GEMMs.
  int zero_count = 0;
};

void sort_rows(const Queue& queue, const SortRowsArgs& args);

}  // namespace tokenyard::gpu
