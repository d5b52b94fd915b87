// With a key, rdma:// is admitted by a token. The client gets it inside TLS, and shows it when it connects.
#pragma once

#include <deque>

#include "base/clock.hpp"
#include "transport/wire/tls.hpp"

namespace dspark::transport {

using Proof = std::array<std::byte, 16>;

/// Each half crosses the fabric once, in clear. With the second, the client knows that the same worker has answered.
struct Token {
  Proof clients{};
  Proof workers{};
};

/// Those that have been issued and not yet used.
class Tokens {
 public:
  Token issue(Time now) {
    if (issued_.size() == kMaxIssued) issued_.pop_front();
    Token token;
    fill_with_random(std::as_writable_bytes(std::span(&token, 1)));
    issued_.push_back({token, now + kLifetime});
    return token;
  }

  /// Gives the worker's half, once.
  std::optional<Proof> redeem(const Proof& shown, Time now) {
    for (auto each = issued_.begin(); each != issued_.end(); ++each) {
      if (now >= each->expires_at || !secrets_equal(each->token.clients, shown)) continue;
      const Proof answer = each->token.workers;
      issued_.erase(each);
      return answer;
    }
    return {};
  }

 private:
  static constexpr std::size_t kMaxIssued = 256;
  static constexpr Duration kLifetime = std::chrono::seconds{30};

  struct Issued {
    Token token;
    Time expires_at;
  };
  std::deque<Issued> issued_;
};

}  // namespace dspark::transport
