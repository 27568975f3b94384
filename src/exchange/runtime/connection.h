// A Connection is what one set-up gives a rank: its window, its mappings of its peers' windows, and the relay
// if there are several hosts. An exchange gets a new one whenever the ranks set up again.
#pragma once

#include <cstdint>
#include <memory>

#include "exchange/internode/relay.h"
#include "exchange/protocol/backend.h"
#include "transport/connect.h"

namespace tokenyard {

struct Connection {
  Window& window() const { return *windows.by_rank[at.rank]; }

  // The memory that has the private state of layout/window_layout.h.
  Window& private_state() const { return private_memory ? *private_memory : window(); }

  // Points `at` to the private mappings of this rank's memory.
  void bind_window() {
    at.window = window().private_data();
    at.private_offset = private_state().private_data() - at.window;
    at.host_windows = windows.memory == WindowMemory::kHost;
    at.state = &at.own().control().state;
  }

  Endpoint at;
  std::int64_t bytes = 0;  // Of this rank's window and staging area.
  Windows windows;
  std::shared_ptr<Window> private_memory;  // On the device. With several hosts there is none.
  std::shared_ptr<Window> sink;  // Takes the flags and metadata for excluded ranks, if there are any.

  // The destructors of these two wait for their work, so they must run before the windows are unmapped.
  std::shared_ptr<Timeline> timeline;
  std::unique_ptr<internode::Relay> relay;  // If there are several hosts.
};

}  // namespace tokenyard
