// A warp quantises a row, in spans of 1024 values whose loads are all in flight together.
#pragma once

#include <cstdint>

#include "formats/cuda/vec8.cuh"
#include "formats/scaling.h"

namespace tokenyard::gpu {

// Whether the rows can be read 8 values at a time.
TY_HD bool has_vec8_source(const QuantizeJob& job) {
  return job.x.dtype != DType::kFloat32 && job.x.aligned() && job.width % 8 == 0;
}

// For the formats that rows can have, and kFp8Block.
class RowQuantizer {
 public:
  static constexpr int kStride = kWarp * 8;
  static constexpr int kSpan = 4 * kStride;

  // Row r goes to row `shift` + r. It is read `skipped` bytes past where x has it.
  __device__ RowQuantizer(const QuantizeJob& job, std::int64_t shift, std::int64_t skipped = 0)
      : job_(job), shift_(shift), skipped_(skipped), vectors_(has_vec8_source(job) && skipped % 16 == 0) {}

  __device__ void quantize_span(std::int64_t row, int first, float outer) const {
    if (job_.format == Format::kFp8 && vectors_) return quantize_fp8_span(row, first);
    const int bits = lowest_bit(block_width(job_.format));
    for_each_vec8(row, first, [&](Vec8& values, int column) {
      const BlockScale scale =
          block_scale(job_.format, max_across(amax_of(values), 1 << (bits - 3)), job_.round_scale, outer);
      if (column >> bits << bits == column && column < job_.width)
        job_.store_scale(shift_ + row, column >> bits, scale);
      store(values, scale, row, column);
    });
  }

  // kFp8Row, if has_vec8_source(). The row goes in chunks of kVectors loads for each lane. All are read to
  // find the scale, and then those from `first` to `last` are encoded, backwards, since the last is still at
  // hand.
  template <int kVectors>
  __device__ void quantize_fp8_row(std::int64_t row, int first, int last) const {
    const int vectors = job_.width / 8;
    const auto* from = reinterpret_cast<const uint4*>(source().row(row).data);
    uint4 fetched[kVectors];
    const auto own_in = [](int chunk) { return chunk * kVectors * kWarp + lane_index(); };
    const auto fetch_chunk = [&](int chunk) {
#pragma unroll
      for (int i = 0, own = own_in(chunk); i < kVectors; ++i, own += kWarp)
        fetched[i] = own < vectors ? from[own] : uint4{};
    };
    std::uint32_t amaxes = 0;
    int chunk = last;
#pragma unroll 1
    do {
      chunk = (chunk + 1) * kVectors * kWarp < vectors ? chunk + 1 : 0;
      fetch_chunk(chunk);
      amaxes = packed_amaxes(fetched, amaxes);
    } while (chunk != last);
    const float divisor = find_row_scale(row, widen_amaxes(amaxes), first == 0);
    auto* to = reinterpret_cast<uint2*>(job_.to.of[kData].row(shift_ + row).data);
#pragma unroll 1
    for (;;) {
#pragma unroll
      for (int i = 0, own = own_in(chunk); i < kVectors; ++i, own += kWarp) {
        if (own >= vectors) break;
        Vec8 values;
        widen(fetched[i], values);
        divide(values, divisor);
        to[own] = encode_e4m3(values);
      }
      if (chunk == first) return;
      fetch_chunk(--chunk);
    }
  }

  // For the formats that have a scale for the whole row.
  __device__ void quantize_row(std::int64_t row) const {
    if (job_.format == Format::kFp8Row) return quantize_strided_fp8_row(row);
    const float outer = job_.given_outer ? job_.given_outer.real(row) : outer_scale_for(amax_of_row(row));
    if (lane_index() == 0) job_.to.of[kOuter].row(shift_ + row).at<float>(0) = outer;
    for (int first = 0; first < job_.width; first += kSpan) quantize_span(row, first, outer);
  }

