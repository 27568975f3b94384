// repack and unpack: their checks, and the names of the layouts. common/panels.h has the layout itself.
#include "tokenyard/repack.h"

#include <atomic>
#include <charconv>
#include <map>

#include "core/cpu.h"
#include "core/trace.h"
#include "formats/values.h"
#include "gemm/common/repack_job.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

std::string unquoted(Format format) {
  const std::string quoted = to_string(format);
  return quoted.substr(1, quoted.size() - 2);
}

// All of a layout but k.
struct Layout {
  Format format;
  DType scales;
  bool zero_points;
  Repacking repacking;

  // Users store it, so a change of panels.h needs a new number here.
  std::string name() const {
    const Format rows = needed_row_format(repacking);
    const char* type = scales == DType::kUInt8 ? "byte" : scales == DType::kFloat16 ? "float16" : "bfloat16";
    return text("repacked-1/", unquoted(format), "/", type, "/", zero_points ? "zero_points" : "symmetric",
                "/", rows == Format::kPlain ? "16_bit" : unquoted(rows), "/");
  }

  int panel_bytes(int k) const { return UnitLayout(format, zero_points).start(k / kUnitWidth); }
};

// A wgmma in FP8 takes 32 of k, and INT4's sums are rescaled between blocks, which pays only for wide ones.
// Its scales and the rows' together could take the sums out of float32's range.
Repacking fastest_repacking(Format weights, Format rows) {
  if (rows == Format::kFp8Row && (weights == Format::kMxfp4 || weights == Format::kInt4G128))
    return Repacking::kForFp8Rows;
  return rows == Format::kFp8 && weights == Format::kMxfp4 ? Repacking::kForFp8Blocks
                                                           : Repacking::kFor16BitRows;
}

std::map<std::string, Layout, std::less<>> list_layouts() {
  std::map<std::string, Layout, std::less<>> layouts;
  const auto add = [&](Format format, DType scales, bool zero_points) {
    for (const Format rows : {Format::kPlain, Format::kFp8Row, Format::kFp8}) {
      const Layout layout{format, scales, zero_points, fastest_repacking(format, rows)};
      layouts.emplace(layout.name(), layout);
    }
  };
  for (const Format format : {Format::kMxfp4, Format::kNvfp4}) add(format, DType::kUInt8, false);
  for (const Format format : {Format::kInt4G32, Format::kInt4G64, Format::kInt4G128}) {
    for (const DType scales : {DType::kBFloat16, DType::kFloat16}) {
      for (const bool zero_points : {false, true}) add(format, scales, zero_points);
    }
  }
  return layouts;
}

std::pair<Layout, int> parse(std::string_view name) {
  static const auto layouts = list_layouts();
  const std::size_t digits = name.rfind('/') + 1;
  const auto found = layouts.find(name.substr(0, digits));
  int k = 0;
  const char* end = std::from_chars(name.data() + digits, name.data() + name.size(), k).ptr;
  if (found == layouts.end() || end != name.data() + name.size() || k <= 0 || k > kMaxWidth ||
      k % kUnitWidth != 0) {
    throw ValueError(text("layout is '", name,
                          "', but this version of tokenyard has no such layout of repacked weights."));
  }
  return {found->second, k};
}

// Returns whether every row was exact.
bool run(const Weights& stored, const Weights& repacked, bool repacks, const Context& context) {
  RepackJob job{.repacking = repacked.repacking,
                .groups = stored.groups(),
                .n = stored.n(),
                .k = stored.k(),
                .stored = WeightView(stored),
                .panels = Panels(repacked),
                .layout = unit_layout(repacked),
                .first_row = repacked.first_row % kPanelRows,
                .row_step = repacked.row_step};
  if (job.rows() == 0) return true;
#ifdef TOKENYARD_CUDA
  if (stored.data.device.is_cuda()) return gpu::run(job, repacks, stored.data.device, context);
#endif
  std::atomic<bool> exact = true;
  cpu::for_each_row(job.rows(), job.k, cpu::threads(context), [&](std::int64_t row) {
    int inexact = 0;
    RepackJob own = job;
    if (repacks) own.inexact = &inexact;
    own.run(row);
    if (inexact != 0) exact = false;
  });
  return exact;
}

