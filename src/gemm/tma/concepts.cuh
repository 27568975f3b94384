// The parts of a warp-specialised GEMM, and what each must provide:
//
//   row source ──▶ stages in shared memory ──▶ main loop ──▶ acc ──▶ epilogue ──▶ row sink
//
// `Args` is the kernel's one argument. Nothing here names an instruction that multiplies, so the concepts
// hold for any generation of GPU that has TMA.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "gemm/common/cuda/row_sink.cuh"
#include "gemm/tma/pipeline.cuh"

namespace tokenyard::tma {

// Brings a tile's rows into a stage. The producer warp makes one for each tile.
template <class Source, class Args>
concept RowSource = std::constructible_from<Source, const Args&, const Tile&> &&
                    requires(const Source source, const Args& args, const Tile& tile, int step, std::byte* to,
                             std::uint64_t* barrier) {
                      // The k of a stage, and the lines of shared memory that a row then takes.
                      { Source::kTileK } -> std::convertible_to<int>;
                      { Source::kLines } -> std::convertible_to<int>;
                      // A whole warp calls it, before the kernel ahead has ended.
                      Source::prefetch(args);
                      // How many bytes of one stage will be counted at its barrier.
                      { source.bytes() } -> std::same_as<int>;
                      // One thread calls it, for each step along k.
                      source.load(args, tile, step, to, barrier);
                    };

// One that also copies scales by cp.async. A whole warp calls it, and each lane returns whether it copied.
template <class Source, class Args>
concept ScaledRowSource = requires(const Source source, const Pipeline<Args>& pipeline, int step) {
  { source.load_scales(pipeline, step) } -> std::same_as<bool>;
};

// Brings scales into a stage, and repacked weights with them. A whole warp calls it, and load() says if this
// lane began a cp.async.
template <class Scales, class Args>
concept ScaleLoader =
    std::default_initializable<Scales> &&
    requires(Scales scales, const Args& args, const Tile& tile, const Pipeline<Args>& pipeline, int step) {
      scales.begin(args, tile);
      { scales.load(args, pipeline, step) } -> std::same_as<bool>;
    };

// Knows a format of weights: how they are loaded, and how they and the rows are multiplied into an `Acc`.
// Each consumer makes one, with its own index.
template <class Loop, class Args>
concept MainLoop = std::constructible_from<Loop, const Args&, int> &&
                   requires(Loop loop, const Args& args, const Tile& tile, const Tiling& tiling,
                            const TilePlace& place, int block, int step, std::byte* to,
                            std::uint64_t* barrier, Pipeline<Args>& pipeline, typename Loop::Acc& acc) {
                     typename Loop::Scales;  // void, unless kTile.scaled.
                     { Loop::kTile } -> std::convertible_to<TileConfig>;
                     { Loop::kWeightMaps } -> std::convertible_to<int>;
                     { Loop::kConsumerRegisters } -> std::convertible_to<int>;
                     // For the scheduler: the tile of one block of a cluster.
                     { Loop::tile(tiling, place, block) } -> std::same_as<Tile>;
                     // Whether the kernel has the code to gather rows and to report progress.
                     { Loop::kCanBePrimary } -> std::convertible_to<bool>;
                     // For the producer: one thread loads kTile.weight_bytes(), unless they are repacked.
                     Loop::load_weights(args, tile, step, to, barrier);
                     // For a consumer: overwrites `acc`, and releases every stage of the tile.
                     loop.multiply(pipeline, tile, acc);
                   } &&
                   (!Loop::kTile.scaled || ScaleLoader<typename Loop::Scales, Args>);

// A RowSink of which each consumer makes one.
template <class Sink, class Args>
concept ConsumerSink = gpu::RowSink<Sink> && std::constructible_from<Sink, const Args&, int> && requires {
  // Whether the kernel has the code for GemmProblem::zero_padding.
  { Sink::kCanZeroPadding } -> std::convertible_to<bool>;
};

// Turns a tile's `Acc` into results, with the bias, the activation and the row weights, and hands them to a
// sink. Each consumer makes one.
template <class Epi, class Args, class Loop, class Sink>
concept Epilogue = std::constructible_from<Epi, const Args&, int> &&
                   requires(Epi epilogue, const Tile& tile, typename Loop::Acc& acc, Sink& sink) {
                     // Before the main loop, which then hides any loads that this starts.
                     epilogue.begin(tile);
                     epilogue.finish(acc, tile, sink);
                   };

// Four parts that make a kernel together.
template <class Args, class Source, class Loop, class Epi, class Sink>
concept Gemm = RowSource<Source, Args> && MainLoop<Loop, Args> && Epilogue<Epi, Args, Loop, Sink> &&
               ConsumerSink<Sink, Args> && (Source::kTileK == Loop::kTile.k) &&
               (Source::kLines == Loop::kTile.row_lines);

}  // namespace tokenyard::tma
