// The last of a GEMM's four parts: where its results go. tma/concepts.cuh and sm80/concepts.cuh have the
// other three, which differ in how a block's warps share the work.
#pragma once

#include <concepts>

namespace tokenyard::gpu {

// A row sink owns the output: its type, its addresses and the way there. An epilogue hands it finished
// float32 `Values`, with the `Place` in the result that they belong to. It must write no row outside the
// tile.
template <class Sink>
concept RowSink = requires(Sink sink, typename Sink::Values& values, const typename Sink::Place& place) {
  { sink.store(values, place) } -> std::same_as<void>;
};

}  // namespace tokenyard::gpu
