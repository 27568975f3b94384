// Passes file descriptors between the processes of one host, over a Unix socket that has no file. It ignores
// processes of other users.
#pragma once

#include <map>
#include <string>

#include "transport/bootstrap.h"
#include "transport/descriptor.h"

namespace tokenyard {

// 32 random hex digits.
std::string random_name();

class IpcSocket {
 public:
  IpcSocket();

  // For peers only. It holds a secret, because any process on the host can see the socket's name.
  std::string address() const { return name_ + secret_; }

  // Sends `own` to each address, by rank, and returns what those ranks sent.
  std::map<int, Descriptor> swap_descriptors(const Bootstrap& bootstrap,
                                             const std::map<int, std::string>& addresses, int own);

 private:
  bool try_send(const std::string& address, int rank, int descriptor) const;
  bool try_receive(std::map<int, Descriptor>& received) const;

  std::string name_ = random_name();
  std::string secret_ = random_name();
  Descriptor socket_;
};

}  // namespace tokenyard