  // Warps share out spans, or whole rows where a scale needs all of one.
  __device__ void quantize_rows(std::int64_t rows, const WarpShare& share) const {
    if (job_.format == Format::kFp8Row && vectors_) return quantize_fp8_rows(rows, share);
    if (has_row_scale(job_.format)) {
      for (std::int64_t row = share.first; row < rows; row += share.stride) quantize_row(row);
      return;
    }
    const int spans = ceil_div(job_.width, kSpan);
    std::int64_t row = static_cast<int>(share.first) / spans;
    for (int span = static_cast<int>(share.first) % spans; row < rows; span %= spans) {
      quantize_span(row, span * kSpan, 1.0F);
      span += share.stride;
      row += span / spans;
    }
  }

  // Half a warp spans a tile, so the warp takes two rows at a time.
  __device__ void quantize_tile(const Tiles128::Span& span) const {
    const int column = span.block * 128 + lane_index() % 16 * 8;
    const std::int64_t first = span.first_row + lane_index() / 16;
    Vec8 values;
    std::uint32_t amax = 0;
#pragma unroll 4
    for (std::int64_t row = first; row < span.end_row; row += 2) {
      widen(fetch(row, column), row, column, values);
      amax = max(amax, amax_of(values));
    }
    const BlockScale scale = block_scale(job_.format, max_across(amax, kWarp), job_.round_scale, 1.0F);
    if (lane_index() == 0) job_.store_scale(span.scale_row, span.block, scale);
    for (std::int64_t row = first; row < span.end_row; row += 2) {
      widen(fetch(row, column), row, column, values);
      store(values, scale, row, column);
    }
  }

 private:
  // The largest magnitudes of 16-bit floats, which are in the order of their bits, in each half of `amaxes`.
  template <int kVectors>
  __device__ static std::uint32_t packed_amaxes(const uint4 (&fetched)[kVectors], std::uint32_t amaxes) {
#pragma unroll
    for (const uint4& vec8 : fetched) {
      for (const std::uint32_t pair : {vec8.x, vec8.y, vec8.z, vec8.w})
        amaxes = __vmaxu2(amaxes, pair & 0x7fff7fffU);
    }
    return amaxes;
  }

  // The larger of those two, as magnitude_bits gives it.
  __device__ std::uint32_t widen_amaxes(std::uint32_t amaxes) const {
    Vec8 values;
    widen({max(amaxes >> 16, amaxes & 0xffffU), 0, 0, 0}, values);
    return magnitude_bits(values[0]);
  }

  // kFp8Row's scale, from each lane's `amax`.
  __device__ float find_row_scale(std::int64_t row, std::uint32_t amax, bool stores) const {
    const BlockScale scale =
        block_scale(Format::kFp8Row, __reduce_max_sync(kAllLanes, amax), job_.round_scale, 1.0F);
    if (stores && lane_index() == 0) job_.to.of[kScales].row(shift_ + row).at<std::uint32_t>(0) = scale.bits;
    return scale.divisor;
  }

  // If there are warps to spare, each encodes only one span of a row, which takes less time.
  __device__ void quantize_fp8_rows(std::int64_t rows, const WarpShare& share) const {
    const int spans = ceil_div(job_.width, kSpan);
    const bool spread = rows * spans <= share.stride;
    const int first = spread ? static_cast<int>(share.first) % spans : 0;
    for (std::int64_t row = static_cast<int>(share.first) / (spread ? spans : 1); row < rows;
         row += share.stride)
      quantize_fp8_row<kSpan / kStride>(row, first, spread ? first : spans - 1);
  }

  // kFp8Row one value at a time, so with any strides.
  __device__ void quantize_strided_fp8_row(std::int64_t row) const {
    std::uint32_t amax = 0;
#pragma unroll 1
    for (int column = lane_index(); column < job_.width; column += kWarp)
      amax = max(amax, magnitude_bits(source().real(row, column)));
    const float divisor = find_row_scale(row, amax, true);
    std::byte* to = job_.to.of[kData].row(shift_ + row).data;
#pragma unroll 1
    for (int column = lane_index(); column < job_.width; column += kWarp)
      to[column] = static_cast<std::byte>(E4m3::encode(source().real(row, column) / divisor));
  }

