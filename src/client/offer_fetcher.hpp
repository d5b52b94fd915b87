#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "client/messages.hpp"
#include "transport/client/dialer.hpp"

namespace dspark::client {

/// Asks a worker what it serves, on a thread of its own, until it answers. That leaves the worker's session alone.
class OfferFetcher {
 public:
  struct Result {
    bool answered = false;
    /// Nothing if it has not answered, or has answered that it cannot tell.
    std::optional<protocol::Offer> offer;
    /// Why there is no offer.
    std::string detail = "no answer yet";
  };

  /// Throws ConfigError for a bad endpoint.
  OfferFetcher(std::string_view endpoint, Duration attempt_timeout);
  OfferFetcher(const OfferFetcher&) = delete;
  OfferFetcher& operator=(const OfferFetcher&) = delete;
  ~OfferFetcher() { cancel_.signal(); }

  /// Returns as soon as the worker has answered.
  Result wait_until(Time deadline);

 private:
  void run(Duration attempt_timeout);
  Result attempt(Duration timeout);

  Event cancel_;
  transport::Dialer dialer_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Result result_;
  std::jthread thread_;
};

}  // namespace dspark::client
