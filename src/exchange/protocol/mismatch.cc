#include "exchange/protocol/mismatch.h"

#include "core/checks.h"
#include "exchange/protocol/signature.h"

namespace tokenyard {
namespace {

std::string describe_call(Signature signature) {
  const auto [kind, format, dtype, route] = SignatureFields::unpack(signature);
  const std::string rows = format == Format::kPlain ? to_string(dtype) : to_string(format);
  const std::string along = text(" along the route of dispatch ", route);
  if (kind == CallKind::kToRanks) return "a transfer of weights";
  if (kind == CallKind::kReturn) return text("a dispatch's backward call in ", rows, along);
  if (kind >= CallKind::kCombine) {
    const char* with = kind == CallKind::kShares ? " with summed values" : " with topk_weights";
    return text("a combine of ", to_string(dtype), format == Format::kPlain ? "" : " as " + rows,
                kind == CallKind::kCombine ? "" : with, along);
  }
  return text("a dispatch of ", rows, kind == CallKind::kAlongRoute ? along : "");
}

}  // namespace

Mismatch left_for_rendezvous(int rank) {
  const auto own = static_cast<std::int16_t>(rank);
  return {Mismatch::About::kOrder, {own, own}};
}

std::string describe(const Mismatch& mismatch) {
  if (!mismatch) return {};
  const auto [one, other] = mismatch.ranks;
  if (mismatch.about == Mismatch::About::kVoidRoute) {
    return text("rank ", one,
                " used a graph or a route from before exclude(), rebalance() or close(). Capture the graph "
                "again, with a new route.");
  }
  if (mismatch.about == Mismatch::About::kCapture) {
    return text("Of ranks ", one, " and ", other,
                ", one replayed a call that the other made eagerly. Over NCCL the two differ in size, so "
                "capture the call on every rank, or use link='nvshmem'.");
  }
  if (mismatch.about == Mismatch::About::kMaxTokens) {
    return text("rank ", one, " captured a call with max_tokens=", mismatch.signatures[0], " where rank ",
                other, " had max_tokens=", mismatch.signatures[1],
                ". Over NCCL that is the size of its transfers, so give the same on every rank.");
  }
  if (mismatch.about == Mismatch::About::kOrder && one == other) {
    return text(
        "rank ", one,
        " was in a set-up, exclude(), recover() or rebalance() where another rank made a dispatch or a "
        "combine. Call recover() on every rank, and make the same calls in the same order.");
  }
  const bool order = mismatch.about == Mismatch::About::kOrder;
  return text("rank ", one, " made ", order ? "a dispatch" : describe_call(mismatch.signatures[0]),
              " where rank ", other, " made ", order ? "a combine" : describe_call(mismatch.signatures[1]),
              ". Every rank must make the same calls in the same order.");
}

}  // namespace tokenyard