  // Working out a scale costs more than encoding a vec8. So here 4 lanes hold a block, rather than 16.
  __device__ void quantize_fp8_span(std::int64_t row, int first) const {
    constexpr int kLanes = 4, kVectors = kSpan / kStride;
    const int own = first + lane_index() / kLanes * block_width(Format::kFp8) + lane_index() % kLanes * 8;
    uint4 fetched[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) fetched[i] = fetch(row, own + i * kLanes * 8);
    const std::uint32_t amax = max_across(widen_amaxes(packed_amaxes(fetched, 0)), kLanes);
    const BlockScale scale = block_scale(Format::kFp8, amax, job_.round_scale, 1.0F);
    if (lane_index() % kLanes == 0 && own < job_.width)
      job_.store_scale(shift_ + row, own / block_width(Format::kFp8), scale);
    std::byte* to = job_.to.of[kData].row(shift_ + row).data;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int column = own + i * kLanes * 8;
      Vec8 values;
      widen(fetched[i], values);
      divide(values, scale.divisor);
      if (column < job_.width) *reinterpret_cast<uint2*>(to + column) = encode_e4m3(values);
    }
  }

  __device__ Matrix source() const {
    Matrix x = job_.x;
    x.data += skipped_;
    return x;
  }

  __device__ uint4 fetch(std::int64_t row, int column) const {
    return vectors_ && column < job_.width
               ? *reinterpret_cast<const uint4*>(source().row(row).data + column * 2)
               : uint4{};
  }

  __device__ void widen(uint4 fetched, Vec8& values) const {
    job_.x.dtype == DType::kBFloat16 ? unpack_vec8<DType::kBFloat16>(fetched, values)
                                     : unpack_vec8<DType::kFloat16>(fetched, values);
  }

  // Values past the end of the row are zeros.
  __device__ void widen(uint4 fetched, std::int64_t row, int column, Vec8& values) const {
    if (vectors_) return widen(fetched, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = column + i < job_.width ? source().real(row, column + i) : 0.0F;
  }

  // Calls body(values, column) for each vec8 that this lane has of a span.
  template <class Body>
  __device__ void for_each_vec8(std::int64_t row, int first, Body body) const {
    const int own = first + lane_index() * 8;
    uint4 fetched[kSpan / kStride];
#pragma unroll
    for (int i = 0; i < kSpan / kStride; ++i) fetched[i] = fetch(row, own + i * kStride);
#pragma unroll
    for (int i = 0; i < kSpan / kStride; ++i) {
      if (first + i * kStride >= job_.width) break;
      Vec8 values;
      widen(fetched[i], row, own + i * kStride, values);
      body(values, own + i * kStride);
    }
  }

  __device__ std::uint32_t amax_of_row(std::int64_t row) const {
    std::uint32_t amax = 0;
    for (int first = 0; first < job_.width; first += kSpan) {
      for_each_vec8(row, first,
                    [&](const Vec8& values, int /*column*/) { amax = max(amax, amax_of(values)); });
    }
    return max_across(amax, kWarp);
  }

  __device__ void store(Vec8& values, const BlockScale& scale, std::int64_t row, int column) const {
    if (column >= job_.width) return;
    divide(values, scale.divisor);
    const int halved = is_e2m1(job_.format) ? 1 : 0;
    const uint2 codes = halved != 0 ? uint2{encode_e2m1(values), 0} : encode_e4m3(values);
    std::byte* to = job_.to.of[kData].row(shift_ + row).data + (column >> halved);
    if (job_.width % 8 != 0) {
      const std::uint64_t all = std::uint64_t{codes.y} << 32 | codes.x;
#pragma unroll 1
      for (int i = 0; i < min(8, job_.width - column) >> halved; ++i)
        to[i] = static_cast<std::byte>(all >> (8 * i));
    } else if (halved != 0) {
      *reinterpret_cast<std::uint32_t*>(to) = codes.x;
    } else {
      *reinterpret_cast<uint2*>(to) = codes;
    }
  }

  const QuantizeJob& job_;
  std::int64_t shift_;
  std::int64_t skipped_;
  bool vectors_;
};

}  // namespace tokenyard::gpu
