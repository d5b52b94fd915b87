#include "transport/rdma/tokens.hpp"

#include <gtest/gtest.h>

namespace dspark::transport {
namespace {

TEST(Tokens, EachAdmitsOnceAndNotForEver) {
  Tokens tokens;
  const Token first = tokens.issue({});
  const Token second = tokens.issue({});
  EXPECT_EQ(tokens.redeem({}, {}), std::nullopt);
  EXPECT_EQ(tokens.redeem(first.workers, {}), std::nullopt);
  EXPECT_EQ(tokens.redeem(first.clients, {}), first.workers);
  EXPECT_EQ(tokens.redeem(first.clients, {}), std::nullopt);
  EXPECT_EQ(tokens.redeem(second.clients, Time{} + std::chrono::minutes{1}), std::nullopt);
}

}  // namespace
}  // namespace dspark::transport
