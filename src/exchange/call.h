// A call as the back ends see it: plain data, passed to kernels by value.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/matrix.h"
#include "core/portable.h"
#include "routing/route_layout.h"
#include "routing/window_layout.h"

namespace tokenyard {

// What kernels tell the host. It lives in host memory, so reading it waits for nothing.
struct Report {
  std::int64_t bad_id = 0;  // 0, or an id past the last expert.

  std::int32_t rows_needed = 0;        // By the latest dispatch.
  std::int32_t overflow_needed = 0;    // 0, or the most that an overflowing dispatch needed...
  std::int32_t overflow_capacity = 0;  // ...and what that one had.

  std::uint32_t stopped = 0;  // Once set, the fields below say where and why.
  Buffer buffer = kOutbox;
  CallNumber call = 0;
  RankSet blamed;
};

// One rank's end of an exchange.
struct Endpoint {
  WindowLayout layout;
  int rank = 0;
  std::byte* window = nullptr;
  Report* report = nullptr;  // Null where nobody would read it.
  double timeout = 0;

  TY_HD const Shape& shape() const { return layout.shape; }
  TY_HD int groups() const { return layout.placement.count(rank); }
  TY_HD WindowView own() const { return {window, layout}; }
  TY_HD WindowView peer(int other) const { return {other == rank ? window : own().peers()[other], layout}; }

  // A rank on its own waits for nobody, and never reads its control section.
  TY_HD bool alone() const { return shape().ranks == 1; }
  TY_HD bool stopped() const { return !alone() && own().control().stopped != 0; }
};

struct DispatchCall {
  Endpoint at;
  RouteView route;
  bool plan = false;           // Whether the route is new. If not, there are no ids.
  bool count_on_host = false;  // Whether the host waits for Report::rows_needed.
  int tokens = 0;
  int align = 1;
  int capacity = 0;
  Matrix x, ids, weights;
  Matrix rows, row_weights;  // The results. Only `receive` needs them.

  // A rank reads its own tokens from x, and the others' from their outboxes.
  TY_HD Row source_row(const Visit& visit) const {
    if (visit.source == at.rank) return x.row(visit.token);
    return {at.peer(visit.source).outbox(visit.token), size_of(x.dtype)};
  }
};

// One row of a weighted sum.
struct Term {
  Row row;
  float weight = 1.0F;
};

struct CombineCall {
  Endpoint at;
  RouteView route;
  int tokens = 0;
  Matrix y, weights, out;

  // The visits whose sums travel. A rank adds its own share straight from y, unless every slot must travel.
  TY_HD int visits_to_send() const {
    return at.shape().invariant ? route.header().visits : route.header().remote_visits;
  }

  TY_HD Term result_term(int row) const { return {y.row(row), weights ? weights.real(row) : 1.0F}; }
  TY_HD Row inbox_row(int source, int token, int place) const {
    return {at.peer(source).inbox(token, place), size_of(y.dtype)};
  }
};

}  // namespace tokenyard
