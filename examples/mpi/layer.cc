// A layer on ranks that MPI started, checked against a plain loop. MPI only introduces the ranks: their
// tokens travel over tokenyard's own links. CPU ranks must be on one host.
//
//   cmake -S examples/mpi -B build/mpi -DCMAKE_PREFIX_PATH=/where/tokenyard/is && cmake --build build/mpi
//   mpiexec -n 3 build/mpi/layer [cpu|gpu]
#include <tokenyard/layer.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <iostream>
#include <random>
#include <stdexcept>

#include "mpi_store.h"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace ty = tokenyard;

namespace {

constexpr std::int64_t kExperts = 8, kTopK = 2, kTokens = 16, kHidden = 128, kInner = 64;

using BFloat16 = std::uint16_t;  // The upper half of a float.

float widen(BFloat16 value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }

std::vector<BFloat16> random_values(std::int64_t count, float scale, int seed) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<float> any(-scale, scale);
  std::vector<BFloat16> values(count);
  for (BFloat16& value : values) value = std::bit_cast<std::uint32_t>(any(random)) >> 16;
  return values;
}

// Every rank has all the weights here, for the check. Only its own go to its device.
struct Inputs {
  explicit Inputs(int rank) : x(random_values(kTokens * kHidden, 1, 3 + rank)) {
    std::mt19937 random(rank);
    for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random() % kExperts);
    for (float& weight : weights) weight = static_cast<float>(1 + random() % 9) / 10;
  }

  std::vector<BFloat16> gate_up = random_values(kExperts * 2 * kInner * kHidden, 0.2F, 1);
  std::vector<BFloat16> down = random_values(kExperts * kHidden * kInner, 0.2F, 2);
  std::vector<BFloat16> x;
  std::array<std::int32_t, kTokens * kTopK> ids{};
  std::array<float, kTokens * kTopK> weights{};
};

// The distance of a token's result from the right one, as a share of that one's length.
float error_of(const Inputs& in, const std::vector<BFloat16>& out, std::int64_t token) {
  const auto times_x = [&](std::int64_t row) {
    float sum = 0;
    for (int h = 0; h < kHidden; ++h)
      sum += widen(in.gate_up[row * kHidden + h]) * widen(in.x[token * kHidden + h]);
    return sum;
  };
  std::array<float, kHidden> right{};
  for (std::int64_t slot = token * kTopK; slot < (token + 1) * kTopK; ++slot) {
    const std::int64_t expert = in.ids[slot];
    for (int i = 0; i < kInner; ++i) {
      const float gate = times_x(2 * expert * kInner + i), up = times_x((2 * expert + 1) * kInner + i);
      const float intermediate = in.weights[slot] * gate / (1 + std::exp(-gate)) * up;
      for (int h = 0; h < kHidden; ++h)
        right[h] += widen(in.down[(expert * kHidden + h) * kInner + i]) * intermediate;
    }
  }
  float distance = 0, length = 0;
  for (int h = 0; h < kHidden; ++h) {
    distance = std::hypot(distance, widen(out[token * kHidden + h]) - right[h]);
    length = std::hypot(length, right[h]);
  }
  return distance / length;
}

#ifdef WITH_CUDA
void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

ty::Device choose_gpu(int rank) {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count));
  check_cuda(cudaSetDevice(rank % count));
  return ty::Device::cuda(rank % count);
}
#else
ty::Device choose_gpu(int /*rank*/) { throw std::runtime_error("This tokenyard was built without CUDA."); }
#endif

// Fills or reads the whole of `tensor`.
void copy(void* to, const void* from, const ty::Tensor& tensor) {
  const std::size_t bytes = tensor.elements() * ty::size_of(tensor.dtype);
#ifdef WITH_CUDA
  if (tensor.device.is_cuda()) return check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
  std::memcpy(to, from, bytes);
}

std::vector<BFloat16> run_layer(const ty::RankGroup& group, ty::Device device, const Inputs& in) {
  ty::Exchange exchange(
      group,
      {.num_experts = kExperts, .top_k = kTopK, .hidden = kHidden, .max_tokens = kTokens, .device = device});

  const auto upload = [&](const void* values, std::initializer_list<std::int64_t> shape,
                          ty::DType dtype = ty::DType::kBFloat16) {
    ty::Tensor tensor = ty::Context{}.allocate(shape, dtype, device);
    if (tensor.elements() > 0) copy(tensor.data, values, tensor);
    return tensor;
  };
  const auto [first, end] = ty::default_experts(kExperts, group.rank, group.size);
  const ty::Experts experts{
      .gate_up = upload(in.gate_up.data() + first * kHidden * 2 * kInner, {end - first, 2 * kInner, kHidden}),
      .down = upload(in.down.data() + first * kHidden * kInner, {end - first, kHidden, kInner})};
  const ty::Tensor x = upload(in.x.data(), {kTokens, kHidden});
  const ty::Tensor ids = upload(in.ids.data(), {kTokens, kTopK}, ty::DType::kInt32);
  const ty::Tensor weights = upload(in.weights.data(), {kTokens, kTopK}, ty::DType::kFloat32);

  const ty::Tensor out = ty::moe(x, ids, weights, experts, {.exchange = &exchange});
  exchange.check();

  std::vector<BFloat16> result(out.elements());
  copy(result.data(), out.data, out);
  return result;
}

bool is_right(const ty::RankGroup& group, const std::string& where) {
  if (where != "cpu" && where != "gpu") throw std::runtime_error("Usage: layer [cpu|gpu]");
  const Inputs in(group.rank);
  const auto out = run_layer(group, where == "gpu" ? choose_gpu(group.rank) : ty::Device::cpu(), in);
  int good = 0;
  for (int token = 0; token < kTokens; ++token) good += error_of(in, out, token) < 0.02F ? 1 : 0;
  std::cout << "Rank " << group.rank << " on the " << where << ": " << good << " of " << kTokens
            << " tokens are right.\n";
  return good == kTokens;
}

}  // namespace

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
  bool right = false;
  {
    // It outlives the handler, since destroying the store waits for the other ranks.
    ty::RankGroup group;
    try {
      if (threads != MPI_THREAD_MULTIPLE) throw std::runtime_error("This MPI lacks MPI_THREAD_MULTIPLE.");
      MPI_Comm_rank(MPI_COMM_WORLD, &group.rank);
      MPI_Comm_size(MPI_COMM_WORLD, &group.size);
      group.store = std::make_shared<MpiStore>(MPI_COMM_WORLD);
      right = is_right(group, argc > 1 ? argv[1] : "cpu");
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
  }
  MPI_Finalize();
  return right ? 0 : 1;
}
