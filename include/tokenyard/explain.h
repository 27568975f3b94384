// Which kernels a call would run, and why, without running it.
//
// Each function takes the arguments of the call that it is named after, and checks them as the call would. It
// reads only their shapes, strides, types and addresses, never their memory. So the tensors may describe a
// device that this machine does not have.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tokenyard/gemm.h"
#include "tokenyard/layer.h"

namespace tokenyard {

// All that the choice of a kernel depends on, apart from the call's arguments. The default is the CPU.
struct DeviceInfo {
  int capability = 0;        // The compute capability times ten, such as 90 for Hopper.
  int sms = 0;               // That the call may use.
  int shared_bytes = 0;      // The most shared memory for one block.
  bool whole_device = true;  // Whether `sms` is all of them.
  bool portable = false;     // Whether TOKENYARD_PORTABLE is set.

  bool is_gpu() const { return capability != 0; }
  bool is_hopper() const { return capability / 10 == 9; }
};

// A device of this machine, for a call that may use `sms` of its SMs.
DeviceInfo device_info(Device device, std::optional<int> sms = {});

// The same for a model of GPU, such as "H100". An unknown name throws a ValueError that lists the known ones.
DeviceInfo named_gpu_info(std::string_view name, std::optional<int> sms = {});

// One GEMM of a call.
struct KernelChoice {
  std::string gemm;    // Which one, such as "gate_up" or "down".
  std::string kernel;  // Such as "portable" or "hopper_16bit". See docs/reference/kernels.md.
  std::string reason;

  // A tile has up to m × n results, and a stage holds k of the summed dimension. All are 0 on the CPU.
  int tile_m = 0, tile_n = 0, tile_k = 0;
  int stages = 0;
  int cluster = 0;                 // Blocks that share their loads.
  std::int64_t expected_rows = 0;  // In a group. The tile was chosen for that many.

  std::vector<std::string> passes;  // Over memory, before or after the kernel.
};

struct ExplainOptions {
  DeviceInfo device;
  bool log = false;  // Also logs a fall back to the portable kernel, as the call would.
};

std::vector<KernelChoice> explain_grouped_gemm(const Values& rows, const Values& w, const Groups& groups,
                                               const GemmOptions& options, const ExplainOptions& on);

std::vector<KernelChoice> explain_grouped_gemm_wgrad(const Tensor& grad, const Values& rows,
                                                     const Groups& groups, const WgradOptions& options,
                                                     const ExplainOptions& on);

// A custom_activation is not called.
std::vector<KernelChoice> explain_experts(const Values& rows, const Experts& weights, const Groups& groups,
                                          const ExpertsOptions& options, const ExplainOptions& on);

// What of MoeOptions bears on the kernels. It needs no Exchange, so a layer can be asked about before set-up.
struct MoeTraits {
  std::optional<std::int64_t> exchange_slots;  // With an exchange: max_tokens × top_k.
  std::optional<std::int64_t> capacity;
  Format format = Format::kPlain;
  bool saves_for_backward = false;
  const Experts* shared = nullptr;
  bool invariant = false;
  bool recompute = false;  // It saves no preactivation.
};

std::vector<KernelChoice> explain_moe(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                                      const Experts& weights, const MoeTraits& traits,
                                      const ExplainOptions& on);

// Whether the first GEMM of `experts` can store ExpertsOptions::preactivation as it runs, given plain rows
// and weights. If not, asking for it costs one more GEMM, which is better left to experts_backward.
bool preactivation_is_free(const Tensor& gate_up, const std::optional<Tensor>& up,
                           const Activation& activation, const DeviceInfo& device);

// On Hopper, a call that falls back to the portable kernel is logged, once in a process for each reason. This
// sets where, and nullptr restores the default, stderr. `log` runs on the calling thread, under no lock of
// the library's.
void set_kernel_log(void (*log)(const std::string& message));

}  // namespace tokenyard
