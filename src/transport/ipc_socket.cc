#include "transport/ipc_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <iomanip>
#include <random>
#include <sstream>
#include <vector>

namespace tokenyard {
namespace {

constexpr int kNameLength = 32;
constexpr int kMostAtOnce = 1024;

// A leading zero byte puts the name in the abstract namespace, which leaves nothing behind.
sockaddr_un socket_address(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  ("tokenyard-" + name).copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

// A datagram with one descriptor attached. The kernel adds who sent it.
struct Datagram {
  struct Body {
    std::array<char, kNameLength> secret;
    int rank;
  };
  Body body{};
  iovec part{&body, sizeof(body)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int)) + CMSG_SPACE(sizeof(ucred))> control{};
  msghdr header{nullptr, 0, &part, 1, control.data(), control.size(), 0};
};

}  // namespace

std::string random_name() {
  std::random_device source;
  std::ostringstream name;
  for (int i = 0; i < kNameLength / 8; ++i) name << std::hex << std::setw(8) << std::setfill('0') << source();
  return name.str();
}

IpcSocket::IpcSocket()
    : socket_(check_errno(::socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket")) {
  const int on = 1;
  check_errno(::setsockopt(socket_.number(), SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)), "setsockopt");
  const sockaddr_un address = socket_address(name_);
  check_errno(::bind(socket_.number(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), "bind");
}

bool IpcSocket::try_send(const std::string& address, int rank, int descriptor) const {
  sockaddr_un to = socket_address(address.substr(0, kNameLength));
  Datagram datagram;
  address.copy(datagram.body.secret.data(), kNameLength, kNameLength);
  datagram.body.rank = rank;
  datagram.header.msg_name = &to;
  datagram.header.msg_namelen = sizeof(to);
  datagram.header.msg_controllen = CMSG_SPACE(sizeof(int));
  cmsghdr* attachment = CMSG_FIRSTHDR(&datagram.header);
  attachment->cmsg_len = CMSG_LEN(sizeof(int));
  attachment->cmsg_level = SOL_SOCKET;
  attachment->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(attachment), &descriptor, sizeof(int));
  const auto sent = ::sendmsg(socket_.number(), &datagram.header, MSG_NOSIGNAL);
  // The peer's queue is full, or the peer is gone and the deadline will name it.
  if (sent < 0 && (errno == EAGAIN || errno == ETOOMANYREFS || errno == ECONNREFUSED)) return false;
  check_errno(sent, "Sending a window's handle");
  return true;
}

bool IpcSocket::try_receive(std::map<int, Descriptor>& received) const {
  Datagram datagram;
  const auto size = ::recvmsg(socket_.number(), &datagram.header, MSG_CMSG_CLOEXEC);
  if (size < 0 && errno == EAGAIN) return false;
  check_errno(size, "Receiving a window's handle");
  std::vector<Descriptor> descriptors;
  bool same_user = false;
  for (cmsghdr* part = CMSG_FIRSTHDR(&datagram.header); part != nullptr;
       part = CMSG_NXTHDR(&datagram.header, part)) {
    if (part->cmsg_type == SCM_CREDENTIALS) {
      ucred sender{};
      std::memcpy(&sender, CMSG_DATA(part), sizeof(sender));
      same_user = sender.uid == ::getuid();
    }
    // Each is closed, whoever sent it and however many there are.
    for (std::size_t at = 0; part->cmsg_type == SCM_RIGHTS && CMSG_LEN(at) < part->cmsg_len;
         at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(part) + at, sizeof(int));
      descriptors.emplace_back(number);
    }
  }
  if (!same_user || std::string_view(datagram.body.secret.data(), kNameLength) != secret_) return true;
  if (descriptors.empty())
    throw std::runtime_error("Too many open files to map every window. Raise `ulimit -n`.");
  received.emplace(datagram.body.rank, std::move(descriptors[0]));
  return true;
}

std::map<int, Descriptor> IpcSocket::swap_descriptors(const Bootstrap& bootstrap,
                                                      const std::map<int, std::string>& addresses, int own) {
  std::map<int, std::string> unsent = addresses;
  std::map<int, Descriptor> received;
  for (Waiter waiter(bootstrap.interrupt());; waiter.pause()) {
    const bool late = waiter.seconds() > bootstrap.patience();
    std::erase_if(unsent, [&](const auto& peer) { return try_send(peer.second, bootstrap.rank(), own); });
    // Not for ever, since anyone may keep sending.
    for (int left = kMostAtOnce; left > 0 && try_receive(received); --left) {
    }
    std::vector<int> missing;
    for (const auto& [peer, address] : addresses) {
      if (unsent.contains(peer) || !received.contains(peer)) missing.push_back(peer);
    }
    if (missing.empty()) return received;
    if (late) {
      throw peer_timeout(
          bootstrap.rank(), bootstrap.timeout(), missing,
          "set-up, which needs all ranks of a host to have one user and one network namespace");
    }
  }
}

}  // namespace tokenyard
