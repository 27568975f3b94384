#include "transport/cuda/nccl.h"

#include <dlfcn.h>

#include <stdexcept>

#include "core/checks.h"

namespace tokenyard::gpu {
namespace {

Nccl load() {
  void* library = ::dlopen("libnccl.so.2", RTLD_NOW);
  const auto require = [](void* found) {
    if (found != nullptr) return found;
    throw std::runtime_error(
        text("GPU ranks that share no memory need NCCL 2.13 or later, which did not load: ", ::dlerror(),
             ". Install it, or add its folder to LD_LIBRARY_PATH."));
  };
  require(library);
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(require(::dlsym(library, name)));
  };
  Nccl nccl{};
  find(nccl.make_id, "ncclGetUniqueId");
  find(nccl.init, "ncclCommInitRank");
  find(nccl.destroy, "ncclCommDestroy");
  find(nccl.abort, "ncclCommAbort");
  find(nccl.async_error, "ncclCommGetAsyncError");
  find(nccl.group_start, "ncclGroupStart");
  find(nccl.group_end, "ncclGroupEnd");
  find(nccl.send, "ncclSend");
  find(nccl.receive, "ncclRecv");
  find(nccl.describe, "ncclGetErrorString");
  find(nccl.last_error, "ncclGetLastError");
  return nccl;
}

}  // namespace

const Nccl& Nccl::get() {
  static const Nccl nccl = load();
  return nccl;
}

void Nccl::check(int result, const char* what) const {
  if (result == 0) return;
  throw std::runtime_error(text(what, " failed: ", describe(result), ". ", last_error(nullptr)));
}

}  // namespace tokenyard::gpu
