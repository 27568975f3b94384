#include "gemm/common/rows.h"

#include <algorithm>
#include <vector>

#include "formats/values.h"
#include "tokenyard/limits.h"

namespace tokenyard {

void check_rows(const Values& rows, const Context& context) {
  require_sms(context.sms);
  require_supported(rows.data.device);
  check_row_shapes(rows);
}

void check_row_shapes(const Values& rows) {
  const Device device = rows.data.device;
  require_tensor("rows", rows.data, device, {{"capacity"}, {"width"}});
  const std::int64_t capacity = rows.data.shape[0];
  require_range("the number of rows", capacity, 0, kMaxRows);
  require_range("the width of rows", width_of(rows), 1, kMaxWidth);
  if (rows.format == Format::kPlain) {
    require_values("rows", rows.data);
  } else {
    require_row_format(rows.format, "the width of rows", width_of(rows));
    require_quantized("rows", rows, device, {"capacity"}, width_of(rows));
  }
}

void check_rows(const Values& rows, const Groups& groups, const Context& context) {
  check_rows(rows, context);
  check_groups(groups, rows.data.device, rows.data.shape[0]);
}

void check_group_shapes(const Groups& groups, Device device) {
  require_tensor("groups.starts", groups.starts, device, {{"groups"}});
  require_tensor("groups.counts", groups.counts, device, {{"groups", groups.starts.shape[0]}});
  require_dtype("groups.starts", groups.starts, {DType::kInt32});
  require_dtype("groups.counts", groups.counts, {DType::kInt32});
  require_range("the number of groups", groups.starts.shape[0], 0, kMaxExperts);
}

void check_groups(const Groups& groups, Device device, std::int64_t capacity) {
  check_group_shapes(groups, device);
  if (device.is_cuda()) return;
  for (int group = 0; group < groups.starts.shape[0]; ++group) {
    const std::int64_t start = Matrix(groups.starts).integer(group);
    const std::int64_t count = Matrix(groups.counts).integer(group);
    if (count == 0 || (count > 0 && start >= 0 && start + count <= capacity)) continue;
    throw ValueError(text("groups has start ", start, " and count ", count, " for group ", group,
                          ", but must stay within the ", capacity, " rows."));
  }
}

void check_disjoint(const Groups& groups, std::int64_t capacity, [[maybe_unused]] const Context& context) {
#ifdef TOKENYARD_CUDA
  if (groups.counts.device.is_cuda()) return gpu::check_disjoint(groups, capacity, context);
#endif
  const GroupList list(groups, capacity);
  std::vector<int> order;
  for (int group = 0; group < list.size(); ++group) {
    if (list.span(group).count > 0) order.push_back(group);
  }
  std::ranges::sort(order, {}, [&](int group) { return list.span(group).start; });
  const auto first =
      std::ranges::adjacent_find(order, [&](int a, int b) { return list.span(a).overlaps(list.span(b)); });
  if (first == order.end()) return;
  throw ValueError(text("groups ", first[0], " and ", first[1], " both have row ", list.span(first[1]).start,
                        ", but each must have rows of its own."));
}

DType result_type(const Values& rows, const std::optional<Tensor>& out) {
  if (rows.format == Format::kPlain) return rows.data.dtype;
  if (!out) return DType::kBFloat16;
  require_values("out", *out);
  return out->dtype;
}

Values scratch_rows(Format format, DType dtype, std::int64_t capacity, std::int64_t width, Device device,
                    const Context& context) {
  RowShape shape(format, dtype, static_cast<int>(width));
  const int count = shape.count[kData];
  shape.count[kData] = round_up(count, 16 / size_of(shape.dtype[kData]));
  Values rows = allocate_values(format, shape, capacity, device.is_cuda(), device, context);
  rows.data = rows.data.slice(1, 0, count);
  return rows;
}

void convert_rows(const Values& from, const Values& to, const Spans& groups, const Context& context) {
  if (to.data.elements() == 0 || groups.counts.elements() == 0) return;
#ifdef TOKENYARD_CUDA
  if (to.data.device.is_cuda()) return gpu::convert_rows(from, to, groups, context);
#endif
  cpu::convert_rows(from, to, groups, context);
}

Tensor plain_rows(const Values& rows, DType dtype, const Spans& groups, const Launcher& launcher) {
  if (rows.format == Format::kPlain) return rows.data;
  const Values made = scratch_rows(Format::kPlain, dtype, rows.data.shape[0], width_of(rows),
                                   rows.data.device, launcher.context());
  launcher.convert_rows(rows, made, groups);
  return made.data;
}

Values rows_in(Format format, const Values& rows, const Spans& groups, const Launcher& launcher) {
  if (format == Format::kPlain || format == rows.format) return rows;
  Values made = scratch_rows(format, DType::kBFloat16, rows.data.shape[0], width_of(rows), rows.data.device,
                             launcher.context());
  launcher.convert_rows(plain_rows(rows, DType::kBFloat16, groups, launcher), made, groups);
  return made;
}

}  // namespace tokenyard
