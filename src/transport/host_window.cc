#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>

#include "core/checks.h"
#include "transport/window.h"

namespace tokenyard {
namespace {

// A memfd is ordinary memory, committed as it is touched. The size of /dev/shm does not limit it.
class HostWindow final : public Window {
 public:
  HostWindow(std::int64_t bytes, const Descriptor* shared) : bytes_(bytes) {
    const std::string what = text("Making a window of ", bytes, " bytes (lower max_tokens to shrink it)");
    if (shared == nullptr) {
      file_ = Descriptor(check_errno(::memfd_create("tokenyard", MFD_CLOEXEC), what));
      check_errno(::ftruncate(file_.number(), bytes), what);
      shared = &file_;
    }
    data_ = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, shared->number(), 0);
    check_errno(data_ == MAP_FAILED ? -1 : 0, what);
  }

  ~HostWindow() override { ::munmap(data_, bytes_); }

  std::byte* data() const override { return static_cast<std::byte*>(data_); }
  Descriptor share() const override {
    return Descriptor(check_errno(::fcntl(file_.number(), F_DUPFD_CLOEXEC, 0), "Sharing a window"));
  }
  void open_to(Device /*device*/) override {}
  void initialise(std::int64_t offset, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, data() + offset);
  }

 private:
  std::int64_t bytes_;
  Descriptor file_;
  void* data_ = nullptr;
};

}  // namespace

std::shared_ptr<Window> make_host_window(std::int64_t bytes, const Descriptor* shared) {
  return std::make_shared<HostWindow>(bytes, shared);
}

}  // namespace tokenyard
