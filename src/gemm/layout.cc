#include "gemm/common/layout.h"

#include "core/trace.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

using Kind = RowLayout::Kind;

// Checks all that does not depend on a GEMM, and leaves any runs to be found.
Spans spans_of(const RowLayout& layout, std::int64_t capacity, Dim groups, Device device) {
  require_range("layout.kind", static_cast<int>(layout.kind), 0, static_cast<int>(Kind::kWhole));
  require_range("layout.block", layout.block, 1, kMaxRows);
  const bool whole = layout.kind == Kind::kWhole;
  Spans spans = whole ? whole_span(device) : Spans(Groups{.counts = layout.values});
  spans.expected_rows = layout.expected_rows;
  spans.kind = layout.kind;
  spans.block = static_cast<int>(layout.block);
  if (whole) {
    require_range("the number of groups", groups.size.value_or(1), 1, 1);
    return spans;
  }
  const bool by_row = layout.kind == Kind::kIndices;
  require_tensor("layout.values", layout.values, device, {by_row ? Dim{"capacity", capacity} : groups});
  require_dtype("layout.values", layout.values, {DType::kInt32});
  const std::int64_t count = groups.size.value_or(layout.values.shape[0]);
  require_range("the number of groups", count, 0, kMaxExperts);
  if (layout.kind == Kind::kMask)
    require_range("the rows of all groups' blocks", count * layout.block, 0, capacity);
  return spans;
}

// Takes a mask's scales of [groups, block, ...] as rows, and returns what they skip between groups.
std::int64_t flatten_scales(Tensor& scales, std::int64_t groups, std::int64_t block, Device device) {
  require_tensor("rows.scales", scales, device, {{"groups", groups}, {"block", block}, {"blocks"}});
  const std::int64_t skip = (scales.strides[0] - block * scales.strides[1]) * size_of(scales.dtype);
  scales.ndim = 2;
  scales.shape = {groups * block, scales.shape[2]};
  scales.strides = {scales.strides[1], scales.strides[2]};
  return skip;
}

// A group's last block is half padding, on average.
std::int64_t guess_rows(const RowLayout& layout, std::int64_t capacity, std::int64_t groups) {
  const bool aligned = layout.kind == Kind::kIndices || layout.kind == Kind::kEnds;
  const std::int64_t room = capacity / groups;
  return std::max({kLeastInvariantRows, room / 2, room - (aligned ? layout.block / 2 : 0)});
}

void find_runs(Spans& spans, int groups, const Context& context) {
  const Tensor indices = spans.counts;
  const int rows = static_cast<int>(indices.shape[0]);
  const int blocks = ceil_div(rows, spans.block);
  spans.table =
      context.allocate({blocks + std::int64_t{1}, sizeof(Run) / sizeof(int)}, DType::kInt32, indices.device);
  spans.counts = indices.slice(0, 0, blocks);
  const Matrix column(indices);
  auto* table = spans.table.as<RunTable>();
  const RunSearch search{{column.data, column.row_step}, rows, spans.block, blocks, groups, table};
#ifdef TOKENYARD_CUDA
  if (indices.device.is_cuda()) return gpu::find_runs(search, indices.device, context);
#endif
  *table = {};
  for (int block = 0, start = 0; block < blocks; ++block) {
    const int group = search.group_of(block);
    if (group != search.group_of(block - 1)) start = block * search.block;
    if (group >= 0 && group != search.group_of(block + 1))
      table->runs()[table->size++] = {start, search.end_of(block, 0, 1), group};
  }
}

Groups list_groups(const Spans& spans, bool packed, std::int64_t capacity, const Context& context) {
  require_sms(context.sms);
  require_supported(spans.counts.device);
  require_range("capacity", capacity, 0, kMaxRows);
  const auto make = [&] {
    return context.allocate({spans.counts.shape[0]}, DType::kInt32, spans.counts.device);
  };
  Groups groups{make(), make(), spans.expected_rows};
  const GroupWriter writer{{spans, capacity}, packed, groups.starts.as<int>(), groups.counts.as<int>()};
#ifdef TOKENYARD_CUDA
  if (spans.counts.device.is_cuda()) {
    gpu::list_groups(writer, spans.counts.device, context);
    return groups;
  }
#endif
  unsigned before = 0;
  for (int entry = 0; entry < writer.list.groups; ++entry) {
    const RowSpan span = writer.read(entry);
    writer.write(entry, span, before);
    before += span.count;
  }
  return groups;
}

}  // namespace

void zero_padding(const GemmProblem& problem, [[maybe_unused]] const Context& context) {
  if (!problem.zero_padding) return;
  const Tensor& out = problem.out.data;
#ifdef TOKENYARD_CUDA
  if (out.device.is_cuda()) return gpu::zero_padding(problem, context);
#endif
  const SpanList list(problem.groups, out.shape[0]);
  const Matrix rows(out);
  for (int entry = 0; entry < list.size(); ++entry) {
    const auto [start, count] = list.padding(entry);
    for (int row = start; row < start + count; ++row) {
      for (int column = 0; column < out.shape[1]; ++column) store_real(rows.row(row), out.dtype, column, 0);
    }
  }
}

Tensor grouped_gemm_by_layout(const Values& rows, const Values& w, const RowLayout& layout,
                              const GemmOptions& options, const Context& context) {
  const Traced range("tokenyard grouped_gemm_by_layout");
  const Device device = rows.data.device;
  require_tensor("rows", rows.data, device, {{"capacity"}, {"width"}});
  require_tensor("w", w.data, device, {{"groups"}, {"n"}, {"k"}});
  const std::int64_t capacity = rows.data.shape[0];
  const std::int64_t groups = w.data.shape[0];
  Spans spans = spans_of(layout, capacity, {"groups", groups}, device);
  Values flat = rows;
  if (layout.kind == Kind::kMask && rows.format != Format::kPlain && rows.scales.ndim == 3)
    spans.scale_skip = flatten_scales(flat.scales, groups, layout.block, device);
  check_rows(flat, context);
  check_operands(flat, w, groups, options);
  Tensor out = checked_output(flat, w, options, context);
  if (capacity == 0 || groups == 0) return out;

  if (spans.expected_rows <= 0) spans.expected_rows = guess_rows(layout, capacity, groups);
  if (layout.kind == Kind::kIndices) find_runs(spans, static_cast<int>(groups), context);
  GemmProblem problem = make_gemm_problem(flat, w, spans, options, out, context);
  problem.zero_padding = layout.zero_padding;
  run(problem, context);
  return out;
}

Groups groups_from_ends(const Tensor& ends, std::int64_t block, std::int64_t capacity,
                        const Context& context) {
  return list_groups(spans_of({Kind::kEnds, ends, block}, capacity, {"groups"}, ends.device), false, capacity,
                     context);
}

Groups groups_from_counts(const Tensor& counts, const Context& context) {
  return list_groups(spans_of({Kind::kMask, counts}, kMaxRows, {"groups"}, counts.device), true, kMaxRows,
                     context);
}

}  // namespace tokenyard
