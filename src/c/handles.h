// The handles of a group and of an exchange.
#pragma once

#include "c/boundary.h"
#include "tokenyard/exchange.h"

struct ty_rank_group : tokenyard::RankGroup {};

struct ty_exchange final : tokenyard::Exchange {
  using Exchange::Exchange;
};
