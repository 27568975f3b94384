// Ten thousand random bad calls: a good call with one argument spoiled. Each must be refused by name, touch
// no memory that is not its own, and leave the exchange working.
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <limits>

#include "exchange/api/testing.h"
#include "tokenyard/backward.h"
#include "tokenyard/balance.h"
#include "tokenyard/errors.h"
#include "tokenyard/limits.h"

namespace tokenyard::testing {
namespace {

constexpr std::int64_t kTokens = 6, kLocal = 3, kHidden = 32, kInner = 16;
constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();

ExchangeConfig good_config() {
  return {.num_experts = 2 * kLocal, .top_k = 2, .hidden = kHidden, .max_tokens = 8, .timeout = 30};
}

// Hands out a call's arguments, and spoils the one whose turn it is.
class Spoiler {
 public:
  Spoiler(std::mt19937& random, int target) : random_(&random), target_(target) {}

  int arguments() const { return seen_; }
  const std::string& spoiled() const { return spoiled_; }

  // No other argument fixes the size of dimension `free`.
  Tensor tensor(const char* name, Tensor good, int free = -1) {
    if (!is_target(name)) return good;
    const int dim = below(good.ndim);
    switch (below(dim == free ? 5 : 7)) {
      case 0: good.data = nullptr; break;
      case 1: good.device = Device::cuda(99); break;
      case 2: good.ndim = pick<int>({-1, 0, good.ndim - 1, good.ndim + 1, 4, 1000}); break;
      case 3: good.dtype = pick<DType>({DType::kUInt8, unknown<DType>()}); break;
      case 4: good.shape[dim] = -1 - far(); break;
      case 5: good.shape[dim] -= 1 + below(static_cast<int>(good.shape[dim])); break;
      default: good.shape[dim] += 1 + far(); break;
    }
    return good;
  }

  std::int64_t number(const char* name, std::int64_t good, std::int64_t least, std::int64_t most) {
    if (!is_target(name)) return good;
    return pick<std::int64_t>({least - 1 - far(), most + 1 + far(), kLargest, -kLargest - 1});
  }

  template <class T>
  T one_of(const char* name, const T& good, std::initializer_list<T> bad) {
    return is_target(name) ? pick(bad) : good;
  }

  Format format() { return one_of("format", Format::kPlain, {Format::kFp8Block, unknown<Format>()}); }
  Context context() { return {.sms = one_of("sms", 1, {0, -1, std::numeric_limits<int>::min()})}; }
  Groups groups(const Groups& good) { return {tensor("groups", good.starts), tensor("groups", good.counts)}; }

  Route route(Route good) {
    good.plan = tensor("route", good.plan);
    good.tokens = number("route", good.tokens, good.tokens, good.tokens);
    good.capacity = number("route", good.capacity, 0, kMaxRows);
    return is_target("route") ? Route{} : std::move(good);
  }

  template <class Enum>
  Enum unknown() {
    return static_cast<Enum>(7 + below(249));
  }

 private:
  bool is_target(const char* name) {
    if (seen_++ != target_) return false;
    spoiled_ = name;
    return true;
  }
  int below(int bound) { return static_cast<int>((*random_)() % bound); }
  std::int64_t far() { return (std::int64_t{1} << below(63)) - 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return std::data(choices)[below(static_cast<int>(choices.size()))];
  }

