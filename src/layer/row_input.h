// The rows that a backward pass reads. They may still be travelling, and on one rank they need never be made:
// kernels that gather read the tokens instead.
#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "gemm/common/problem.h"

namespace tokenyard {

class RowInput {
 public:
  // Row r is row indices[r] of `values`.
  struct Tokens {
    Values values;
    Tensor indices;
  };

  explicit RowInput(Values rows) : rows_(std::move(rows)) {}
  explicit RowInput(std::function<Values()> fetch, std::optional<Tokens> tokens = {})
      : fetch_(std::move(fetch)), tokens_(std::move(tokens)) {}

  // The first call fetches them.
  const Values& rows() {
    if (!rows_) rows_ = fetch_();
    tokens_.reset();
    return *rows_;
  }

  // Until the rows have been fetched.
  const std::optional<Tokens>& tokens() const { return tokens_; }

  // Those, if they are plain.
  std::optional<GatheredRows> gathered() const {
    if (!tokens_ || tokens_->values.format != Format::kPlain) return std::nullopt;
    return GatheredRows{tokens_->values.data, tokens_->indices};
  }

 private:
  std::function<Values()> fetch_;
  std::optional<Tokens> tokens_;
  std::optional<Values> rows_;
};

}  // namespace tokenyard
