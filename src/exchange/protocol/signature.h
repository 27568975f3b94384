// A call's signature packs what the ranks must agree on into 32 bits: its kind, its type, its format and its
// route. It travels in the flags, so that ranks that make different calls find out.
#pragma once

#include <cstdint>

#include "exchange/layout/control.h"
#include "exchange/layout/route_layout.h"
#include "tokenyard/quantize.h"

namespace tokenyard {

enum class CallKind : std::uint8_t {
  kDispatch,
  kAlongRoute,
  kToRanks,
  kCombine,
  kReturn,
  kShares,
  kSourceWeights
};

// A signature's fields, from its lowest bits. A route goes by the number of the dispatch that made it.
struct SignatureFields {
  static constexpr int kFormatShift = 3, kTypeShift = 6, kRouteShift = 8;
  static_assert(static_cast<int>(Format::kFp8Row) < 1 << (kTypeShift - kFormatShift),
                "The last format that travels must fit.");

  CallKind kind;
  Format format;
  DType dtype;  // One of the first three. Quantised rows have none, and give the first.
  std::uint32_t route = 0;

  Signature pack() const {
    return static_cast<Signature>(kind) | static_cast<Signature>(format) << kFormatShift |
           static_cast<Signature>(dtype) << kTypeShift | route << kRouteShift;
  }

  static SignatureFields unpack(Signature packed) {
    return {static_cast<CallKind>(packed & 7U), static_cast<Format>(packed >> kFormatShift & 7U),
            static_cast<DType>(packed >> kTypeShift & 3U), packed >> kRouteShift};
  }
};

// As much of a signature as the host knows. Only the device knows which dispatch made a route.
struct CallInfo {
  Box box = kOutbox;
  Signature without_route = 0;
  const RouteHeader* route = nullptr;  // Null if it is new.

  TY_HD Signature signature() const {
    return without_route | (route != nullptr ? route->dispatch << SignatureFields::kRouteShift : 0);
  }
  TY_HD bool is_void(const EpochInfo& epoch_info) const {
    return route != nullptr && route->epoch != epoch_info.epoch;
  }
};

}  // namespace tokenyard