  std::mt19937* random_;
  int target_;
  int seen_ = 0;
  std::string spoiled_;
};

Tensor zeros(std::initializer_list<std::int64_t> shape) {
  Tensor tensor = Context{}.allocate(shape, DType::kFloat32, {});
  std::fill_n(tensor.as<float>(), tensor.elements(), 0.0F);
  return tensor;
}

using Call = std::function<void(Spoiler&)>;

std::vector<Call> calls_on(Exchange& exchange, Batch& batch, const Dispatched& got) {
  const std::int64_t capacity = got.route.capacity;
  const auto weights = [](Spoiler& s) {
    Experts experts{s.tensor("gate_up", zeros({kLocal, 2 * kInner, kHidden})),
                    s.tensor("down", zeros({kLocal, kHidden, kInner}))};
    experts.gate_up_bias = s.tensor("gate_up_bias", zeros({kLocal, 2 * kInner}));
    experts.down_bias = s.tensor("down_bias", zeros({kLocal, kHidden}));
    experts.activation.kind =
        s.one_of("activation", experts.activation.kind, {s.unknown<Activation::Kind>()});
    experts.activation.limit = s.one_of("activation", 1.0F, {0.0F, -1.0F, std::nanf("")});
    experts.down_scaling.format =
        s.one_of("down", Format::kPlain, {Format::kFp8Block, Format::kMxfp4, s.unknown<Format>()});
    return experts;
  };
  const auto x = [&](Spoiler& s) { return s.tensor("x", batch.x()); };
  const auto ids = [&](Spoiler& s) { return s.tensor("topk_ids", batch.topk_ids()); };
  const auto scores = [&](Spoiler& s) { return s.tensor("topk_weights", batch.topk_weights()); };
  const auto rows = [=](Spoiler& s, const char* name) { return s.tensor(name, zeros({capacity, kHidden})); };
  const auto bound = [](Spoiler& s) { return s.number("max_tokens", 8, kTokens, 8); };
  const auto room = [=](Spoiler& s) { return s.number("capacity", capacity, 0, kMaxRows); };
  const auto out = [](Spoiler& s) { return s.tensor("out", zeros({kTokens, kHidden})); };
  const auto sending = [=](Spoiler& s) {
    return DispatchOptions{s.number("align", 1, 1, kMaxRows), bound(s), room(s), s.format()};
  };
  const auto summing = [=](Spoiler& s) {
    return CombineOptions{s.tensor("weights", zeros({capacity})), out(s), s.format()};
  };
  const auto placement = [](Spoiler& s) {
    const int last = s.one_of("placement", 2, {0, -1, 3, std::numeric_limits<int>::max()});
    return s.one_of<ExpertsByRank>("placement", {{1, 0, last}}, {{}, {{}}, {{0, 1}}, {{0, 1}, {2}}});
  };
  const Route& route = got.route;
  return {
      [=, &exchange](Spoiler& s) { exchange.dispatch(x(s), ids(s), scores(s), sending(s), s.context()); },
      [=, &exchange](Spoiler& s) {
        exchange.start_dispatch(x(s), ids(s), scores(s), sending(s), s.context()).finish();
      },
      [=, &exchange](Spoiler& s) { exchange.dispatch(x(s), s.route(route), scores(s), {}, s.context()); },
      [=, &exchange](Spoiler& s) { exchange.combine(rows(s, "y"), s.route(route), summing(s), s.context()); },
      [=, &exchange](Spoiler& s) {
        exchange.start_combine(rows(s, "y"), s.route(route), summing(s), s.context()).finish();
      },
      [=, &exchange](Spoiler& s) {
        exchange.dispatch_backward(rows(s, "grad_rows"), s.tensor("grad_weights", zeros({capacity})),
                                   s.route(route), s.context());
      },
      [=, &exchange](Spoiler& s) {
        moe(x(s), ids(s), scores(s), weights(s), {&exchange, bound(s), room(s), out(s), s.format()},
            s.context());
      },
      [=](Spoiler& s) {
        experts(rows(s, "rows"), weights(s), s.groups(route.groups),
                {s.tensor("weights", zeros({capacity})), rows(s, "out"), s.format()}, s.context());
      },
      [=](Spoiler& s) {
        experts_backward(rows(s, "grad"), rows(s, "rows"), weights(s), s.groups(route.groups),
                         {.format = s.format()}, {}, s.context());
      },
      [=](Spoiler& s) {
        grouped_gemm(rows(s, "rows"), s.tensor("w", zeros({kLocal, kHidden, kHidden})),
                     s.groups(route.groups),
                     {s.tensor("bias", zeros({kLocal, kHidden})), rows(s, "out"), s.format()}, s.context());
      },
      [=](Spoiler& s) {
        grouped_gemm_wgrad(rows(s, "grad"), rows(s, "rows"), s.groups(route.groups),
                           {s.tensor("out", zeros({kLocal, kHidden, kHidden})), false, s.format()},
                           s.context());
      },
      [&batch](Spoiler& s) {
        quantize(s.tensor("x", batch.x(), 1),
                 s.one_of("format", Format::kNvfp4, {Format::kPlain, Format::kLogfmt, s.unknown<Format>()}),
                 {.outer_scale = s.tensor("outer_scale", zeros({kTokens}))}, s.context());
      },
      [](Spoiler& s) {
        const Exchange made(
            {s.one_of("rank", 0, {-1, 1}), s.one_of("group", 1, {0, 2, 5000}), nullptr},
            {.num_experts = s.number("num_experts", 4, 1, kMaxExperts),
             .top_k = s.number("top_k", 2, 1, kMaxTopK),
             .hidden = s.number("hidden", 8, 1, kMaxWidth),
             .max_tokens = s.number("max_tokens", 8, 0, kMaxRows / 2),
             .device = s.one_of("device", Device::cpu(), {Device::cuda(99), Device::cuda(-1)}),
             .timeout = s.one_of("timeout", 1.0, {0.0, -1.0, std::nan("")}),
             .in_flight = s.number("in_flight", 1, 1, kMaxInFlight)});
      },
      [=, &exchange](Spoiler& s) {
        std::vector<std::int32_t> ranks(kTokens * 2, -1);
        exchange.send_to_ranks(x(s),
                               s.tensor("topk_ids", Tensor::dense(ranks.data(), {kTokens, 2}, DType::kInt32)),
                               room(s), s.context());
      },
      [=](Spoiler& s) {
        std::int32_t status = 0;
        Exchange alone({}, {.num_experts = 3, .top_k = 1, .hidden = 1, .placement = placement(s)});
        alone.set_status(s.tensor("status", Tensor::dense(&status, {1}, DType::kInt32)));
        alone.rebalance(placement(s));
        alone.exclude(s.one_of<std::vector<int>>("ranks", {}, {{0}, {1}, {-1}, {5000}}));
      },
      [](Spoiler& s) {
        const std::vector<double> loads{1, s.one_of("loads", 2.0, {-1.0, std::nan("")})};
        balance(loads, s.one_of("ranks", 2, {0, -1, 5000}), {s.number("spare", 1, 0, 1)});
      },
  };
}

// Where two arguments disagree, the error may name either.
bool names_the_cause(const std::string& message, const std::string& spoiled) {
  return message.find(spoiled) != std::string::npos || message.find("has shape") != std::string::npos ||
         message.find("cuda:99") != std::string::npos;
}

void expect_refusal(const Call& call, Spoiler spoiler) {
  try {
    call(spoiler);
    ADD_FAILURE() << "a bad " << spoiler.spoiled() << " was accepted";
  } catch (const std::invalid_argument& error) {
    EXPECT_PRED2(names_the_cause, error.what(), spoiler.spoiled());
  }
}

TEST(BadCalls, AreRefusedAndSendNothing) {
  on_threads(2, [&](const RankGroup& member) {
    Exchange exchange(member, good_config());
    std::mt19937 random(member.rank);
    for (int transpose = 0; transpose < 10; ++transpose) {
      Batch batch(good_config(), kTokens, random);
      const Dispatched got = exchange.dispatch(batch.x(), batch.topk_ids(), batch.topk_weights());
      const std::vector<Call> calls = calls_on(exchange, batch, got);

      // Unspoiled, each call works. That also counts its arguments.
      std::vector<int> arguments;
      for (const Call& call : calls) {
        Spoiler none(random, -1);
        call(none);
        arguments.push_back(none.arguments());
      }
      for (int bad = 0; bad < 1000 && transpose % 2 == member.rank; ++bad) {
        const std::size_t which = random() % calls.size();
        expect_refusal(calls[which], Spoiler(random, static_cast<int>(random() % arguments[which])));
      }
      EXPECT_EQ(values_of(exchange.combine(got.rows.data, got.route, {.weights = got.weights})),
                batch.expected([](int /*expert*/, float value) { return value; }));
    }
    exchange.check();
  });
}

}  // namespace
}  // namespace tokenyard::testing
