// The passes that some RowLayouts need around a GEMM.
#pragma once

#include "gemm/common/problem.h"
#include "gemm/common/spans.h"

namespace tokenyard {

// Reads a layout of kIndices. A block of rows belongs to the group of its first.
struct RunSearch {
  Row indices;
  int rows;
  int block;
  int blocks;
  int groups;
  RunTable* table;

  // -1 for a block that has none, or does not exist.
  TY_HD int group_of(int index) const {
    const int named = index >= 0 && index < blocks ? indices.at<int>(index * block) : -1;
    return named >= 0 && named < groups ? named : -1;
  }

  // One past the last row of a block that is not padding, among its rows first, first + stride, and so on.
  TY_HD int end_of(int index, int first, int stride) const {
    const Row own = indices.from(index * block);
    const int length = std::min(block, rows - index * block);
    int end = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 16
#endif
    for (int row = first; row < length; row += stride) end = own.at<int>(row) >= 0 ? row + 1 : end;
    return index * block + end;
  }
};

// Writes spans out as Groups.
struct GroupWriter {
  SpanList list;
  bool packed;  // The list has only counts, and each group starts where the last one ends.
  int* starts;
  int* counts;

  TY_HD RowSpan read(int entry) const { return packed ? RowSpan{0, list.value(entry)} : list.span(entry); }

  // `before` is the sum of the counts before it.
  TY_HD void write(int entry, RowSpan span, unsigned before) const {
    starts[entry] = packed ? static_cast<int>(before) : span.start;
    counts[entry] = span.count;
  }
};

// For a back end that has not done so in its kernel: zeroes the padding of `out`, if the problem asks for
// that.
void zero_padding(const GemmProblem& problem, const Context& context);

namespace gpu {
void find_runs(const RunSearch& search, Device device, const Context& context);
void list_groups(const GroupWriter& writer, Device device, const Context& context);
void zero_padding(const GemmProblem& problem, const Context& context);
}  // namespace gpu

}  // namespace tokenyard
