// Which rows are multiplied by which weights. A span is a run of rows that have one group's weights. A GEMM
// kernel works each span out from the caller's own layout, so that no other kernel need run before it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/device_errors.h"
#include "core/matrix.h"
#include "formats/decoding.h"
#include "tokenyard/gemm.h"

namespace tokenyard {

struct RowSpan {
  int start;
  int count;

  TY_HD bool overlaps(const RowSpan& other) const {
    return count > 0 && other.count > 0 && start < other.start + other.count && other.start < start + count;
  }
};

// Neighbouring blocks of rows that have the same index, less the padding at their end.
struct alignas(16) Run {
  int start;
  int end;
  int group;
};

// The runs follow it in memory.
struct alignas(16) RunTable {
  int size;
  int tile_counter;  // Zero, for a GEMM that takes its tiles from a counter.

  TY_HD Run* runs() { return reinterpret_cast<Run*>(this + 1); }
};

// Groups, or a RowLayout in their place. Then `counts` has an entry for each span that there may be.
struct Spans : Groups {
  std::optional<RowLayout::Kind> kind;
  int block = 1;                // As in RowLayout.
  Tensor table;                 // A RunTable, for kIndices.
  std::int64_t scale_skip = 0;  // The bytes that the rows' scales skip from one group to the next.

  Spans() = default;
  Spans(const Groups& groups) : Groups(groups) {}
};

// One span of every row.
inline Spans whole_span(Device device) {
  Spans spans(Groups{.counts = Tensor::dense(nullptr, {1}, DType::kInt32, device)});
  spans.kind = RowLayout::Kind::kWhole;
  return spans;
}

// Groups, as kernels take them.
struct GroupList {
  Matrix starts, counts;
  int groups = 0;
  int capacity = 0;
  DeviceErrors* errors = nullptr;

  GroupList() = default;
  GroupList(const Groups& of, std::int64_t rows)
      : starts(of.starts),
        counts(of.counts),
        groups(static_cast<int>(of.counts.shape[0])),
        capacity(static_cast<int>(rows)),
        errors(device_errors(of.counts.device)) {}

  TY_HD int size() const { return groups; }
  TY_HD static int group(int entry) { return entry; }
  TY_HD RowSpan span(int entry) const { return cut(starts.row(entry).at<int>(0), value(entry)); }
  TY_HD int value(int entry) const { return counts.row(entry).at<int>(0); }

 protected:
  // Cuts a span to the rows that exist, so that bad input cannot reach other memory.
  TY_HD RowSpan cut(int start, int count) const {
    const int kept = start < 0 ? 0 : std::max(0, std::min(count, capacity - start));
    if (kept < count && errors != nullptr) store_unfenced(errors->group_outside_rows, 1U);
    return {start, kept};
  }
};

// Spans, likewise. `groups` is only a bound on size(), which may take a read of memory.
struct SpanList : GroupList {
  using Kind = RowLayout::Kind;

  bool laid_out = false;
  Kind kind = Kind::kWhole;
  int block = 1;
  RunTable* table = nullptr;
  std::int64_t scale_skip = 0;

  SpanList() = default;
  SpanList(const Spans& of, std::int64_t rows)
      : GroupList(of, rows),
        laid_out(of.kind.has_value()),
        kind(of.kind.value_or(Kind::kWhole)),
        block(of.block),
        table(of.table.as<RunTable>()),
        scale_skip(of.scale_skip) {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): kernels take either list as a template.
  TY_HD int size() const { return table != nullptr ? table->size : groups; }
  TY_HD int group(int entry) const { return table != nullptr ? table->runs()[entry].group : entry; }

  TY_HD RowSpan span(int entry) const {
    if (!laid_out) return GroupList::span(entry);
    if (kind == Kind::kIndices) {
      const Run run = table->runs()[entry];
      const int end = entry < table->size ? run.end : run.start;
      return {run.start, end - run.start};
    }
    if (kind == Kind::kEnds) {
      const int end = value(entry);
      const int before = value(std::max(entry - 1, 0));
      const int start = entry == 0 ? 0 : block_end(std::max(before, 0));
      return cut(start, std::max(end, 0) - start);
    }
    return kind == Kind::kMask ? cut(entry * block, std::min(value(entry), block)) : RowSpan{0, capacity};
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  // The rest of a span's last block.
  TY_HD RowSpan padding(int entry) const {
    const auto [start, count] = span(entry);
    return count == 0 ? RowSpan{} : RowSpan{start + count, block_end(start + count) - start - count};
  }

  TY_HD ValueRow row_of(const ValueMatrix& rows, int of_group, std::int64_t index) const {
    ValueRow row = rows.row(index);
    row.scales.data += of_group * scale_skip;
    return row;
  }

 private:
  TY_HD int block_end(int row) const {
    return static_cast<int>(std::min<unsigned>(round_up<unsigned>(row, block), capacity));
  }
};

}  // namespace tokenyard
