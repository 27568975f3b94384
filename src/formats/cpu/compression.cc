#include "formats/compression.h"

#include <algorithm>
#include <cstring>

#include "formats/scaling.h"

namespace tokenyard::cpu {
namespace {

// Where one block lies, in bytes from the start of its row.
struct Block {
  Block(Format format, int first, int width) : count(std::min(kBlockValues, width - first)) {
    const int inside = first % kPieceValues;
    const int piece = first / kPieceValues * PieceLayout(format, kPieceValues).size;
    const PieceLayout layout(format, std::min(kPieceValues, width - (first - inside)));
    header = piece + layout.bytes_at * inside / kPieceValues;
    bytes = piece + layout.bytes_at + inside;
    pairs = piece + layout.pairs_at + inside / 4;
  }

  int count, header, bytes, pairs;
};

}  // namespace

void compress(Format format, const float* row, int width, std::byte* to) {
  for (int first = 0; first < width; first += kBlockValues) {
    const float* values = row + first;
    const Block block(format, first, width);
    std::uint32_t amax = 0;
    std::uint32_t amin = ~0U;
    for (int i = 0; i < block.count; ++i) {
      amax = std::max(amax, magnitude_bits(values[i]));
      amin = std::min(amin, amin_key(values[i]));
    }
    if (format == Format::kFp8) {
      const float scale = block_scale(format, amax, false, 1.0F).divisor;
      std::memcpy(to + block.header, &scale, sizeof(scale));
      for (int i = 0; i < block.count; ++i)
        to[block.bytes + i] = static_cast<std::byte>(E4m3::encode(values[i] / scale));
      continue;
    }
    const LogRange range = LogRange::of(amin + 1, amax);
    std::memcpy(to + block.header, &range, sizeof(range));
    std::fill_n(to + block.pairs, kBlockValues / 4, std::byte{});
    for (int i = 0; i < block.count; ++i) {
      const std::uint32_t code = range.encode(values[i], range.per_step());
      to[block.bytes + i] = static_cast<std::byte>(code);
      to[block.pairs + i / 4] |= static_cast<std::byte>(code >> 8 << (i % 4 * 2));
    }
  }
}

void add_compressed(Format format, const std::byte* from, int width, float* sums) {
  const auto byte = [from](int offset) { return std::to_integer<std::uint32_t>(from[offset]); };
  for (int first = 0; first < width; first += kBlockValues) {
    const Block block(format, first, width);
    if (format == Format::kFp8) {
      const float scale = *reinterpret_cast<const float*>(from + block.header);
      for (int i = 0; i < block.count; ++i) sums[first + i] += scale * E4m3::decode(byte(block.bytes + i));
    } else {
      const LogRange& range = *reinterpret_cast<const LogRange*>(from + block.header);
      for (int i = 0; i < block.count; ++i) {
        sums[first + i] +=
            range.decode(byte(block.bytes + i) | (byte(block.pairs + i / 4) >> (i % 4 * 2) & 3U) << 8);
      }
    }
  }
}

}  // namespace tokenyard::cpu
