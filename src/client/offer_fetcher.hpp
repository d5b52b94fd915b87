#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "client/messages.hpp"
#include "client/network.hpp"

namespace dspark::client {

/// Asks workers what they serve, on a thread of its own, until one has an offer that suits. That takes no session.
class OfferFetcher {
 public:
  struct Result {
    bool answered = false;
    /// Nothing if it has not answered, cannot tell, or does not suit.
    std::optional<protocol::Offer> offer;
    /// Why there is no offer.
    std::string detail = "no answer yet";
  };

  /// Says why an offer does not suit, or nothing if it does. It is called on the fetcher's thread.
  using Objection = std::function<std::string(const protocol::Offer&)>;

  /// Throws ConfigError for a bad endpoint or key file.
  OfferFetcher(std::string_view endpoints, const std::string& key_file, Duration attempt_timeout,
               Objection objection = {});
  OfferFetcher(const OfferFetcher&) = delete;
  OfferFetcher& operator=(const OfferFetcher&) = delete;
  ~OfferFetcher() { cancel_.signal(); }

  /// Returns as soon as the worker has answered.
  Result wait_until(Time deadline);

 private:
  void run(Duration attempt_timeout);
  Result attempt(Duration timeout);
  Result ask(const std::string& endpoint, Duration timeout);

  Objection objection_;
  Event cancel_;
  RealNetwork network_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Result result_;
  std::jthread thread_;
};

}  // namespace dspark::client
