#include "core/cpu.h"

#include <algorithm>
#include <cstring>

#ifdef _OPENMP
#include <omp.h>
#endif

// The loader picks the widest version that the processor runs. It does so before ThreadSanitizer is ready.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define TY_VECTORISED __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#else
#define TY_VECTORISED
#endif

namespace tokenyard::cpu {
namespace {

// Calls visit(column, element) along a row. Contiguous rows get a loop of their own, which vectorises.
template <class T, class Visit>
void for_each(Row row, std::int64_t width, Visit visit) {
  if (row.step == sizeof(T)) {
    T* elements = reinterpret_cast<T*>(row.data);
    for (std::int64_t i = 0; i < width; ++i) visit(i, elements[i]);
  } else {
    for (std::int64_t i = 0; i < width; ++i) visit(i, row.at<T>(i));
  }
}

template <class Visit>
void for_each_value(Row row, DType dtype, std::int64_t width, Visit visit) {
  if (dtype == DType::kFloat32) {
    for_each<float>(row, width, visit);
  } else if (dtype == DType::kBFloat16) {
    for_each<std::uint16_t>(row, width, [=](auto i, auto bits) { visit(i, from_bfloat16(bits)); });
  } else {
    for_each<std::uint16_t>(row, width, [=](auto i, auto bits) { visit(i, from_float16(bits)); });
  }
}

}  // namespace

int threads([[maybe_unused]] const Context& context) {
#ifdef _OPENMP
  const int most = omp_get_max_threads();
  return std::min(most, context.sms.value_or(most));
#else
  return 1;
#endif
}

TY_VECTORISED void widen(Row from, DType dtype, std::int64_t width, float* to) {
  for_each_value(from, dtype, width, [=](auto i, float value) { to[i] = value; });
}

TY_VECTORISED void accumulate(Row row, DType dtype, std::int64_t width, float weight, float* sums) {
  for_each_value(row, dtype, width, [=](auto i, float value) { sums[i] += weight * value; });
}

TY_VECTORISED void narrow(const float* from, std::int64_t width, DType dtype, Row to) {
  if (dtype == DType::kFloat32) {
    for_each<float>(to, width, [=](auto i, auto& element) { element = from[i]; });
  } else if (dtype == DType::kBFloat16) {
    for_each<std::uint16_t>(to, width, [=](auto i, auto& element) { element = to_bfloat16(from[i]); });
  } else {
    for_each<std::uint16_t>(to, width, [=](auto i, auto& element) { element = to_float16(from[i]); });
  }
}

void copy(Row from, DType dtype, std::int64_t width, Row to) {
  const int bytes = size_of(dtype);
  if (from.step == bytes && to.step == bytes) {
    std::memcpy(to.data, from.data, width * bytes);
  } else {
    for (std::int64_t i = 0; i < width; ++i) std::memcpy(to.from(i).data, from.from(i).data, bytes);
  }
}

}  // namespace tokenyard::cpu