void check_stack(std::string_view name, const Values& stack, const Context& context) {
  require_sms(context.sms);
  require_supported(stack.data.device);
  check_weights(name, stack, stack, {"experts"}, {"n"}, {"k"});
}

}  // namespace

std::optional<Repacked> repack(const Values& stack, Format row_format, const Context& context) {
  const Traced range("tokenyard repack");
  if (stack.repacking != Repacking::kNone) throw ValueError("w is repacked already. Unpack it first.");
  require_row_format(row_format, "k", 0);
  if (!has_4_bits(stack.format)) return std::nullopt;
  check_stack("w", stack, context);
  const Weights stored(stack);
  if (stored.n() % kPanelRows != 0 || stored.k() % kUnitWidth != 0) return std::nullopt;

  Layout layout{stack.format, stack.scales.dtype, stack.zero_points.ndim != 0, Repacking::kFor16BitRows};
  Repacked repacked{
      context.allocate({stored.groups(), stored.n() / kPanelRows, layout.panel_bytes(stored.k())},
                       DType::kUInt8, stack.data.device),
      {},
      stack.outer_scale};
  const auto fill = [&](Repacking repacking) {
    layout.repacking = repacking;
    repacked.layout = text(layout.name(), stored.k());
    return run(stored, Weights(values_of(repacked)), true, context);
  };
  if (!fill(fastest_repacking(stack.format, row_format))) fill(Repacking::kFor16BitRows);
  return repacked;
}

Values values_of(const Repacked& repacked) {
  const auto [layout, k] = parse(repacked.layout);
  const Tensor& panels = repacked.panels;
  const int bytes = layout.panel_bytes(k);
  const std::string name = text("the data of layout '", repacked.layout, "'");
  require_tensor(name, panels, panels.device, {{"experts"}, {"n / 64"}, {"bytes", bytes}});
  require_dtype(name, panels, {DType::kUInt8});
  const int alignment = panels.device.is_cuda() ? 16 : 4;
  const bool contiguous = panels.strides[2] == 1 && (panels.shape[1] == 1 || panels.strides[1] == bytes);
  const bool aligned = reinterpret_cast<std::uintptr_t>(panels.data) % alignment == 0 &&
                       (panels.shape[0] == 1 || panels.strides[0] % alignment == 0);
  if (panels.elements() > 0 && !(contiguous && aligned)) {
    throw ValueError(text("Each expert of repacked weights must be contiguous and start on a multiple of ",
                          alignment, " bytes. Clone the data."));
  }

  const auto shaped = [&](std::int64_t columns, DType dtype) {
    Tensor view = panels;
    view.dtype = dtype;
    view.shape = {panels.shape[0], panels.shape[1] * kPanelRows, columns};
    view.strides = {};
    return view;
  };
  const int blocks = ceil_div(k, block_width(layout.format));
  Values values(layout.format, shaped(k / 2, DType::kUInt8), shaped(blocks, layout.scales),
                repacked.outer_scale, layout.zero_points ? shaped(blocks, DType::kUInt8) : Tensor{});
  values.data.strides = {panels.strides[0], bytes / kPanelRows, 1};
  values.repacking = layout.repacking;
  return values;
}

Weights unpacked(const Weights& w, const Context& context) {
  const auto like = [&](const Tensor& of) {
    if (of.ndim == 0) return Tensor{};
    return context.allocate({of.shape[0], of.shape[1], of.shape[2]}, of.dtype, of.device);
  };
  Weights stored({w.format, like(w.data), like(w.scales), w.outer_scale, like(w.zero_points)});
  run(stored, w, false, context);
  return stored;
}

Values unpack(const Values& repacked, const Context& context) {
  const Traced range("tokenyard unpack");
  if (repacked.repacking == Repacking::kNone) return repacked;
  check_stack("w", repacked, context);
  return static_cast<Values>(unpacked(Weights(repacked), context));
}

}  // namespace tokenyard
