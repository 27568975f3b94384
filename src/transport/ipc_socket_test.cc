#include "transport/ipc_socket.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>

namespace tokenyard {
namespace {

constexpr uid_t kNobody = 65534;

Descriptor file_of(off_t bytes) {
  Descriptor file(check_errno(::memfd_create("test", MFD_CLOEXEC), "memfd_create"));
  check_errno(::ftruncate(file.number(), bytes), "ftruncate");
  return file;
}

Bootstrap as_rank(int rank, double timeout) { return {local_group(2)[rank], {}, timeout, {}}; }

// A child process of this user sends a file as rank 1, to the whole address. Nobody answers it.
void send_as(uid_t user, const IpcSocket& to, off_t bytes) {
  const pid_t child = ::fork();
  if (child == 0) {
    if (::setuid(user) != 0) ::_exit(1);
    try {
      IpcSocket().swap_descriptors(as_rank(1, 0.01), {{0, to.address()}}, file_of(bytes).number());
    } catch (const PeerTimeout&) {
      ::_exit(0);
    }
    ::_exit(2);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(IpcSocket, HearsOnlyItsOwnUser) {
  if (::getuid() != 0) GTEST_SKIP() << "only root can become another user";
  IpcSocket own;
  const IpcSocket peer;
  send_as(kNobody, own, 1);
  send_as(::getuid(), own, 2);
  const auto received = own.swap_descriptors(as_rank(0, 10), {{1, peer.address()}}, file_of(0).number());
  EXPECT_EQ(::lseek(received.at(1).number(), 0, SEEK_END), 2);
}

}  // namespace
}  // namespace tokenyard
