#include "transport/nvshmem/world.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "core/cuda/runtime.h"
#include "transport/ipc_socket.h"
#include "transport/library_setup.h"

namespace tokenyard::nvshmem {
namespace {

struct Block {
  std::byte* data;
  std::int64_t bytes;
  bool taken;
};

struct World {
  // Never destroyed, since an Exchange may outlive any static.
  static World& get() {
    static auto* const world = new World();
    return *world;
  }

  std::mutex mutex;
  std::string name;  // The same on all its ranks. Empty before it starts.
  int rank = 0;
  int size = 0;
  std::vector<Block> blocks;  // In the same order on every rank.
};

const Plugin* load() {
  void* library = ::dlopen("libtokenyard_nvshmem.so", RTLD_NOW);
  void* entry = library != nullptr ? ::dlsym(library, "tokenyard_nvshmem_plugin") : nullptr;
  if (entry != nullptr) return reinterpret_cast<decltype(&tokenyard_nvshmem_plugin)>(entry)();
  throw std::runtime_error(
      text("link is 'nvshmem', but it did not load: ", ::dlerror(),
           ". Install tokenyard[nvshmem], built with CUDA 13. With CMake, build tokenyard "
           "with NVSHMEM_DIR set, and put lib/tokenyard on the program's library path."));
}

void require(int status, const char* what) {
  if (status != 0) throw std::runtime_error(text(what, " failed with status ", status, "."));
}

// From 3.5.19 on, the host library lays out IBGDA's queue pairs by queue, not by peer. Older device code
// would put to the wrong peer, and NVSHMEM's own check of versions lets it.
void require_same_queue_pairs() {
  constexpr std::array kReordered{3, 5, 19};
  const auto [built, loaded] = plugin().versions();
  if ((built < kReordered) == (loaded < kReordered)) return;
  bool uses_ibgda = false;
  gpu::check(plugin().uses_ibgda(uses_ibgda), "Reading NVSHMEM's state");
  if (!uses_ibgda) return;
  const auto name = [](const auto& version) { return text(version[0], ".", version[1], ".", version[2]); };
  throw ValueError(text("tokenyard was built with NVSHMEM ", name(built), ", but this process has ",
                        name(loaded), ", whose IBGDA does not work with it. Install NVSHMEM ", name(built),
                        ", build tokenyard with NVSHMEM_DIR set to ", name(loaded),
                        ", or unset NVSHMEM_IB_ENABLE_IBGDA."));
}

void start(World& world, Bootstrap& bootstrap, Device device) {
  const std::vector<std::string> names = bootstrap.all_gather([&] {
    plugin();
    if (world.name.empty()) return "new " + random_name();
    return world.rank == bootstrap.rank() && world.size == bootstrap.size() ? world.name : "other";
  });
  if (std::ranges::all_of(names, [&](const std::string& name) { return name == world.name; })) return;
  if (!std::ranges::all_of(names, [](const std::string& name) { return name.starts_with("new "); })) {
    throw ValueError(
        "link is 'nvshmem', but some of this group's processes use NVSHMEM with another group, and it serves "
        "only one. Use link='nccl' for this exchange.");
  }
  std::array<char, kIdBytes> id{};
  share_id(bootstrap, id, [&] {
    if (bootstrap.rank() == 0) require(plugin().make_id(id.data()), "nvshmemx_get_uniqueid");
  });
  start_together(bootstrap, "NVSHMEM", [device, id, rank = bootstrap.rank(), size = bootstrap.size()] {
    const gpu::OnDevice on(device);
    require(plugin().start(id.data(), rank, size), "nvshmemx_init_attr");
    return true;
  });
  world.name = names[0].substr(4);
  world.rank = bootstrap.rank();
  world.size = bootstrap.size();
}

}  // namespace

const Plugin& plugin() {
  static const Plugin* const loaded = load();
  return *loaded;
}

std::byte* take_block(Bootstrap& bootstrap, Device device, std::int64_t bytes) {
  World& world = World::get();
  std::unique_lock lock(world.mutex, std::defer_lock);
  // Ranks that are threads of one process would wait for each other here.
  bootstrap.all_gather([&] {
    if (lock.try_lock()) return std::string();
    throw ValueError(
        "link is 'nvshmem', which needs a process for each rank, making one exchange at a time.");
  });
  start(world, bootstrap, device);
  const std::vector<std::string> in_use = bootstrap.all_gather([&] {
    require_same_queue_pairs();
    std::string marks;
    for (const Block& block : world.blocks) marks += block.taken ? 'x' : '-';
    return marks;
  });
  for (std::size_t index = 0; index < world.blocks.size(); ++index) {
    Block& block = world.blocks[index];
    const auto is_free = [&](const std::string& marks) { return marks.at(index) == '-'; };
    if (block.bytes < bytes || !std::ranges::all_of(in_use, is_free)) continue;
    block.taken = true;
    return block.data;
  }
  std::byte* data = start_together(bootstrap, "NVSHMEM", [device, bytes] {
    const gpu::OnDevice on(device);
    if (void* memory = plugin().allocate(bytes)) return static_cast<std::byte*>(memory);
    throw std::runtime_error(text("it has no room for ", bytes, " bytes. Lower max_tokens."));
  });
  return world.blocks.emplace_back(Block{data, bytes, true}).data;
}

void give_back(std::byte* block) {
  World& world = World::get();
  const std::scoped_lock lock(world.mutex);
  std::ranges::find(world.blocks, block, &Block::data)->taken = false;
}

}  // namespace tokenyard::nvshmem
