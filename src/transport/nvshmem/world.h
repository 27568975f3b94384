// This process's use of NVSHMEM, which serves one group of ranks for as long as the process lives.
//
// Freeing symmetric memory is collective, and closing an exchange is not. So a block is never freed, and a
// later exchange takes it once every rank has given it back.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tokenyard/tensor.h"
#include "transport/bootstrap.h"
#include "transport/nvshmem/plugin.h"

namespace tokenyard::nvshmem {

// Throws if it cannot be loaded.
const Plugin& plugin();

// Collective, with the same size on every rank. The first call starts NVSHMEM.
std::byte* take_block(Bootstrap& bootstrap, Device device, std::int64_t bytes);
void give_back(std::byte* block);

}  // namespace tokenyard::nvshmem
