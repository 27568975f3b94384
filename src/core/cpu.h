// What the CPU back ends share: their thread count, and loops over a row of any float type.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <mutex>

#include "core/matrix.h"
#include "tokenyard/context.h"

namespace tokenyard::cpu {

// OpenMP's count for this thread, or fewer if the context says so.
int threads(const Context& context);

// Runs body(i) for each i below `count`, in any order. An exception reaches the caller.
template <class Body>
void parallel_for(std::int64_t count, [[maybe_unused]] int threads, const Body& body) {
  std::exception_ptr failure;
  std::once_flag first;
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1 && count > 1)
#endif
  for (std::int64_t i = 0; i < count; ++i) {
    try {
      body(i);
    } catch (...) {
      std::call_once(first, [&] { failure = std::current_exception(); });
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// The same for work that is linear in a row's width, in batches that are worth a thread.
template <class Index, class Body>
void for_each_row(Index rows, int width, int threads, const Body& body) {
  const std::int64_t batch = ceil_div(1 << 15, width);
  parallel_for(ceil_div<std::int64_t>(rows, batch), threads, [&](std::int64_t index) {
    const std::int64_t end = std::min<std::int64_t>((index + 1) * batch, rows);
    for (std::int64_t row = index * batch; row < end; ++row) body(static_cast<Index>(row));
  });
}

void widen(Row from, DType dtype, std::int64_t width, float* to);
void narrow(const float* from, std::int64_t width, DType dtype, Row to);
void copy(Row from, DType dtype, std::int64_t width, Row to);

// sums += weight × row
void accumulate(Row row, DType dtype, std::int64_t width, float weight, float* sums);

}  // namespace tokenyard::cpu
